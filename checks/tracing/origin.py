"""The place in a program that is to blame."""

import dataclasses
import linecache
import pathlib
import sysconfig
from collections.abc import Sequence
from typing import Any

import numpy as np

import refops
from checks.functions.base import Event, Frame
from checks.judge.evidence import number, sketch

_OURS = tuple(f"{pathlib.Path(file).parents[up]}/" for file, up in ((__file__, 1), (refops.__file__, 0)))
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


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


def _rank(file: str) -> int:
    """The user's own code first, then libraries built on the framework, then the framework's layers."""
    if file.startswith(_OURS) or file.startswith("<frozen"):
        return 4
    if not file.startswith(_LIBRARIES) and "-packages/" not in file:
        return 0
    package = file.partition("-packages/")[2]
    return (
        2
        if package.startswith("torch/nn/modules")
        else 3
        if package.startswith(("jax/", "torch/")) or not package
        else 1
    )


def blame(event: Event, message: str, place: tuple[int, ...], shape: tuple[int, ...], otherwise: Frame) -> Origin:
    frames: Sequence[Frame] = [frame for frame in event.frames if _rank(frame[0]) < 3]
    file, line = min(frames, key=lambda frame: _rank(frame[0]), default=otherwise)
    if frames and frames[0] != (file, line) and _rank(frames[0][0]) == 1:
        message += f" It is inside {frames[0][0]}:{frames[0][1]}."
    name = event.name.partition(" ")[0] if event.name.startswith("input ") else event.name
    operands = tuple(_operand(x, place, shape, event.name) for x in event.inputs[:6])
    return Origin(name, file, line, "backward" if event.backward else "forward", operands, message)


def _operand(x: np.ndarray, place: tuple[int, ...], shape: tuple[int, ...], name: str) -> Any:
    mixes = any(word in name for word in ("dot", "mm", "conv", "norm", "softmax", "attention", "cum", "sort"))
    fits = x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
    if mixes or not fits:
        return sketch(x)
    element = np.broadcast_to(x, shape)[place]
    return element.item() if x.dtype.kind in "iubc" else float(number(np.float64(element), x.dtype))
