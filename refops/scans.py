"""Running sums and products."""

from math import inf, nan

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import axis_of
from refops._inputs import FACTOR, rows
from refops._numerics import LN2
from refops._op import Point, op
from refops._product import times
from refops._rules import with_jvp

ONE_AXIS = [{}, {"axis": 0}]


def _previous(x: Array, axis: int, first: float, by: int = 1) -> Array:
    widths = [(by, -by, 0) if one == axis else (0, 0, 0) for one in range(x.ndim)]
    return lax.pad(x, jnp.asarray(first, x.dtype), widths)


def _recurrence(factor: Array, term: Array, axis: int) -> Array:
    """yᵢ = factorᵢ · yᵢ₋₁ + termᵢ, by doubling. It is linear in `term`, so it can be transposed."""
    reach = 1
    while reach < term.shape[axis]:
        term = term + times(factor, _previous(term, axis, 0, reach))
        factor = times(factor, _previous(factor, axis, 1, reach))
        reach *= 2
    return term


@op(
    inputs=rows(complex=True, hollow=True),
    variants=ONE_AXIS,
    points=[Point([1, 2], [1, 3], [2, 1]), Point([1, nan, 2], [1, nan, nan])],
)
def cumsum(x: Array, *, axis: int = -1) -> Array:
    """The running sum along `axis`. A NaN spoils only what follows it."""
    return lax.cumsum(x, axis_of(x, axis))


@with_jvp(lambda x, value, t, axis: _recurrence(x, times(t, _previous(value, axis, 1)), axis))
def _cumprod(x: Array, *, axis: int) -> Array:
    return lax.cumprod(x, axis)


@op(
    inputs=rows(FACTOR, complex=True, hollow=True, longest=1031),
    variants=ONE_AXIS,
    points=[Point([2, 0, 3], [2, 0, 0], [1, 8, 0])],
)
def cumprod(x: Array, *, axis: int = -1) -> Array:
    """The running product along `axis`. The gradient is right at zeros."""
    axis = axis_of(x, axis)
    return _cumprod(x, axis=axis) if x.size else x


@op(
    inputs=rows(maskable=True, longest=1031),
    variants=ONE_AXIS,
    absolute=True,
    points=[Point([-inf, 0, 0], [-inf, 0, LN2], [0, 1.5, 0.5]), Point([-1000, 1000, inf], [-1000, 1000, inf])],
)
def logcumsumexp(x: Array, *, axis: int = -1) -> Array:
    """ln of the running sum of eˣ, scaled by the running maximum. Elements of -inf add nothing."""
    axis = axis_of(x, axis)
    if x.size == 0:
        return x
    fixed = lax.stop_gradient(x)
    peak = lax.cummax(jnp.where(jnp.isnan(fixed), -inf, fixed), axis)
    bounded = jnp.isfinite(peak)
    decay = jnp.exp(jnp.where(bounded, _previous(peak, axis, -inf) - peak, 0))
    total = _recurrence(decay, jnp.exp(jnp.where(bounded, x - peak, -inf)), axis)
    value = peak + jnp.log(jnp.where(bounded, total, 1))
    return jnp.where(lax.cumsum(jnp.isnan(x).astype("int32"), axis) > 0, nan, value)
