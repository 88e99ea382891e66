"""Evaluation of any JAX or PyTorch function in float64."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refops._entry import import_checks
from refops._op import Op
from refops._widening import widened
from refops._x64 import enable_x64


def oracle(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it runs in float64 and returns NumPy arrays.

    Arguments may be NumPy, JAX or DLPack arrays, Python scalars, or pytrees of these; they are widened exactly. Apply
    `grad`, `vmap` and `jit` inside the oracle, as in `oracle(jax.grad(f))`. The caller's configuration is untouched.

    It stays the same function: it draws the random numbers that it draws in the arguments' own dtype, and keeps a cast
    to a narrower type than theirs. A warning names any step that could not be run in float64.

    A PyTorch function or module is run in float64 too, through its `.float()` casts and `autocast`.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or isinstance(function, Op):
            return _in_jax(function, args, kwargs)
        leaves = jax.tree.leaves((args, kwargs))
        has_tensors = any(map(torch.is_tensor, leaves))
        if isinstance(function, torch.nn.Module) or (
            has_tensors and import_checks("truth.oracle").takes_tensors(function, args, kwargs)
        ):
            return import_checks("truth.oracle").evaluate(function, args, kwargs)
        try:
            return _in_jax(function, args, kwargs)
        except Exception as error:
            if any(isinstance(x, jax.core.Tracer) for x in leaves):
                raise
            as_jax = error
        try:
            return import_checks("truth.oracle").evaluate(function, args, kwargs)
        except Exception:
            if has_tensors:
                raise
        raise as_jax

    return call


def _in_jax(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Its arguments lie on one device, unless it needs the explicit mesh axes that their types had."""
    shardings = [_explicit_sharding(x) for x in jax.tree.leaves((args, kwargs))]
    if all(one is None for one in shardings):
        return _in_float64(function, args, kwargs)

    def sharded(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = [x if one is None else jax.device_put(x, one) for x, one in zip(leaves, shardings, strict=True)]
        args, kwargs = jax.tree.unflatten(tree, leaves)
        return function(*args, **kwargs)

    with contextlib.suppress(Exception):
        return _in_float64(function, args, kwargs)
    return _in_float64(sharded, args, kwargs)


def _explicit_sharding(x: Any) -> Any:
    """That of an array on a mesh with explicit axes. None for anything else."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return None
    return x.sharding if jax.typeof(x).sharding.mesh.explicit_axes else None


def _in_float64(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not isinstance(function, Op) and (stepwise := _step_by_step(function, args, kwargs)):
        return stepwise[0]
    # A Python float would take on the dtype of whatever it meets. As a keyword it may be static, so it stays.
    args = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float | complex) else x, args)
    args, kwargs = jax.tree.map(_widen_leaf, (args, kwargs))
    with enable_x64(True):
        args, kwargs = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, (args, kwargs))
        return jax.tree.map(lambda y: np.array(y) if isinstance(y, jax.Array) else y, function(*args, **kwargs))


def _step_by_step(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any] | None:
    """The result, if a plain call on float64 arrays would not be the same function in float64."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    positional = len(jax.tree.leaves(args))
    given: dict[int, Any] = {}
    for i, x in enumerate(leaves):
        if is_array(x) and jnp.issubdtype(_widen_leaf(x).dtype, jnp.inexact):
            given[i] = to_numpy(x)
        elif isinstance(x, float | complex) and i < positional:
            given[i] = x

    def flat(*arrays: Any) -> Any:
        replaced = dict(zip(given, arrays, strict=True))
        rest = {i: jnp.asarray(x) if isinstance(x, np.ndarray) else x for i, x in enumerate(leaves) if i not in given}
        args, kwargs = jax.tree.unflatten(tree, [(replaced | rest)[i] for i in range(len(leaves))])
        return function(*args, **kwargs)

    found = widened(flat, list(given.values()), [widen(np.asarray(x)) for x in given.values()])
    if found is None:
        return None
    result, narrow_steps = found
    if narrow_steps:
        warnings.warn(f"oracle could not run {', '.join(sorted(narrow_steps))} in float64.", stacklevel=4)
    return (jax.tree.map(np.array, result),)


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | jax.Array) or hasattr(x, "__dlpack__")


def to_numpy(x: Any) -> np.ndarray:
    """Any framework's array on the host, in its own dtype."""
    if hasattr(x, "resolve_conj"):  # autograd and lazily conjugated tensors cannot be exported as they are
        x = x.detach().to_dense().resolve_conj().resolve_neg().cpu()
        name = str(x.dtype).removeprefix("torch.")
        if name == "complex32":
            raise ValueError("NumPy has no complex32, so refops cannot judge it. Cast the tensor to complex64.")
        if name == "bfloat16" or name.startswith("float8"):  # PyTorch can hand NumPy only the bits of these
            return x.view(getattr(sys.modules["torch"], f"int{8 * x.itemsize}")).numpy(force=True).view(name).copy()
        return x.numpy(force=True)
    if hasattr(x, "__cuda_array_interface__") and hasattr(x, "get"):
        return x.get()
    if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
        with enable_x64(True):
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
