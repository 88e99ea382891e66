"""Evaluation of any JAX function in float64."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def oracle(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it runs in float64 and returns NumPy arrays.

    Arguments may be NumPy, JAX or DLPack arrays, Python scalars, or pytrees of these; they are widened exactly. Apply
    `grad`, `vmap` and `jit` inside the oracle, as in `oracle(jax.grad(f))`. The caller's configuration is untouched.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        # A Python float would take on the dtype of whatever it meets. As a keyword it may be static, so it stays.
        args = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float | complex) else x, args)
        args, kwargs = jax.tree.map(_widen_leaf, (args, kwargs))
        with jax.enable_x64(True):
            args, kwargs = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
            return jax.tree.map(lambda y: np.array(y) if isinstance(y, jax.Array) else y, function(*args, **kwargs))

    return call


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | jax.Array) or hasattr(x, "__dlpack__")


def to_numpy(x: Any) -> np.ndarray:
    """Any framework's array on the host, in its own dtype."""
    if hasattr(x, "resolve_conj"):  # autograd and lazily conjugated tensors cannot be exported as they are
        x = x.detach().resolve_conj().resolve_neg().cpu()
        return x.float().numpy().astype(jnp.bfloat16) if str(x.dtype).endswith("bfloat16") else x.numpy()
    if hasattr(x, "__cuda_array_interface__") and hasattr(x, "get"):
        return x.get()
    if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
        with jax.enable_x64(True):
            return np.asarray(jnp.from_dlpack(x))
    return np.asarray(x)


def widen(x: np.ndarray) -> np.ndarray:
    """Floats as float64 or complex128. This is done in NumPy because XLA on the CPU flushes subnormals."""
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64, copy=False)


def _widen_leaf(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise TypeError("oracle got a traced value. Put the transformation inside it: oracle(jax.grad(f))")
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    return widen(to_numpy(x)) if is_array(x) else x
