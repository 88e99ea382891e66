"""Evaluation of any JAX or PyTorch function in float64, and exactly where that loses its digits."""

import contextlib
import functools
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from refops._entry import import_checks
from refops._numerics import TEXTBOOK
from refops._op import Op, declaration_of
from refops._widening import Trace, step_by_step, trace_of, widened
from refops._x64 import enable_x64

_MOST_TRACES = 256  # of ops, that are kept


class _Evaluated(NamedTuple):
    """A result in float64. It can be screened if there is a trace, whose arguments are `arrays`."""

    result: Any
    trace: Trace | None = None
    arrays: Sequence[np.ndarray] = ()


def oracle(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that it runs in float64 and returns NumPy arrays.

    Arguments may be NumPy, JAX or DLPack arrays, Python scalars, or pytrees of these; they are widened exactly. Apply
    `grad`, `vmap` and `jit` inside the oracle, as in `oracle(jax.grad(f))`. The caller's configuration is untouched.

    It estimates its own error. Elements whose digits float64 has lost are computed again in exact arithmetic. If that
    cannot be done and fewer than ten digits are left, or eight if an argument is narrower than float64, it raises
    ValueError and names the step.

    It stays the same function: it draws the random numbers that it draws in the arguments' own dtype, and keeps a cast
    to a narrower type than theirs. A warning names any step that could not be run in float64, and says if
    the error could not be estimated.

    A PyTorch function or module is run in float64 too, through its `.float()` casts and `autocast`.
    """

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        result, trace, arrays = _evaluated(function, args, kwargs)
        if not trace:
            return result
        return _part_of_checks("of_jax").mended_result(result, trace, arrays, (args, kwargs), isinstance(function, Op))

    return call


def in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `oracle` for a JAX function, but no digit is mended. This is what tests of float64's own results need."""
    return lambda *args, **kwargs: _in_jax(function, args, kwargs, wants_a_trace=False).result


def warn_of_no_estimate(cause: str) -> None:
    """At the line that has called the oracle."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(lambda name: name.startswith(("refops.", "checks.")), modules)
    warnings.warn(f"oracle could not estimate its error: {cause}", stacklevel=len(list(inside)) + 1)


@functools.cache
def _part_of_checks(name: str) -> Any:
    return import_checks(f"oracles.{name}")


def _evaluated(function: Callable[..., Any], args: Any, kwargs: Any) -> _Evaluated:
    """A PyTorch function is screened as it runs, and so comes back mended."""
    torch = sys.modules.get("torch")
    if torch is None or isinstance(function, Op):
        return _in_jax(function, args, kwargs)
    leaves = jax.tree.leaves((args, kwargs))
    has_tensors = any(map(torch.is_tensor, leaves))
    if isinstance(function, torch.nn.Module) or has_tensors:
        call = _part_of_checks("of_torch").TorchCall(function, args, kwargs)
        if isinstance(function, torch.nn.Module) or call.gives_tensors():
            return _Evaluated(call.evaluate()())
    try:
        return _in_jax(function, args, kwargs)
    except Exception as error:
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            raise
        as_jax = error
    try:
        mend = _part_of_checks("of_torch").TorchCall(function, args, kwargs).evaluate()
    except Exception:
        if has_tensors:
            raise
    else:
        return _Evaluated(mend())
    raise as_jax


def _in_jax(function: Callable[..., Any], args: Any, kwargs: Any, wants_a_trace: bool = True) -> _Evaluated:
    """Its arguments lie on one device, unless it needs the explicit mesh axes that their types had."""
    shardings = [_explicit_sharding(x) for x in jax.tree.leaves((args, kwargs))]
    if all(one is None for one in shardings):
        return _on_wide_arrays(function, args, kwargs, wants_a_trace)

    def sharded(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        leaves = [x if one is None else jax.device_put(x, one) for x, one in zip(leaves, shardings, strict=True)]
        args, kwargs = jax.tree.unflatten(tree, leaves)
        return function(*args, **kwargs)

    with contextlib.suppress(Exception):
        return _on_wide_arrays(function, args, kwargs, wants_a_trace)
    return _on_wide_arrays(sharded, args, kwargs, wants_a_trace)


def _explicit_sharding(x: Any) -> Any:
    """That of an array on a mesh with explicit axes. None for anything else."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        return None
    return x.sharding if jax.typeof(x).sharding.mesh.explicit_axes else None


def _on_wide_arrays(function: Callable[..., Any], args: Any, kwargs: Any, wants_a_trace: bool) -> _Evaluated:
    leaves, tree = jax.tree.flatten((args, kwargs))
    positional = len(jax.tree.leaves(args))
    # A Python float would take on the dtype of whatever it meets. As a keyword it may be static, so it stays.
    wide = [
        _widen_leaf(np.asarray(x) if isinstance(x, float | complex) and i < positional else x)
        for i, x in enumerate(leaves)
    ]

    def plain_call() -> Any:
        with enable_x64(True):
            return jax.tree.map(lambda y: np.array(y) if isinstance(y, jax.Array) else y, _called(function, tree, wide))

    if isinstance(function, Op):  # an elementwise one is right to its last places by itself
        result = plain_call()
        if not wants_a_trace or declaration_of(function).inputs.elementwise:
            return _Evaluated(result)
        return _Evaluated(result, *_trace_of_an_op(function, tree, wide, positional))

    floating = [i for i, x in enumerate(wide) if isinstance(x, np.ndarray) and x.dtype.kind in "fc"]
    own, arrays = (
        [to_numpy(leaves[i]) if is_array(leaves[i]) else leaves[i] for i in floating],
        [wide[i] for i in floating],
    )
    trace, is_a_plain_call = widened(functools.partial(_with_others, function, tree, wide, floating), own, arrays)
    if not trace:
        result = plain_call()
        if wants_a_trace and floating:
            warn_of_no_estimate("the function's steps cannot be followed, as when it calls NumPy or `float`")
        return _Evaluated(result)
    if is_a_plain_call:
        return _Evaluated(plain_call(), trace, arrays)
    result, narrow_steps = step_by_step(trace, arrays)
    if narrow_steps:
        warnings.warn(f"oracle could not run {', '.join(sorted(narrow_steps))} in float64.", stacklevel=5)
    return _Evaluated(jax.tree.map(np.array, result), None if narrow_steps else trace, arrays)


def _called(function: Callable[..., Any], tree: Any, leaves: Sequence[Any]) -> Any:
    args, kwargs = jax.tree.unflatten(tree, [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in leaves])
    return function(*args, **kwargs)


def _with_others(
    function: Callable[..., Any], tree: Any, leaves: Sequence[Any], places: Sequence[int], *arrays: Any
) -> Any:
    """Calls the function with these arrays in the places of some leaves."""
    given = dict(zip(places, arrays, strict=True))
    return _called(function, tree, [given.get(i, x) for i, x in enumerate(leaves)])


_traces_of_ops: dict[Hashable, Trace | None] = {}


def _trace_of_an_op(op: Op, tree: Any, leaves: Sequence[Any], positional: int) -> tuple[Trace | None, list[np.ndarray]]:
    """With its arguments. It is kept, since tracing an op takes longer than calling it does."""
    places = [i for i, x in enumerate(leaves) if isinstance(x, np.ndarray) and (x.ndim or i < positional)]
    others, arrays = [None if i in places else x for i, x in enumerate(leaves)], [leaves[i] for i in places]
    like = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)
    key = (
        op,
        tree,
        like,
        *places,
        repr([np.asarray(x).item() if isinstance(x, np.ndarray) else x for x in others]),
        TEXTBOOK.value,
    )
    if key not in _traces_of_ops:
        if len(_traces_of_ops) >= _MOST_TRACES:
            _traces_of_ops.clear()
        function = functools.partial(_with_others, op, tree, others, places)
        _traces_of_ops[key] = trace_of(function, like, True, float(np.finfo(float).eps))
    return _traces_of_ops[key], arrays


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
