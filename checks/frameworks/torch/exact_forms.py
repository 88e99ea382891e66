"""The exact form of each ATen op that computes. Any other is taken apart as PyTorch's own decompositions do it."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flint import acb, arb

from checks.balls import functions, matrices, spectra
from checks.balls.arrays import UNKNOWN, Balls, each
from checks.balls.forms import Form, Task, completed, decided, jumping, of_bits, pointwise
from checks.balls.linear import bilinear, linear
from checks.balls.moving import moved
from checks.frameworks.torch import ops, private
from checks.frameworks.torch.steps import AtenOp
from checks.program.step import StepKind, aligned

_GELU_CUBIC = 0.044715


def _clamp(x: arb, low: arb | None = None, high: arb | None = None) -> arb:
    x = x if low is None else x.max(low)
    return x if high is None else x.min(high)


def _either(above: arb, threshold: arb, if_above: arb, otherwise: arb) -> arb:
    """Unknown for as long as the precision does not tell."""
    if above > threshold:
        return if_above
    return otherwise if above <= threshold else if_above.union(otherwise)


def _gelu_gate(x: arb, approximate: str) -> tuple[arb, arb]:
    """With its slope."""
    if approximate == "none":
        return functions.ndtr(x), functions.normal_density(x)
    scale = (8 / arb.pi()).sqrt()
    inner = scale * (x + _GELU_CUBIC * x**3)
    gate = functions.logistic(inner)
    return gate, gate * functions.logistic(-inner) * scale * (1 + 3 * arb(_GELU_CUBIC) * x**2)


def _gelu_backward(cotangent: arb, x: arb, approximate: str = "none") -> arb:
    gate, slope = _gelu_gate(x, approximate)
    return cotangent * (gate + x * slope)


def _logit(p: arb, eps: arb | None = None) -> arb:
    p = p if eps is None else _clamp(p, eps, 1 - eps)
    return (p / (1 - p)).log()


def _tanh_backward(cotangent: Any, y: Any) -> Any:
    slope = 1 - y * y
    return cotangent * (slope.conjugate() if isinstance(slope, acb) else slope)


def _positive(function: Callable[[arb], arb]) -> Callable[[arb], arb]:
    return lambda x: function(x) if x > 0 else UNKNOWN


# Each takes the op's own arguments, with balls for its tensors and numbers.
_POINTWISE: dict[str, Callable[..., Any]] = {
    **functions.BY_NAME,
    **{"mul": operator.mul, "div": operator.truediv, "pow": operator.pow, "neg": operator.neg, "abs": abs},
    **{"maximum": arb.max, "fmax": arb.max, "minimum": arb.min, "fmin": arb.min, "erfinv": arb.erfinv},
    **{name: getattr(functions, name) for name in ("exp2", "lgamma", "polygamma")},
    **{"sigmoid": functions.logistic, "logit": _logit, "sinc": operator.methodcaller("sinc_pi")},
    **{"clamp": _clamp, "clamp_min": _clamp, "clamp_max": lambda x, high: x.min(high), "relu": lambda x: x.max(0)},
    **{"igamma": functions.lower_gamma, "igammac": functions.upper_gamma, "special_zeta": functions.hurwitz_zeta},
    **{"special_ndtri": functions.ndtri, "special_log_ndtr": functions.log_ndtr},
    **{"gelu_backward": _gelu_backward, "tanh_backward": _tanh_backward},
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "reciprocal": lambda x: 1 / x,
    "log2": lambda x: x.log() / arb.const_log2(),
    "log10": lambda x: x.log() / arb.const_log10(),
    "hypot": lambda a, b: (a * a + b * b).sqrt(),
    "angle": lambda z: acb(z).arg(),
    "logaddexp": lambda a, b: a.max(b) + (-abs(a - b)).exp().log1p(),
    "logaddexp2": lambda a, b: a.max(b) + functions.exp2(-abs(a - b)).log1p() / arb.const_log2(),
    "xlogy": lambda x, y: x * y.log(),
    "special_xlog1py": lambda x, y: x * y.log1p(),
    "special_entr": lambda x: -x * x.log(),
    "special_erfcx": lambda x: (x * x).exp() * functions.erfc(x),
    "gelu": lambda x, approximate="none": x * _gelu_gate(x, approximate)[0],
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "threshold": lambda x, threshold, otherwise: _either(x, threshold, x, otherwise),
    "threshold_backward": lambda cotangent, x, threshold: _either(x, threshold, cotangent, arb(0)),
    "hardtanh_backward": lambda g, x, low, high: _either(x, low, _either(high, x, g, arb(0)), arb(0)),
    "i0": functools.partial(functions.bessel_i, 0),
    "special_i1": functools.partial(functions.bessel_i, 1),
    "special_i0e": functools.partial(functions.scaled_bessel_i, 0),
    "special_i1e": functools.partial(functions.scaled_bessel_i, 1),
    "special_modified_bessel_i0": functools.partial(functions.bessel_i, 0),
    "special_modified_bessel_i1": functools.partial(functions.bessel_i, 1),
    **{f"special_bessel_j{n}": operator.methodcaller("bessel_j", n) for n in (0, 1)},
    **{f"special_bessel_y{n}": _positive(operator.methodcaller("bessel_y", n)) for n in (0, 1)},
    **{f"special_modified_bessel_k{n}": _positive(operator.methodcaller("bessel_k", n)) for n in (0, 1)},
    **{
        f"special_scaled_modified_bessel_k{n}": _positive(operator.methodcaller("bessel_k", n, scaled=True))
        for n in (0, 1)
    },
    "special_spherical_bessel_j0": arb.sinc,
    "special_airy_ai": arb.airy_ai,
}
# Each has the number that jumps where it is whole, and the result from that number and the op's arguments.
_JUMPING: dict[str, tuple[Callable[..., arb], Callable[..., arb]]] = {
    "floor": (lambda x: x, lambda own, x: own.floor()),
    "ceil": (lambda x: x, lambda own, x: own.ceil()),
    "trunc": (lambda x: x, lambda own, x: functions.truncate(own)),
    "frac": (lambda x: x, lambda own, x: x - functions.truncate(own)),
    "round": (lambda x: x + 0.5, functions.nearest_even),
    "fmod": (operator.truediv, lambda quotient, a, b: a - b * functions.truncate(quotient)),
    "remainder": (operator.truediv, lambda quotient, a, b: a - b * quotient.floor()),
    "floor_divide": (operator.truediv, lambda quotient, a, b: quotient.floor()),
}
_MOVING = [
    "lift_fresh",
    "flip",
    "roll",
    "complex",
    "_conj_physical",
    "conj_physical",
    "diag_embed",
    "diagonal_backward",
    "embedding",
]
_LINEAR = [
    "avg_pool2d",
    "avg_pool2d_backward",
    "_adaptive_avg_pool2d",
    "_adaptive_avg_pool2d_backward",
    "unfold_backward",
    "reflection_pad1d_backward",
    "replication_pad1d_backward",
    "trace",
]


def _axes(dim: Any, x: np.ndarray) -> tuple[int, ...]:
    """Behind that of the samples. None and an empty list stand for all."""
    rank = x.ndim - 1
    given = [dim] if isinstance(dim, int) else dim or range(rank)
    return tuple(axis % rank + 1 for axis in given) if rank else ()


def _sum(x: np.ndarray, dim: Any = None, *_: Any, **__: Any) -> np.ndarray:
    return x.sum(_axes(dim, x), object)


def _mean(x: np.ndarray, dim: Any = None, *_: Any, **__: Any) -> np.ndarray:
    return _sum(x, dim) / arb(math.prod(x.shape[axis] for axis in _axes(dim, x)))


def _running(ufunc: Any, x: np.ndarray, dim: int, **_: Any) -> np.ndarray:
    return ufunc.accumulate(x, *_axes(dim, x))


def _solve(a: np.ndarray, b: np.ndarray, *, left: bool = True, **_: Any) -> np.ndarray:
    is_a_vector = b.ndim == 2 or (b.ndim == a.ndim - 1 and b.shape[1:] == a.shape[1:-1])
    return _solve_matrices(a, b[..., None] if is_a_vector else b, left)


def _solve_matrices(a: np.ndarray, b: np.ndarray, left: bool) -> np.ndarray:
    a, b = aligned([a, b])
    return matrices.solve(a, b) if left else matrices.solve(a.mT, b.mT).mT


def _triangular_solve(
    a: np.ndarray, b: np.ndarray, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    a, b = aligned([a, b])
    if left:
        return matrices.triangular_solve(a, b, not upper, unitriangular)
    return matrices.triangular_solve(a.mT, b.mT, upper, unitriangular).mT


def _lu_solve(
    factors: np.ndarray, pivots: np.ndarray, b: np.ndarray, *, left: bool = True, adjoint: bool = False
) -> Any:
    a = matrices.from_lu(factors, pivots - 1)
    return _solve_matrices(matrices.conjugate(a.mT) if adjoint else a, b, left)


def _cholesky(a: np.ndarray, *, upper: bool = False, **_: Any) -> np.ndarray:
    return matrices.cholesky(a.mT).mT if upper else matrices.cholesky(a)


def _scaled(x: np.ndarray, lengths: Sequence[int], normalization: int, was_divided: bool) -> np.ndarray:
    """A transform is divided by its length to the power of half its normalization."""
    return x * arb(math.prod(lengths)).sqrt() ** (2 * was_divided - normalization)


def _fourier(x: np.ndarray, dim: Sequence[int], normalization: int, forward: bool = True) -> np.ndarray:
    axes = _axes(dim, x)
    return _scaled(matrices.fourier(x, axes, not forward), [x.shape[i] for i in axes], normalization, not forward)


def _fourier_of_real(x: np.ndarray, dim: Sequence[int], normalization: int, onesided: bool) -> np.ndarray:
    found, last = _fourier(x, dim, normalization), _axes(dim, x)[-1]
    return found.take(range(x.shape[last] // 2 + 1), last) if onesided else found


def _fourier_to_real(x: np.ndarray, dim: Sequence[int], normalization: int, length: int) -> np.ndarray:
    found = matrices.fourier_to_real(x, _axes(dim, x), length)
    return _scaled(found, [found.shape[i] for i in _axes(dim, x)], normalization, True)


# Each takes the op's own arguments, with stacks of balls for its tensors, and gives its first result.
_WHOLE: dict[str, Callable[..., np.ndarray]] = {
    **{"sum": _sum, "mean": _mean, "mm": operator.matmul, "bmm": operator.matmul},
    **{"cumsum": functools.partial(_running, np.add), "cumprod": functools.partial(_running, np.multiply)},
    **{"_linalg_solve_ex": _solve, "linalg_solve_triangular": _triangular_solve, "linalg_cholesky_ex": _cholesky},
    **{"_fft_c2c": _fourier, "_fft_r2c": _fourier_of_real, "_fft_c2r": _fourier_to_real},
    "prod": lambda x, dim=None, *_, **__: x.prod(_axes(dim, x)),
    "logcumsumexp": lambda x, dim: each(arb.log, _running(np.add, each(arb.exp, x), dim)),
    "mv": lambda a, x: a @ x[..., None],
    "dot": lambda a, b: (a * b).sum(1),
    "vdot": lambda a, b: (matrices.conjugate(a) * b).sum(1),
    "linalg_inv_ex": lambda a, **_: matrices.solve(a, each(arb, np.eye(a.shape[-1]))),
    "linalg_lu_solve": _lu_solve,
    "_linalg_det": matrices.determinant,
}
ops.require_known([*_POINTWISE, *_JUMPING, *_MOVING, *_LINEAR, *_WHOLE])


def _as_a_ball(setting: Any) -> Any:
    if isinstance(setting, complex):
        return acb(setting)
    return arb(setting) if isinstance(setting, int | float) else setting


def _of_its_operands(op: AtenOp, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function of the op's own arguments as one of its operands alone, after any that stand before them."""
    holes = [object() for _ in op.operands]
    args, kwargs = op.filled(holes, lambda unread: None, _as_a_ball)
    kwargs = {name: x for name, x in kwargs.items() if x is not None}
    if len(args) == len(holes) and not kwargs:
        return function
    places = [next(i for i, x in enumerate(args) if x is hole) for hole in holes]

    def call(*balls: Any) -> Any:
        own, first = list(args), len(balls) - len(places)
        for place, ball in zip(places, balls[first:], strict=True):
            own[place] = ball
        return function(*balls[:first], *own, **kwargs)

    return call


