"""Derivatives where eigenvalues or singular values repeat."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from refops._numerics import standard_promotion

Factors = tuple[Array, ...]
_SAME = 8  # computed values that are within so many roundings of the largest one's size count as equal


def resolution(values: Array) -> Array:
    return _SAME * jnp.finfo(values.dtype).eps * jnp.abs(lax.stop_gradient(values)).max(-1, keepdims=True)


def inverse(x: Array, least: Array) -> Array:
    """1 / x, and 0 where that would divide by a rounding error."""
    is_zero = jnp.abs(x) <= least
    return jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, x))


def inverse_gaps(values: Array) -> Array:
    return inverse(values[..., None, :] - values[..., None], resolution(values)[..., None])


def moved_apart(values: Array, from_zero: bool) -> Array:
    """Rising values, with equal ones moved apart by about √eps. `from_zero` moves zeros away from zero too."""
    fixed, least = lax.stop_gradient(values), resolution(values)
    previous = jnp.concatenate([jnp.full_like(fixed[..., :1], 0 if from_zero else -jnp.inf), fixed[..., :-1]], -1)
    is_repeated, places = fixed - previous <= least, jnp.arange(1, values.shape[-1] + 1)
    ranks = places - lax.cummax(jnp.where(is_repeated, 0, places), values.ndim - 1)
    eps, largest = jnp.finfo(values.dtype).eps, jnp.abs(fixed).max(-1, keepdims=True)
    largest = jnp.where(largest == 0, 1, largest)
    size = jnp.where(jnp.abs(fixed) <= least, largest, jnp.abs(fixed))
    return values + ranks * jnp.sqrt(eps * size) * jnp.sqrt(largest)


def with_derivatives(
    factorise: Callable[[Array], Factors], tangents: Callable[..., Factors], moved: Callable[..., Factors]
) -> Callable[[Array], Factors]:
    """The second derivative of a symmetric function of equal values is a limit of difference quotients between them.

    So from the second order on, equal values are moved apart. The value and the first derivative never see that.
    """

    def rule(again: Callable[[Array], Factors], primals: tuple[Array], moves: tuple[Array]) -> tuple[Factors, Factors]:
        with standard_promotion():
            factors = again(*primals)
            return factors, tangents(*factors, *moves)

    first, second, further = (jax.custom_jvp(f) for f in (factorise, factorise, lambda a: moved(*factorise(a))))
    first.defjvp(functools.partial(rule, second))
    second.defjvp(functools.partial(rule, further))
    further.defjvp(functools.partial(rule, further))
    return first
