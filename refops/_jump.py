"""An elementwise function that is constant between its jumps, as one step.

Whatever arithmetic finds its value rounds nothing, and a tolerance must not allow for it. So it is a primitive.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from refops._exact import EXACT
from refops._numerics import standard_promotion

_jump = Primitive("refops_jump")


def jump(function: Callable[..., Array], dtype: Any, *arrays: Array) -> Array:
    """`function(*arrays)` in this dtype, with no derivative. The function must be hashable, and is compiled once."""
    return _jump.bind(*jnp.broadcast_arrays(*map(lax.stop_gradient, arrays)), function=function, dtype=jnp.dtype(dtype))


@functools.partial(jax.jit, static_argnames=("function", "dtype"))
def _evaluate(*arrays: Array, function: Callable[..., Array], dtype: Any) -> Array:
    with standard_promotion(), EXACT(False):  # this runs in floating point, whoever asks
        return function(*arrays).astype(dtype)


def _batch(arrays: tuple[Array, ...], axes: tuple[int | None, ...], **params: Any) -> tuple[Array, int]:
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    return jump(params["function"], params["dtype"], *moved), 0


_jump.def_impl(_evaluate)
_jump.def_abstract_eval(lambda x, *others, function, dtype: x.update(dtype=dtype, weak_type=False))
batching.primitive_batchers[_jump] = _batch
mlir.register_lowering(_jump, mlir.lower_fun(_evaluate, multiple_results=False))
