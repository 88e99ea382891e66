"""Checks and conversions for the arguments of a reference. Every error names the argument."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refops._inputs import Inputs

Axis = int | tuple[int, ...] | None


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    require(value in choices, f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}")


def axis_of(x: Array, axis: Any) -> int:
    require(isinstance(axis, int) and not isinstance(axis, bool), f"`axis` must be an integer, not {axis!r}")
    require(-x.ndim <= axis < x.ndim, f"`axis` is {axis}, which is out of range for shape {x.shape}")
    return axis % x.ndim


def axes_of(x: Array, axis: Axis) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    axes = tuple(axis_of(x, one) for one in (axis if isinstance(axis, tuple) else (axis,)))
    require(len(set(axes)) == len(axes), f"`axis` is {axis}, which names an axis twice")
    return axes


def per_axis(name: str, value: Any, count: int, least: int) -> tuple[int, ...]:
    """One whole number for each spatial axis."""
    values = value if isinstance(value, tuple) else (value,) * count
    valid = len(values) == count and all(isinstance(one, int) and one >= least for one in values)
    require(valid, f"`{name}` must be an integer of at least {least}, or {count} of them, not {value!r}")
    return values


def broadcast_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"`{name}` {shape}" for name, shape in shapes.items())
        raise ValueError(f"the shapes of {listed} do not broadcast") from None


def static(name: str, value: Any, default: Any, takes_text: bool = False) -> Any:
    """A parameter as a hashable Python value of the kind that its default has."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"`{name}` is static and cannot be traced. Bind it with functools.partial or static_argnames")
    if isinstance(value, list | tuple):
        return tuple(static(name, one, None) for one in value)
    if hasattr(value, "shape"):
        if value.shape != ():
            raise TypeError(f"`{name}` must be a plain number, not an array of shape {value.shape}")
        value = value.item()
    if isinstance(default, bool) and value not in (True, False):
        raise TypeError(f"`{name}` must be True or False, not {value!r}")
    if takes_text and isinstance(value, str):
        return value
    numeric = isinstance(value, numbers.Real)
    if isinstance(default, str):
        raise TypeError(f"`{name}` must be a string such as {default!r}, not {value!r}")
    if not numeric and (value is not None or isinstance(default, float)):
        raise TypeError(f"`{name}` must be a {'string' if takes_text else 'number'}, not {value!r}")
    return operator.index(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def as_array(name: str, value: Any) -> Any:
    if isinstance(value, Array | np.ndarray | np.generic | numbers.Number):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(f"`{name}` must be an array of numbers, not {type(value).__name__}") from None


def prepare(inputs: Inputs, arrays: Mapping[str, Array]) -> tuple[dict[str, Array], np.dtype]:
    """The arrays in the dtype to compute in, and the dtype to return."""
    floating = {name: x for name, x in arrays.items() if inputs.args[name].floating}
    added = {name: x for name, x in arrays.items() if inputs.args[name].additive and is_real(x)}
    for name, x in arrays.items():
        role = inputs.args[name].role
        if role == "index" and not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"`{name}` must hold integers, not {x.dtype}")
        if role == "mask" and x.dtype != bool and name not in added:
            due = "boolean or floating" if inputs.args[name].additive else "boolean"
            raise TypeError(f"`{name}` must be {due}, not {x.dtype}")
        if jnp.iscomplexobj(x) and not inputs.complex:
            raise TypeError(f"`{name}` must be real, not {x.dtype}")
    if inputs.elementwise:
        broadcast_shape(**{name: x.shape for name, x in arrays.items()})
    dtype = _promoted([x for name, x in floating.items() if not inputs.args[name].dtype])
    working = jnp.float32 if jnp.finfo(dtype).bits < 32 else dtype
    return {**arrays, **{name: x.astype(working) for name, x in (floating | added).items()}}, dtype


def is_real(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _promoted(arrays: Sequence[Array]) -> np.dtype:
    """JAX promotes no float8 type. Beside any other dtype, they give way. E8M0 holds no result: only exponents."""
    stored = {x.dtype for x in arrays if is_real(x) and x.dtype.itemsize == 1}
    others = [x for x in arrays if x.dtype not in stored]
    if len(stored) == 1 and all(jax.typeof(x).weak_type for x in others):
        dtype = stored.pop()
        return dtype if jnp.finfo(dtype).nmant else np.dtype("float32")
    return jnp.result_type(*others, 0.0)
