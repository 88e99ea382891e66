"""What "the same function, in float64" means, for `oracle` and for the judge's truth alike.

Calling a function on float64 arrays is best where it works, because its constants keep all their digits. But a function
that draws random numbers, reads `finfo` or looks at bits is then another function. It is traced in its own dtype
instead, and its steps are run on float64 values.
"""

import contextlib
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from refops._branching import along_its_branches
from refops._jaxprs import CALLS_OUT, ArrayWalker, Equation, FlatJaxpr, TracedWalker, form_of, is_key
from refops._x64 import enable_x64

# JAX and the references choose their series by dtype, but stay the same functions.
_LIBRARIES = (f"{pathlib.Path(jax.__file__).parent}/", f"{pathlib.Path(__file__).parent}/")
_WALKER = f"{pathlib.Path(__file__).parent}/_jaxprs.py"  # it writes the user's own loops anew, inside a `shard_map`
_READS_BITS = {"bitcast_convert_type", "nextafter"}
_COMBINES_SCALARS = ("scatter", "reduce", "select_and_scatter")  # with a function in one of these parameters:
_COMBINERS = ("update_jaxpr", "jaxpr", "select_jaxpr", "scatter_jaxpr")
_DTYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type", "out_dtype")
_SINGLE_EPS = 2.0**-23


