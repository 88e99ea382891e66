"""Decorators that turn a derivative, written once, into a `custom_jvp` that serves both modes and every order."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from refops._exact import Function
from refops._numerics import inside_a_reference
from refops._product import times


def with_partials(partials: Function) -> Callable[[Function], Function]:
    """Give an elementwise function its derivative. `partials(*arrays, **params)` returns one factor per array."""

    def tangent(value: Array, arrays: tuple[Array, ...], tangents: tuple[Any, ...], params: dict[str, Any]) -> Array:
        factors = partials(*arrays, **params)
        factors = factors if isinstance(factors, tuple) else (factors,)
        terms = [
            # Taking the value itself where it is NaN keeps the NaN at every order.
            times(t, jnp.where(jnp.isnan(value), value, factor))
            for t, factor in zip(tangents, factors, strict=True)
            if not isinstance(t, SymbolicZero)
        ]
        return functools.reduce(operator.add, terms) if terms else jnp.zeros_like(value)

    return lambda function: _attach(function, tangent)


def with_jvp(jvp: Function) -> Callable[[Function], Function]:
    """Give a function of one array its derivative. `jvp(x, value, tangent, **params)` is linear in the tangent."""

    def tangent(value: Array, arrays: tuple[Array, ...], tangents: tuple[Any, ...], params: dict[str, Any]) -> Array:
        if isinstance(tangents[0], SymbolicZero):
            return jnp.zeros_like(value)
        return jvp(arrays[0], value, tangents[0], **params)

    return lambda function: _attach(function, tangent)


def _attach(function: Function, tangent: Function) -> Function:
    @functools.wraps(function)
    def call(*arrays: Array, **params: Any) -> Array:
        @jax.custom_jvp
        def bound(*arrays: Array) -> Array:
            return function(*arrays, **params)

        def rule(arrays: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
            with inside_a_reference():
                value = bound(*arrays)
                return value, tangent(value, arrays, tangents, params)

        bound.defjvp(rule, symbolic_zeros=True)
        return bound(*arrays)

    return call
