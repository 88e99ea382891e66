"""The exact form of each JAX primitive that computes. Those that only move, pick or compare numbers need none."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from flint import arb
from jax import lax

from checks.balls import functions, matrices, spectra
from checks.balls.arrays import Balls, each
from checks.balls.forms import Form, Task, completed, decided, jumping, of_bits, pointwise, whole
from checks.balls.linear import bilinear, linear
from checks.balls.moving import moved, picked
from checks.frameworks.jax import in_numpy
from checks.frameworks.jax.elimination_in_numpy import solved_by

_POINTWISE: dict[str, Callable[..., Any]] = {
    **functions.BY_NAME,
    **{"add": operator.add, "add_any": operator.add, "sub": operator.sub, "div": operator.truediv},
    **{"mul": operator.mul, "refops_times": operator.mul, "pow": operator.pow, "neg": operator.neg, "abs": abs},
    **{"max": arb.max, "min": arb.min, "erf_inv": arb.erfinv},
    **{name: getattr(functions, name) for name in ("exp2", "logistic", "cbrt", "lgamma", "polygamma")},
    "square": lambda x: x * x,
    "one_minus_square": lambda x: 1 - x * x,
    "log2": lambda x: x.log() / arb.const_log2(),
    **dict.fromkeys(("fma", "fmuladd"), lambda a, b, c: a * b + c),
    "polynomial": lambda x, *coefficients: functools.reduce(lambda total, c: total * x + c, reversed(coefficients)),
    "clamp": lambda low, x, high: x.max(low).min(high),
    "zeta": functions.hurwitz_zeta,
    "igamma": functions.lower_gamma,
    "igammac": functions.upper_gamma,
    "regularized_incomplete_beta": functions.incomplete_beta,
    "bessel_i0e": functools.partial(functions.scaled_bessel_i, 0),
    "bessel_i1e": functools.partial(functions.scaled_bessel_i, 1),
}
_FORMS: dict[str, Form] = {
    **{name: pointwise(function) for name, function in _POINTWISE.items()},
    **dict.fromkeys(["name", "real", "imag", "conj", "complex", "rev", "tile", "scatter"], moved),
    **dict.fromkeys(("scatter-max", "scatter-min"), picked),
    **dict.fromkeys(("scatter-add", "scatter-sub", "reduce_window_sum"), linear),
    "conv_general_dilated": bilinear,
    "bitcast_convert_type": of_bits,
    "atan2": pointwise(arb.atan2, mirrored=True),
    "floor": jumping(lambda own, x: own.floor(), lambda x: x),
    "ceil": jumping(lambda own, x: own.ceil(), lambda x: x),
    "rem": jumping(lambda quotient, a, b: a - b * functions.truncate(quotient), operator.truediv),
}
_AS_IN_NUMPY = ("reduce_sum", "reduce_prod", "cumsum", "cumprod")  # whose code there takes any objects


def _dot(a: np.ndarray, b: np.ndarray, **params: Any) -> np.ndarray:
    return in_numpy.STRUCTURED["dot_general"](a, b, **params | {"preferred_element_type": None})


def _cumulative_log_sum_exp(x: np.ndarray, **params: Any) -> np.ndarray:
    return each(arb.log, in_numpy.STRUCTURED["cumsum"](each(arb.exp, x), **params))


def _triangular_solve(a: np.ndarray, b: np.ndarray, **params: Any) -> np.ndarray:
    return solved_by(matrices.triangular_solve, matrices.conjugate(a) if params["conjugate_a"] else a, b, params)


def _fourier(x: np.ndarray, *, fft_type: Any, fft_lengths: tuple[int, ...]) -> np.ndarray:
    axes = range(-len(fft_lengths), 0)
    if fft_type == lax.FftType.IRFFT:
        return matrices.fourier_to_real(x, axes, fft_lengths[-1])
    found = matrices.fourier(x, axes, fft_type == lax.FftType.IFFT)
    return found[..., : fft_lengths[-1] // 2 + 1] if fft_type == lax.FftType.RFFT else found


def _eigh(is_lower: bool, task: Task, inputs: list[Balls]) -> list[Balls]:
    values, vectors = spectra.eigh(inputs[0].balls, is_lower, task.plain(inputs)[0])
    return completed(task, inputs, [vectors, values])


def _svd(task: Task, inputs: list[Balls]) -> list[Balls]:
    if len(task.step.outputs) == 1:
        return completed(task, inputs, [spectra.singular_values(inputs[0].balls)])
    u, values, vh = spectra.svd(inputs[0].balls, *task.plain(inputs)[1:])
    return completed(task, inputs, [values, u, vh])


_WHOLE: dict[str, Callable[..., Any]] = {
    **{name: in_numpy.STRUCTURED[name] for name in _AS_IN_NUMPY},
    "dot_general": _dot,
    "cumlogsumexp": _cumulative_log_sum_exp,
    "lu": matrices.lu,
    "cholesky": matrices.cholesky,
    "triangular_solve": _triangular_solve,
    "fft": _fourier,
}


def form_of(eqn: Any) -> Form | None:
    name, params = eqn.primitive.name, eqn.params
    if name == "integer_pow":
        return pointwise(lambda x: x ** params["y"])
    if name == "round" and params["rounding_method"]:
        return jumping(functions.nearest_even, lambda x: x + 0.5)
    if name == "round":  # halves go away from zero
        return jumping(lambda above, x: above.floor() * x.sgn(), lambda x: abs(x) + 0.5)
    if name == "sign":
        return pointwise(functions.sign) if eqn.outvars[0].aval.dtype.kind == "c" else decided
    if name in ("eigh", "svd") and params.get("subset_by_index") is None:
        return _svd if name == "svd" else functools.partial(_eigh, params["lower"])
    if name in _WHOLE:
        return whole(functools.partial(_WHOLE[name], **params))
    return _FORMS.get(name)