def _whole(op: AtenOp, function: Callable[..., np.ndarray], task: Task, inputs: list[Balls]) -> list[Balls]:
    """Further results say whether a factorisation has failed, after any LU factors and their pivots."""
    args, kwargs = op.filled([x.near if x.balls is None else x.balls for x in inputs], lambda unread: None)
    first = function(*args, **kwargs)
    found = [first.reshape(len(first), *task.step.outputs[0].shape)]
    if len(task.step.outputs) > 1:
        found += task.plain(inputs)[1:]
    if len(found) > 2:
        found[1:3] = _factors_like(found[1], args[0])
    return completed(task, inputs, found)


def _factors_like(plain: np.ndarray, a: np.ndarray) -> list[np.ndarray]:
    """PyTorch keeps for its backward pass the LU factors of the matrix or of its transpose, as suits its release."""
    both = matrices.lu(a), matrices.lu(a.mT)
    factors, swaps, _ = min(both, key=lambda own: np.nansum(abs(own[0].astype(plain.dtype) - plain)))
    return [factors, swaps + 1]


def _log_determinant(task: Task, inputs: list[Balls]) -> list[Balls]:
    """Its sign, the logarithm of its size, and the LU factors with their pivots."""
    a = inputs[0].balls
    determinant = matrices.determinant(a)
    logarithm = each(lambda z: abs(z).log(), determinant)
    factors = _factors_like(task.plain(inputs)[2], a)
    return completed(task, inputs, [each(functions.sign, determinant), logarithm, *factors])


