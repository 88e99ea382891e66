"""The place in a program that is to blame."""

import dataclasses
import enum
import linecache
import pathlib
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any

import refops
from checks.core.text import printable
from checks.program.step import Frame, Step

_OURS = (f"{pathlib.Path(__file__).parents[1]}/", f"{pathlib.Path(refops.__file__).parent}/")
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LAYERS = ("torch/nn/modules", "flax/linen/", "flax/nnx/nn/", "equinox/nn/")
_FRAMEWORKS = ("jax/", "torch/", "triton/", "flax/", "equinox/")


@dataclasses.dataclass(frozen=True)
class Origin:
    """`phase` is forward or backward. `operands` are the offending elements, or descriptions of whole arrays.

    `primitive` is "input" if an argument, parameter or buffer is to blame, and "fusion" if the fault shows only in
    compiled code. `module` is the path of the layer, and empty for the model's own top level.
    """

    primitive: str
    file: str
    line: int
    phase: str
    operands: tuple[Any, ...]
    message: str
    module: str = dataclasses.field(default="", kw_only=True)

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        what = f"{self.primitive} in {self.module}" if self.module else self.primitive
        lines = [f"{what} at {self.file}:{self.line}, in the {self.phase} pass", code and f"  {code}"]
        operands = "Operands: " + "; ".join(map(str, self.operands)) if self.operands else ""
        return printable("\n".join(filter(None, [*lines, self.message, operands])))


class _Code(enum.IntEnum):
    """Whose a file is, in the order in which it is blamed."""

    USER = enum.auto()
    LIBRARY = enum.auto()  # built on the framework
    LAYER = enum.auto()  # the framework's own modules
    PLUMBING = enum.auto()  # the rest of the framework, Python and refops


def _as_if_installed(file: str) -> str:
    """A framework may lie anywhere, as when it was built from its source."""
    for package in _FRAMEWORKS:
        for folder in getattr(sys.modules.get(package.removesuffix("/")), "__path__", ()):
            if file.startswith(f"{folder}/"):
                return f"site-packages/{package}{file.removeprefix(f'{folder}/')}"
    return file


def _whose(frame: Frame) -> _Code:
    file = _as_if_installed(frame[0])
    if file.startswith((*_OURS, "<frozen")):
        return _Code.PLUMBING
    if not file.startswith(_LIBRARIES) and "-packages/" not in file:
        return _Code.USER
    package = file.partition("-packages/")[2]
    if package.startswith(_LAYERS) and not package.endswith("/module.py"):
        return _Code.LAYER
    return _Code.PLUMBING if not package or package.startswith(_FRAMEWORKS) else _Code.LIBRARY


def is_of_a_framework(frame: Frame) -> bool:
    """Whether it is a line of JAX, PyTorch, Python or refops themselves."""
    return bool(frame[0]) and _whose(frame) is _Code.PLUMBING


def origin_in(
    name: str, frames: Sequence[Frame], backward: bool, message: str, otherwise: Frame, module: str = ""
) -> Origin:
    """The innermost of the user's own lines, or else of a library's."""
    frames = [frame for frame in frames if _whose(frame) is not _Code.PLUMBING]
    file, line = min(frames, key=_whose, default=otherwise)
    if frames and frames[0] != (file, line) and _whose(frames[0]) is _Code.LIBRARY:
        message += f" It is inside {frames[0][0]}:{frames[0][1]}."
    return Origin(name, file, line, "backward" if backward else "forward", (), message, module=module)


def origin_of(step: Step, message: str, otherwise: Frame, operands: Sequence[Any] = ()) -> Origin:
    origin = origin_in(step.name, step.place.frames, step.place.backward, message, otherwise, step.place.module)
    return dataclasses.replace(origin, operands=tuple(operands))


def fused(definition: Frame, module: str) -> Origin:
    """Of a NaN or an infinity that only compiled code makes."""
    message = (
        "It appears only when the program is compiled as a whole; one operation at a time, every result is finite."
    )
    return Origin("fusion", *definition, "forward", (), message, module=module)
