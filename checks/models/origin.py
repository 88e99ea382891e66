"""The place in a program that is to blame."""

import dataclasses
import enum
import linecache
import pathlib
import sysconfig
from collections.abc import Sequence
from typing import Any

import numpy as np

import refops
from checks.frameworks.steps import Frame
from checks.judge.evidence import number, sketch
from checks.models.recording import Event

_OURS = (f"{pathlib.Path(__file__).parents[1]}/", f"{pathlib.Path(refops.__file__).parent}/")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_OPERANDS = 6
# In the names of steps whose result at one position depends on other positions, so that no one element is to blame.
_MIXING = ("dot", "mm", "conv", "norm", "softmax", "attention", "cum", "sort")


@dataclasses.dataclass(frozen=True)
class Origin:
    """`phase` is forward or backward. `operands` are the offending elements, or descriptions of whole arrays.

    `primitive` is "input" if an argument is to blame, and "fusion" if the fault shows only in the compiled whole.
    """

    primitive: str
    file: str
    line: int
    phase: str
    operands: tuple[Any, ...]
    message: str

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        lines = [f"{self.primitive} at {self.file}:{self.line}, in the {self.phase} pass", code and f"  {code}"]
        operands = "Operands: " + "; ".join(map(str, self.operands)) if self.operands else ""
        return "\n".join(filter(None, [*lines, self.message, operands]))


class _Code(enum.IntEnum):
    """Whose a file is, in the order in which it is blamed."""

    USER = enum.auto()
    LIBRARY = enum.auto()  # built on the framework
    LAYER = enum.auto()  # the framework's own modules
    PLUMBING = enum.auto()  # the rest of the framework, Python and refops


def _whose(frame: Frame) -> _Code:
    file = frame[0]
    if file.startswith((*_OURS, "<frozen")):
        return _Code.PLUMBING
    if not file.startswith(_LIBRARIES) and "-packages/" not in file:
        return _Code.USER
    package = file.partition("-packages/")[2]
    if package.startswith("torch/nn/modules"):
        return _Code.LAYER
    return _Code.PLUMBING if not package or package.startswith(("jax/", "torch/")) else _Code.LIBRARY


def origin_in(name: str, frames: Sequence[Frame], backward: bool, message: str, otherwise: Frame) -> Origin:
    frames = [frame for frame in frames if _whose(frame) is not _Code.PLUMBING]
    file, line = min(frames, key=_whose, default=otherwise)
    if frames and frames[0] != (file, line) and _whose(frames[0]) is _Code.LIBRARY:
        message += f" It is inside {frames[0][0]}:{frames[0][1]}."
    return Origin(name, file, line, "backward" if backward else "forward", (), message)


def blame(
    event: Event, message: str, otherwise: Frame, place: tuple[int, ...] = (), shape: tuple[int, ...] = ()
) -> Origin:
    """`place` is the offending element of an output of this shape."""
    if event.step is None:
        return origin_in("input", (), False, message, otherwise)
    operands = tuple(_operand(x, place, shape, event.name) for x in event.inputs[:_MOST_OPERANDS])
    origin = origin_in(event.name, event.step.frames, event.step.backward, message, otherwise)
    return dataclasses.replace(origin, operands=operands)


def fused(definition: Frame, otherwise: str) -> Origin:
    message = f"It appears only when the program is compiled as a whole; one operation at a time, {otherwise}."
    return Origin("fusion", *definition, "forward", (), message)


def _operand(x: np.ndarray, place: tuple[int, ...], shape: tuple[int, ...], name: str) -> Any:
    fits = x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
    if not fits or any(word in name for word in _MIXING):
        return sketch(x)
    element = np.broadcast_to(x, shape)[place]
    return element.item() if x.dtype.kind in "iubc" else float(number(element, x.dtype))