def _is_floating(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _wide(dtype: Any) -> Any:
    if not _is_floating(dtype):
        return dtype
    return np.dtype(complex if jnp.issubdtype(dtype, jnp.complexfloating) else float)


def is_in_a_library(equation: Equation) -> bool:
    bodies = [jaxpr for caller in equation.callers for jaxpr in core.jaxprs_in_params(caller.params)]
    files = [str(jaxpr.debug_info.func_filename) for jaxpr in bodies]
    return any(file.startswith(_LIBRARIES) and file != _WALKER for file in files)


def _scalars(program: FlatJaxpr) -> list[np.ndarray]:
    """The floating-point numbers that the function's author wrote down."""
    found = []
    for part in program.everything():
        slots = {slot for equation in part.equations if not is_in_a_library(equation) for slot in equation.inputs}
        for slot in slots & part.constants.keys():
            value, aval = part.constants[slot]
            if not aval.shape and jnp.issubdtype(aval.dtype, jnp.floating):
                found.append(np.asarray(value, aval.dtype))
    return found


def depends_on_dtype(own: FlatJaxpr, wide: FlatJaxpr) -> bool:
    """Whether two traces of a function, in its own dtype and in float64, are different functions."""
    for equation in (equation for part in wide.everything() for equation in part.equations):
        eqn = equation.eqn
        if equation.primitive in ("random_bits", "random_gamma", "rng_bit_generator", "nextafter"):
            return True
        if equation.primitive == "bitcast_convert_type" and eqn.invars[0].aval.shape != eqn.outvars[0].aval.shape:
            return True
    if own is wide:
        return False
    exact = np.array([float(x) for x in _scalars(wide)])
    with np.errstate(all="ignore"):
        for x in _scalars(own):
            info, rounded = jnp.finfo(x.dtype), exact.astype(x.dtype).astype(float)
            is_a_rounding = np.isclose(rounded, float(x), 2 * float(info.eps), 0, equal_nan=True).any()
            if not is_a_rounding and float(x) not in (0, 1):  # derivative rules and reductions add zeros and ones
                return True
    return False


def _is_typed(equation: Equation) -> bool:
    """Whether the step works only on the dtypes that it was traced for."""
    if equation.primitive == "custom_linear_solve" or equation.primitive.startswith(_COMBINES_SCALARS):
        return False
    return equation.primitive in _READS_BITS | CALLS_OUT or bool(list(core.jaxprs_in_params(equation.eqn.params)))


def stays_narrow(equation: Equation) -> bool:
    """Whether `bind_wide` would compute it in fewer digits than float64 has."""
    return _is_typed(equation) and equation.primitive not in _READS_BITS and _result_eps(equation) >= _SINGLE_EPS


def _retraced(jaxpr: Any) -> Any:
    """The function with which a scatter or a reduction combines two numbers, for float64 ones."""
    like = [jax.ShapeDtypeStruct((), _wide(v.aval.dtype)) for v in getattr(jaxpr, "jaxpr", jaxpr).invars]
    closed = jax.make_jaxpr(lambda *numbers: run_wide(FlatJaxpr(jaxpr), numbers))(*like)
    return closed if hasattr(jaxpr, "consts") else closed.jaxpr


def bind_wide(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """One step on float64 operands, with float64 results. Integers keep their dtypes."""
    params, dtypes, changed = equation.eqn.params, [v.aval.dtype for v in equation.eqn.invars], {}
    if not _is_typed(equation):
        changed = {name: _wide(params[name]) for name in _DTYPE_PARAMETERS if params.get(name) is not None}
        if any(dtype != _wide(dtype) for dtype in dtypes):
            changed |= {name: _retraced(params[name]) for name in _COMBINERS if params.get(name) is not None}
        dtypes = list(map(_wide, dtypes))
    typed = [x if is_key(x) else jnp.asarray(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
    if equation.primitive == "custom_linear_solve" and _result_eps(equation) >= _SINGLE_EPS:
        matvec, vecmat, solve, _ = lengths = params["const_lengths"]
        own = [*typed[matvec + vecmat :][:solve], *typed[sum(lengths) :]]
        return run_wide(FlatJaxpr(params["jaxprs"].solve), own)
    return [y if is_key(y) else y.astype(_wide(y.dtype)) for y in equation.bind(typed, **changed)]


def _eps(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) if _is_floating(dtype) else 0.0


def _result_eps(equation: Equation) -> float:
    return max((_eps(v.aval.dtype) for v in equation.eqn.outvars), default=0.0)


class _Widener(ArrayWalker):
    """Results of a type coarser than `eps` are rounded to it, as that is part of the function."""

    def __init__(self, eps: float) -> None:
        self._eps = eps
        self.narrow_steps: set[str] = set()

    def constant(self, value: Any, aval: Any) -> Any:
        return value if is_key(aval) else jnp.asarray(np.asarray(value, aval.dtype).astype(_wide(aval.dtype)))

    def primitive(self, equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        results = bind_wide(equation, inputs)
        if _result_eps(equation) > self._eps:
            return [y.astype(v.aval.dtype).astype(y.dtype) for y, v in zip(results, equation.eqn.outvars, strict=True)]
        if stays_narrow(equation):
            self.narrow_steps.add(equation.primitive)
        return results


class _TracedWidener(TracedWalker):
    """Nothing is rounded."""

    def constant(self, value: Any, aval: Any) -> Any:
        return value if is_key(aval) else jnp.asarray(value, aval.dtype).astype(_wide(aval.dtype))

    def primitive(self, equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        return bind_wide(equation, inputs)


def run_wide(program: FlatJaxpr, arrays: Sequence[Any]) -> list[Any]:
    """Its steps on float64 arrays, traced or not, whatever dtypes it asks for. 64-bit types must be switched on."""
    return program.run(arrays, _TracedWidener())


@dataclasses.dataclass(eq=False)
class Trace:
    """A function's steps. Those of a type coarser than `eps` are rounded to it, as that is part of the function."""

    jaxpr: Any
    tree: Any  # of its result
    again: Callable[[], Any]  # traces it once more, for another jaxpr
    eps: float

    @functools.cached_property
    def program(self) -> FlatJaxpr:
        return FlatJaxpr(self.jaxpr)

    @functools.cached_property
    def form(self) -> Hashable:
        return form_of(self.jaxpr)

    @property
    def constants(self) -> Sequence[Any]:
        """The arrays that the function closes over."""
        return self.jaxpr.consts


def trace_of(function: Callable[..., Any], arrays: Sequence[Any], x64: bool, eps: float) -> Trace | None:
    """None for a function that branches on values, or is not JAX's at all."""

    def traced() -> tuple[Any, Any]:
        with enable_x64(x64):
            return jax.make_jaxpr(functools.partial(function), return_shape=True)(*arrays)

    with contextlib.suppress(Exception):
        jaxpr, result = traced()
        return Trace(jaxpr, jax.tree.structure(result), lambda: traced()[0], eps)
    return None


def widened(function: Callable[..., Any], own: Sequence[Any], wide: Sequence[np.ndarray]) -> tuple[Trace | None, bool]:
    """The steps of the same function in float64, if it can be traced, and whether a plain call on `wide` takes them."""
    own_eps = [_eps(x.dtype if hasattr(x, "dtype") else jnp.result_type(x)) for x in own]
    x64, eps = jax.enable_x64.value or any(0 < eps < _SINGLE_EPS for eps in own_eps), max([_SINGLE_EPS, *own_eps])
    in_float64 = trace_of(function, wide, True, eps)
    is_wide_already = x64 and all(getattr(x, "dtype", None) == y.dtype for x, y in zip(own, wide, strict=True))
    as_given = in_float64 if is_wide_already else trace_of(function, own, x64, eps)
    if not as_given and not in_float64 and x64:  # a loop with a float32 state takes float64 arrays only as float32 ones
        as_given = trace_of(function, own, False, eps)
    if as_given and (not in_float64 or depends_on_dtype(as_given.program, in_float64.program)):
        return as_given, False
    if in_float64:
        return in_float64, _is_wide(in_float64)
    branching = trace_of(along_its_branches(function, wide), wide, True, eps)
    return branching if branching and _is_wide(branching) else None, True


def _is_wide(trace: Trace) -> bool:
    parts = trace.program.everything()
    return all(_result_eps(equation) < _SINGLE_EPS for part in parts for equation in part.equations)


def step_by_step(trace: Trace, wide: Sequence[np.ndarray]) -> tuple[Any, set[str]]:
    """The result in float64, and the steps that stayed narrower."""
    widener = _Widener(trace.eps)
    with enable_x64(True):
        outputs = trace.program.run([jnp.asarray(x) for x in wide], widener)
    return jax.tree.unflatten(trace.tree, outputs), widener.narrow_steps
