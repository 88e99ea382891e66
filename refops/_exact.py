"""Exact forms: what an op is, apart from the series and shortcuts that compute it in floating point.

An exact form is a plain JAX formula that gives the true result if its steps are done in arithmetic of any precision. It
may cancel and overflow freely. It has no series, no shortcut for small or large arguments, and no rounded constant. It
keeps the op's guards for infinities and poles, where the steps follow IEEE.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Function = Callable[..., Any]

# While this is set, an op traces as its exact form. It is part of the key of JAX's caches.
EXACT = jax.make_user_context(False)


def exact_form(formula: Function) -> Callable[[Function], Function]:
    """Declare the formula that takes a function's place while EXACT is set. Put it below `op` and `with_partials`."""

    def declare(function: Function) -> Function:
        @functools.wraps(function)
        def call(*arrays: Any, **params: Any) -> Any:
            return (formula if EXACT.value else function)(*arrays, **params)

        return call

    return declare


def constant(nearest: float, formula: Function) -> Function:
    """A function that gives a number which no float holds: the nearest float, or in an exact form its formula."""
    return lambda: formula() if EXACT.value else nearest


def unrounded(x: float) -> Any:
    """A Python number. In an exact form it is an array, so that arithmetic on it is traced and not rounded."""
    return jnp.asarray(float(x)) if EXACT.value else x


def root_of(x: Any) -> Any:
    """The square root of a Python number, or of a constant."""
    return lax.sqrt(x * 1.0) if EXACT.value else math.sqrt(x)


half_turn = constant(math.pi, lambda: lax.acos(-1.0))
ln2 = constant(math.log(2), lambda: lax.log(2.0))
