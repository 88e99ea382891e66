"""The common JAX primitives in NumPy, on stacks of float64 arrays.

That compiles nothing, flushes no subnormals, and keeps XLA from vouching for itself.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np

from checks.core.formats import is_floating, join
from checks.frameworks.jax import elimination_in_numpy, indexing_in_numpy
from checks.program.step import aligned, depth_of, draw
from refops.toolkit import Equation, widen

Stack = np.ndarray
_SHORT_ROW, _MANY_ROWS = 16, 2**10  # NumPy's reductions take longer to begin such a row than to go through it

_ERFC_TAIL = 0.5  # below it, 1 - erf has little to cancel


def _times(a: Stack, b: Stack) -> Stack:
    product = a * b
    undefined = np.isnan(product)
    return np.where(undefined & ((a == 0) | (b == 0)), 0, product) if undefined.any() else product


def _divide(a: Stack, b: Stack) -> Stack:
    return a / b if is_floating(a) else (a - np.fmod(a, b)) // b


def _special(name: str, x: Stack) -> Stack:
    from scipy import special  # it takes a tenth of the time in which a worker starts

    return getattr(special, name)(x)


def _erfc(x: Stack) -> Stack:
    """SciPy's is hundreds of ULP off in the tail. The C library's is right, but has to be called for each number."""
    found, is_in_the_tail = _special("erfc", x), x > _ERFC_TAIL
    found[is_in_the_tail] = list(map(math.erfc, x[is_in_the_tail].tolist()))
    return found


def _select(which: Stack, *cases: Stack) -> Stack:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "exp", "exp2", "expm1", "log", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "square")},
    **{name: getattr(np, name) for name in ("real", "imag", "conj", "atan", "atanh", "atan2", "pow")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "rem": np.fmod},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater},
    **{"ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite, "shift_left": np.left_shift},
    **{"div": _divide, "refops_times": _times, "select_n": _select, "complex": join},
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "shift_right_arithmetic": lambda x, n: (x.view(f"i{x.itemsize}") >> n.view(f"i{n.itemsize}")).view(x.dtype),
    **{name: functools.partial(_special, name.replace("_", "")) for name in ("erf", "erf_inv")},
    "erfc": _erfc,
    "name": lambda x: x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}
_REDUCTIONS = {
    **{"reduce_sum": np.add, "reduce_prod": np.multiply, "reduce_max": np.maximum, "reduce_min": np.minimum},
    **{"reduce_or": np.bitwise_or, "reduce_and": np.bitwise_and},
}
_SCANS = {"cumsum": np.add, "cumprod": np.multiply, "cummax": np.maximum, "cummin": np.minimum}


def _after_stack(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _broadcast(x: Stack, *, shape: tuple[int, ...], broadcast_dimensions: Sequence[int], **_: Any) -> Stack:
    sizes = dict(zip(broadcast_dimensions, x.shape[1:], strict=True))
    return np.broadcast_to(x.reshape(len(x), *(sizes.get(i, 1) for i in range(len(shape)))), (len(x), *shape))


def _reshape(x: Stack, *, new_sizes: tuple[int, ...], dimensions: Sequence[int] | None, **_: Any) -> Stack:
    return (x if dimensions is None else x.transpose(0, *_after_stack(dimensions))).reshape(len(x), *new_sizes)


def _slice(x: Stack, *, start_indices: Any, limit_indices: Any, strides: Any) -> Stack:
    return x[:, *map(slice, start_indices, limit_indices, strides or [1] * len(start_indices))]


def _pad(x: Stack, fill: Stack, *, padding_config: Sequence[tuple[int, int, int]]) -> Stack:
    shape, places, crops = [], [], []
    for n, (low, high, gap) in zip(x.shape[1:], padding_config, strict=True):
        start, span = max(low, 0), max(n + (n - 1) * gap, 0)
        shape.append(start + span + max(high, 0))
        places.append(slice(start, start + span, gap + 1))
        crops.append(slice(max(-low, 0), shape[-1] + min(high, 0)))
    padded = np.empty((max(len(x), len(fill)), *shape), x.dtype)
    padded[...] = fill.reshape(-1, *[1] * len(shape))
    padded[:, *places] = x
    return padded[:, *crops]


def _same_depth(stacks: Sequence[Stack]) -> list[Stack]:
    depth = max(map(len, stacks))
    return [np.broadcast_to(x, (depth, *x.shape[1:])) for x in stacks]


def _dot(a: Stack, b: Stack, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Stack:
    if preferred_element_type is not None and not is_floating(a):  # narrow integers are widened before they multiply
        a, b = (widen(x.astype(preferred_element_type)) for x in (a, b))
    matrices, kept = [], []
    for x, summed, batch in zip((a, b), *dimension_numbers, strict=True):
        free = [axis for axis in range(x.ndim - 1) if axis not in (*summed, *batch)]
        sizes = [[x.shape[axis + 1] for axis in group] for group in (batch, free, summed)]
        moved = x.transpose(0, *_after_stack([*batch, *free, *summed]))
        matrices.append(moved.reshape(len(x), *map(math.prod, sizes)))
        kept += sizes[1]
    product = matrices[0] @ matrices[1].mT
    return product.reshape(len(product), *sizes[0], *kept)


def _scan(ufunc: Any, x: Stack, *, axis: int, reverse: bool) -> Stack:
    flip = functools.partial(np.flip, axis=axis + 1) if reverse else np.asarray
    return flip(ufunc.accumulate(flip(x), axis + 1, dtype=x.dtype))


def _reduce(ufunc: Any, x: Stack, *, axes: Sequence[int], **_: Any) -> Stack:
    is_along_short_rows = tuple(axes) == (x.ndim - 2,) and 1 < x.shape[-1] <= _SHORT_ROW
    if is_along_short_rows and x.dtype == float and x.size >= _MANY_ROWS * x.shape[-1]:
        return np.einsum("...n->...", x) if ufunc is np.add else functools.reduce(ufunc, np.moveaxis(x, -1, 0))
    start = {np.maximum: {"initial": -np.inf}, np.minimum: {"initial": np.inf}}.get(ufunc, {}) if is_floating(x) else {}
    return ufunc.reduce(x, _after_stack(axes), dtype=x.dtype, **start)


def _convert(x: Stack, *, new_dtype: Any, **_: Any) -> Stack:
    """Floats stay wide: the caller accounts for a narrowing cast as one rounding."""
    wide = widen(np.empty(0, new_dtype)).dtype
    if jax.dtypes.issubdtype(wide, np.integer) and is_floating(x):  # XLA saturates, where NumPy wraps
        ends = ml_dtypes.iinfo(wide)
        inside = np.trunc(np.nan_to_num(x.real)).clip(ends.min, None).astype(wide)
        return np.where(x.real >= ends.max, np.asarray(ends.max, wide), inside)
    return (x.real if wide.kind in "fiu" else x).astype(wide, copy=False)


def _round(x: Stack, *, rounding_method: int) -> Stack:
    """Halves go to the even neighbour, or else away from zero."""
    return np.rint(x) if rounding_method else np.trunc(x) + np.trunc(2 * np.modf(x)[0])


STRUCTURED: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_reduce, ufunc) for name, ufunc in _REDUCTIONS.items()},
    **{name: functools.partial(_scan, ufunc) for name, ufunc in _SCANS.items()},
    **{"broadcast_in_dim": _broadcast, "reshape": _reshape, "slice": _slice, "pad": _pad, "dot_general": _dot},
    "convert_element_type": _convert,
    "round": _round,
    "integer_pow": lambda x, *, y: x**y,
    "transpose": lambda x, *, permutation: x.transpose(0, *_after_stack(permutation)),
    "squeeze": lambda x, *, dimensions: x.squeeze(_after_stack(dimensions)),
    "rev": lambda x, *, dimensions: np.flip(x, _after_stack(dimensions)),
    "concatenate": lambda *xs, dimension: np.concatenate(_same_depth(xs), dimension + 1),
    "stack": lambda *xs, axis: np.stack(_same_depth(xs), axis + 1),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis + 1),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis + 1, 0)),
    "iota": lambda *, dtype, shape, dimension, **_: _broadcast(
        widen(np.arange(shape[dimension]).astype(dtype))[None], shape=shape, broadcast_dimensions=[dimension]
    ),
}


# These take one draw at a time. Each returns a list, or None where it leaves the work to JAX after all.
_BY_DRAW: dict[str, Callable[..., Any]] = {
    "gather": indexing_in_numpy.gather,
    "scatter-add": indexing_in_numpy.scatter_add,
    "lu": elimination_in_numpy.lu,
    "triangular_solve": elimination_in_numpy.triangular_solve,
}


def evaluate(equation: Equation, stacks: Sequence[Stack]) -> list[Stack] | None:
    """None for a primitive that is left to JAX."""
    name, eqn = equation.primitive, equation.eqn
    if eqn.params.get("out_dtype") is not None and not all(map(is_floating, stacks)):
        stacks = [widen(x.astype(eqn.params["out_dtype"])) for x in stacks]  # integers are widened before they meet
    if name in _ELEMENTWISE:
        return [_ELEMENTWISE[name](*aligned(stacks))]
    if name in STRUCTURED:
        result = STRUCTURED[name](*stacks, **eqn.params)
        return result if isinstance(result, list) else [result]
    if name in _BY_DRAW and all(x.size for x in stacks):
        draws = [_BY_DRAW[name](*(draw(x, i) for x in stacks), **eqn.params) for i in range(depth_of(stacks))]
        return list(map(np.stack, zip(*draws, strict=True))) if all(draws) else None
    if name == "bitcast_convert_type":
        old, new = eqn.invars[0].aval, eqn.outvars[0].aval
        if old.shape == new.shape:
            return [widen(stacks[0].astype(old.dtype).view(new.dtype))]
    return None