def _eigh(is_lower: bool, task: Task, inputs: list[Balls]) -> list[Balls]:
    """Vectors that were not asked for are an empty tensor, here and in `_svd`."""
    plain = task.plain(inputs)[1]
    values, vectors = spectra.eigh(inputs[0].balls, is_lower, plain if plain.size else None)
    return completed(task, inputs, [values, vectors if plain.size else plain.astype(object)])


def _svd(task: Task, inputs: list[Balls]) -> list[Balls]:
    u, _, vh = task.plain(inputs)
    if u.size:
        return completed(task, inputs, spectra.svd(inputs[0].balls, u, vh))
    return completed(task, inputs, [u.astype(object), spectra.singular_values(inputs[0].balls), vh.astype(object)])


def _convolution_backward(wanted: Sequence[bool], task: Task, inputs: list[Balls]) -> list[Balls]:
    """For one of its three results. The array's gradient reads the filter, and the filter's reads the array."""
    read, form = ([0, 2], bilinear) if wanted[0] else ([0, 1], bilinear) if wanted[1] else ([0], linear)

    def in_float64(stacks: Sequence[Any]) -> list[Any]:
        given = dict(zip(read, stacks, strict=True))
        return task.in_float64([given.get(i, x.near[:1]) for i, x in enumerate(inputs)])

    return form(dataclasses.replace(task, in_float64=in_float64), [inputs[i] for i in read])


