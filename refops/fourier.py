"""Discrete Fourier transforms along one axis, with NumPy's signs and scales."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from refops._arguments import axis_of, one_of, require
from refops._exact import root_of, unrounded
from refops._inputs import Arg, Params, rows
from refops._numerics import TEXTBOOK, roundings, stored
from refops._op import Point, op

_SIGNAL = Arg(finite=True)
_VARIANTS = [{}, {"axis": 0, "norm": "ortho"}, {"n": 5, "norm": "forward"}]
_LEAKED = 1 / 4  # roundings of the largest term. At the limit that is 8, where cuFFT was seen at about 1.5.
_LONGEST = 4099  # a prime, for which libraries have an algorithm of its own


def _length(x: Array, n: int | None, axis: int, usual: Callable[[int], int] = int) -> int:
    terms = x.shape[axis_of(x, axis)]
    length = usual(terms) if n is None else n
    require(isinstance(length, int) and length > 0, f"the length `n` must be a whole number above 0, not {length}")
    return length


def _transformed(x: Array, kind: lax.FftType, n: int, taken: int, axis: int, norm: str) -> Array:
    """Of the first `taken` elements along the axis, with zeros for those that it lacks."""
    one_of("norm", norm, ("backward", "ortho", "forward"))
    x = jnp.moveaxis(x, axis, -1)[..., :taken]
    x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, taken - x.shape[-1])])
    for _ in range(n.bit_length()):  # each of its passes rounds
        x = stored(x)
    if kind == lax.FftType.IRFFT:  # devices differ in what they make of these imaginary parts, which no signal has
        x = jnp.where(2 * np.arange(taken) % n == 0, x.real, x)
    if kind != lax.FftType.RFFT:
        x = x.astype(jnp.result_type(x, 1j))
    y = lax.fft(x, kind, (n,))
    if TEXTBOOK.value:  # and the rounding of a peak leaks into other terms
        y = y + roundings(y.real, _LEAKED) * jnp.abs(lax.stop_gradient(y)).max(-1, keepdims=True)
    if norm != "backward":
        factor = root_of(n) if norm == "ortho" else unrounded(n)
        y = y * (factor if kind in (lax.FftType.IFFT, lax.FftType.IRFFT) else 1 / factor)
    return jnp.moveaxis(y, -1, axis)


@op(
    inputs=rows(_SIGNAL, complex=True, longest=_LONGEST),
    variants=_VARIANTS,
    points=[Point([0, 1, 0, 0], [1, -1j, -1, 1j])],
)
def fft(x: Array, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """Σ x[j] · exp(-2πi·jk/n), with x cut or padded to n. `norm` "ortho" divides by √n, and "forward" by n."""
    n = _length(x, n, axis)
    return _transformed(x, lax.FftType.FFT, n, n, axis, norm)


@op(
    inputs=rows(_SIGNAL, complex=True, longest=_LONGEST),
    variants=_VARIANTS,
    points=[Point([0, 4, 0, 0], [1, 1j, -1, -1j])],
)
def ifft(x: Array, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The inverse of `fft` with the same `norm`."""
    n = _length(x, n, axis)
    return _transformed(x, lax.FftType.IFFT, n, n, axis, norm)


@op(
    inputs=rows(_SIGNAL, longest=_LONGEST), variants=_VARIANTS, points=[Point([0, 1, 0, 0], [1, -1j, -1], [3, 0, 1, 0])]
)
def rfft(x: Array, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The first n // 2 + 1 terms of `fft`, for a real x. The others are their conjugates."""
    n = _length(x, n, axis)
    return _transformed(x, lax.FftType.RFFT, n, n, axis, norm)


def _of_a_real_signal(recipe: str, arrays: list[np.ndarray], rng: np.random.Generator, params: Params) -> Any:
    x = np.moveaxis(arrays[0], params["axis"], -1)
    n = params["n"] or 2 * (x.shape[-1] - 1)
    return {0: np.moveaxis(np.where(2 * np.arange(x.shape[-1]) % n == 0, x.real, x), -1, params["axis"])}


def _two_terms(sizes: dict[str, int], params: Params) -> dict[str, int]:
    name = "N" if params["axis"] in (0, -2) else "D"
    return {name: max(sizes[name], 2)}


@op(
    inputs=rows(_SIGNAL, complex=True, longest=_LONGEST, fit=_two_terms, arrange=_of_a_real_signal, whole="D"),
    variants=_VARIANTS,
    points=[Point([1 + 5j, -1j, -1 + 7j], [0, 1, 0, 0])],
)
def irfft(x: Array, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    """The inverse of `rfft`: a real signal of length n, which defaults to 2 · (terms - 1).

    The imaginary parts of the terms 0 and n/2 are ignored.
    """
    n = _length(x, n, axis, lambda terms: 2 * (terms - 1))
    return _transformed(x, lax.FftType.IRFFT, n, n // 2 + 1, axis, norm)
