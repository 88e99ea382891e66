"""Number formats, and the precision that a result is held to."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from checks.core.errors import UsageError, unknown
from refops.toolkit import widen

_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
NAMES = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128", *_FLOAT8)
_ALIASES = {
    **{"fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16"},
    **{"fp32": "float32", "f32": "float32", "float": "float32", "single": "float32"},
    **{"fp64": "float64", "f64": "float64", "double": "float64"},
    **{"c64": "complex64", "cfloat": "complex64", "c128": "complex128", "cdouble": "complex128"},
    **{"fp8": "float8_e4m3fn", "float8": "float8_e4m3fn", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"},
}
_LARGEST_STATED = 0.5  # relative error. Beyond it, little would tell a result from zeros.
_NARROWEST_ARITHMETIC = 16  # bits. Narrower formats only store numbers: kernels widen them before they compute.
_UNITS_IN_HALF = 3  # half types are computed in float32, and rounded only a few times
UNITS_IN_WIDER = 32  # float32 and float64 also carry the error of approximations such as exp


@functools.cache
def is_floating_dtype(dtype: Any) -> bool:
    name = str(dtype).removeprefix("torch.")
    return name.startswith(("float", "bfloat", "complex")) and name != "float0"


def is_floating(x: Any) -> bool:
    """Whether an array is real or complex, rather than made of integers or booleans."""
    return is_floating_dtype(x.dtype)


def only_stores(dtype: Any) -> bool:
    return is_floating_dtype(dtype) and Format.of(dtype).only_stores


def narrow(x: Any, dtype: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)


def join(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    """Unlike real + 1j * imag, this keeps infinities and signed zeros."""
    return np.stack(np.broadcast_arrays(real, imag), -1).astype(float, order="C").view(complex)[..., 0]


@dataclasses.dataclass(frozen=True)
class Format:
    """A floating-point format. A complex dtype has the format of its parts."""

    name: str
    bits: int
    fraction_bits: int
    tiny: float  # the smallest normal number
    largest: float
    has_infinity: bool  # if not, overflow gives NaN
    stated_error: float = 0.0  # of a precision that is declared as a number: the relative error that is meant

    @staticmethod
    @functools.cache
    def of(dtype: Any) -> "Format":
        """Of a dtype of NumPy, JAX or PyTorch."""
        is_of_torch = str(dtype).startswith("torch.")
        info = ml_dtypes.finfo(str(dtype).removeprefix("torch.") if is_of_torch else dtype)
        has_infinity = bool(np.isinf(narrow(np.inf, info.dtype).astype(float)))
        return Format(info.dtype.name, info.bits, int(info.nmant), float(info.tiny), float(info.max), has_infinity)

    @property
    def eps(self) -> float:
        """The gap between 1 and the next number."""
        return 2.0**-self.fraction_bits

    @property
    def subnormal(self) -> float:
        """The smallest number above zero."""
        return self.tiny * self.eps

    @property
    def only_stores(self) -> bool:
        return self.bits < _NARROWEST_ARITHMETIC

    def overflows(self, xp: Any, x: Any) -> Any:
        """Where x is too large for it, even after rounding."""
        size = xp.maximum(abs(x.real), abs(x.imag)) if xp.iscomplexobj(x) else abs(x)
        return (size / self.largest >= 1 + self.eps / 4) | xp.isinf(x)

    def is_subnormal(self, x: Any) -> Any:
        return (x != 0) & (abs(x) < self.tiny)

    def gap(self, xp: Any, x: Any) -> Any:
        """Between the two numbers of this format that x lies between."""
        return xp.maximum(xp.ldexp(self.eps / 2, xp.frexp(x)[1]), self.subnormal)

    def distance(self, xp: Any, x: Any) -> Any:
        """From x to the nearest number with this format's digits."""
        gap = self.gap(xp, x)
        return abs(x - xp.round(x / gap) * gap)

    def round(self, x: np.ndarray) -> np.ndarray:
        """The nearest numbers of this format, as float64."""
        if np.iscomplexobj(x):
            return widen(narrow(x, np.result_type(self.name, np.complex64)))
        return widen(narrow(x, self.name))


FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = (Format.of(np.dtype(name)) for name in NAMES[:4])
ONLY_IN_FLOAT64 = FLOAT32.eps / 2  # a smaller relative error is none in any other format
TF32 = dataclasses.replace(FLOAT32, name="tf32", bits=19, fraction_bits=10)
FAST_ACCUM = dataclasses.replace(FLOAT32, name="fast_accum")  # float8 products are summed in the tensor cores alone
_DECLARABLE = {one.name: one for one in (TF32, FLOAT16, BFLOAT16, FAST_ACCUM)}


def in_ulp(share: float) -> str:
    """A relative error of a float64 result, which a percentage would hide behind zeros."""
    return f"{float(f'{share / FLOAT64.eps:.3g}'):,.0f} ULP"


def coarsest(formats: Iterable[Format | None]) -> Format | None:
    return max(filter(None, formats), key=lambda one: one.eps, default=None)


def formats_of(arrays: Iterable[Any]) -> list[Format]:
    return [Format.of(x.dtype) for x in arrays if is_floating(x)]


@dataclasses.dataclass(frozen=True)
class Precision:
    """The coarsest format among a call's arguments, its arithmetic and its results."""

    input: Format
    compute: Format
    output: Format
    fast_accum: bool = False
    only_stores_half: bool = False  # it is a float8 product, of which only the result is rounded to `compute`

    @classmethod
    def of(cls, inputs: Iterable[Any], outputs: Iterable[Any], *inside: Format | None) -> "Precision":
        """`inside` are further formats that the call is known, or declared, to compute in."""
        given, returned = formats_of(inputs), formats_of(outputs)
        arithmetic = [one for one in (*given, *returned, *inside) if one and not one.only_stores]
        compute = coarsest(FLOAT32 if one == FAST_ACCUM else one for one in arithmetic) or FLOAT32
        return cls(coarsest(given) or compute, compute, coarsest(returned) or compute, FAST_ACCUM in inside)

    @property
    def eps(self) -> float:
        """The size of one rounding."""
        return self.compute.eps

    @property
    def limit(self) -> int:
        """How many units of error a sound kernel may show."""
        return _UNITS_IN_HALF if self.is_half else UNITS_IN_WIDER

    @property
    def is_half(self) -> bool:
        return self.eps > FLOAT32.eps

    @property
    def has_statistics(self) -> bool:
        """Whether the errors of a whole array are judged too. TF32 units truncate, so theirs do not average out."""
        return self.is_half and self.compute != TF32

    @property
    def of_float32_steps(self) -> float:
        """The size of a rounding that even a half-type kernel does in float32, such that its limit allows as many."""
        return FLOAT32.eps * UNITS_IN_WIDER / _UNITS_IN_HALF if self.is_half else self.eps

    def of_argument(self, dtype: Any) -> float:
        """How far a kernel may move an argument. One of a half type is exact, but is computed with in float32."""
        return self.of_float32_steps if Format.of(dtype).eps >= self.eps or self.only_stores_half else self.eps

    @property
    def is_reduced(self) -> bool:
        """Whether it computes below the precision of both its arguments and its results."""
        return self.compute.eps > max(self.input.eps, self.output.eps)


def _plain_name(given: Any) -> str:
    text = getattr(given, "__name__", None) or getattr(given, "name", None) or str(given)
    text = text.strip().lower().rpartition(".")[2]
    return _ALIASES.get(text, text)


def parse_dtype(given: Any) -> str:
    """The usual name of a dtype given as text or as any framework's object."""
    if _plain_name(given) not in NAMES:
        raise unknown("dtype", given, NAMES)
    return _plain_name(given)


def parse_precision(given: Any) -> Format | None:
    """The format that a user declares a kernel to compute in, or the relative error that it is meant to have."""
    with contextlib.suppress(TypeError, ValueError):
        given = float(given)
    if isinstance(given, float):
        if not 0 < given < _LARGEST_STATED:
            raise UsageError(f"precision={given:g} is no relative error. Give one between 0 and {_LARGEST_STATED}.")
        return dataclasses.replace(FLOAT64, name=repr(given), stated_error=given)
    name = _plain_name(given).replace("tensorfloat32", "tf32").removeprefix("use_")
    if name in ("none", "highest"):
        return None
    if name not in _DECLARABLE:
        raise unknown("precision", given, _DECLARABLE, f"Choose from {', '.join(_DECLARABLE)}, or give a number")
    return _DECLARABLE[name]