def form_of(op: AtenOp, kind: StepKind) -> Form | None:
    name = ops.plain_name(op.func)
    if name == "view" and private.overload_of(op.func) == "dtype":
        return of_bits
    if name == "div" and op.kwargs.get("rounding_mode"):
        rounded = arb.floor if op.kwargs["rounding_mode"] == "floor" else functions.truncate
        quotient = _of_its_operands(op, lambda a, b, **_: a / b)
        return jumping(lambda own, *_: rounded(own), quotient)
    if name in ("sgn", "sign"):
        return pointwise(functions.sign) if op.operands[0].dtype.is_complex else decided
    if name == "atan2":
        return pointwise(arb.atan2, mirrored=True)
    if name in _POINTWISE:
        return pointwise(_of_its_operands(op, _POINTWISE[name]))
    if name in _JUMPING and not op.kwargs.get("decimals"):
        by, function = (_of_its_operands(op, one) for one in _JUMPING[name])
        return jumping(function, by)
    if name in _WHOLE:
        return functools.partial(_whole, op, _WHOLE[name])
    if name == "_linalg_eigh":
        return functools.partial(_eigh, "U" not in op.args[1:2] and "u" not in op.args[1:2])
    if name == "_linalg_slogdet":
        return _log_determinant
    if name == "_linalg_svd":
        return _svd
    if name == "convolution" and op.args[2] is None:
        return bilinear
    if name == "convolution_backward" and sum(op.args[-1]) == 1:
        return functools.partial(_convolution_backward, op.args[-1])
    if name in _LINEAR or kind is StepKind.SCATTERED_SUM:
        return linear
    return moved if name in _MOVING else None
