"""Floating-point formats, and the accuracy that each is held to."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from checks.errors import unknown

NAMES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
_ALIASES = {
    **{"fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16"},
    **{"fp32": "float32", "f32": "float32", "float": "float32", "single": "float32"},
    **{"fp64": "float64", "f64": "float64", "double": "float64"},
    **{"c64": "complex64", "cfloat": "complex64", "c128": "complex128", "cdouble": "complex128"},
}
SINGLE_EPS = 2.0**-23
# The oracle is certified to 2^-40, which is 32 units of this: float64 cannot be judged to its last place.
_DOUBLE_EPS = 2.0**-45
_REDUCED = {"tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def _plain_name(given: Any) -> str:
    text = getattr(given, "__name__", None) or getattr(given, "name", None) or str(given)
    text = text.strip().lower().rpartition(".")[2]
    return _ALIASES.get(text, text)


def parse_dtype(given: Any) -> str:
    """The usual name of a dtype given as text or as any framework's object."""
    if _plain_name(given) not in NAMES:
        raise unknown("dtype", given, NAMES)
    return _plain_name(given)


def parse_precision(given: Any) -> str | None:
    name = {"tensorfloat32": "tf32", "none": None, "highest": None}.get(_plain_name(given), _plain_name(given))
    if name is not None and name not in _REDUCED:
        raise unknown("precision", given, _REDUCED)
    return name


@functools.cache
def _is_floating(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_floating(x: Any) -> bool:
    return _is_floating(x.dtype)


@functools.cache
def limits(dtype: Any) -> tuple[float, float, float]:
    """The smallest subnormal, the smallest normal and the largest number."""
    info = jnp.finfo(dtype)
    return float(info.tiny) * float(info.eps), float(info.tiny), float(info.max)


def narrow(x: np.ndarray, dtype: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """The size of one rounding, and how many units of error a sound kernel may show."""

    eps: float
    reduced: bool = False  # the user declared a precision below that of the dtype

    @classmethod
    def of(cls, dtypes: list[Any], precision: str | None = None) -> "Accuracy":
        eps = max([_DOUBLE_EPS, *(float(jnp.finfo(dtype).eps) for dtype in dtypes if _is_floating(dtype))])
        declared = _REDUCED[precision] if precision else 0
        return cls(max(eps, declared), declared > eps)

    @property
    def limit(self) -> float:
        # Half types are computed in float32 and rounded a few times; wider ones also carry approximation error.
        return 3 if self.eps > SINGLE_EPS else 32
