"""A product in which zero wins: 0 * inf and 0 * nan are 0.

Every derivative rule multiplies through it, so a branch that `where` discards adds exactly nothing to a gradient. It
is a primitive because reverse mode must transpose it, and a select on the cotangent cannot be transposed.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

_times = Primitive("refops_times")


def times(a: ArrayLike, b: ArrayLike) -> Array:
    """a * b, and 0 wherever either factor is 0."""
    dtype = jnp.result_type(a, b)
    return _times.bind(*jnp.broadcast_arrays(jnp.asarray(a, dtype), jnp.asarray(b, dtype)))


def _evaluate(a: Array, b: Array) -> Array:
    product = jnp.multiply(a, b)
    return jnp.where(jnp.isnan(product) & ((a == 0) | (b == 0)), 0, product)


def _transpose(cotangent: Any, a: Any, b: Any) -> tuple[Array | None, Array | None]:
    if isinstance(cotangent, ad.Zero):
        return None, None
    return (times(cotangent, b), None) if ad.is_undefined_primal(a) else (None, times(a, cotangent))


def _batch(args: tuple[Array, Array], axes: tuple[int | None, int | None]) -> tuple[Array, int]:
    a, b = (
        jnp.expand_dims(x, 0) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)
    )
    return times(a, b), 0


_times.def_impl(_evaluate)
_times.def_abstract_eval(lambda a, b: a)
ad.defjvp(_times, lambda tangent, a, b: times(tangent, b), lambda tangent, a, b: times(a, tangent))
ad.primitive_transposes[_times] = _transpose
batching.primitive_batchers[_times] = _batch
mlir.register_lowering(_times, mlir.lower_fun(_evaluate, multiple_results=False))
