"""The part of `refops.oracle` that screens a call. A PyTorch function is also run here, as the judge's truth is."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.call import Call, Role, argument_names
from checks.core.errors import TooLarge, UsageError, first_line
from checks.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Precision
from checks.frameworks import registry
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.jax.screened import Shared, TracedCall
from checks.program.step import Interpreter, Value
from checks.truth.draws import Rules
from checks.truth.eager import EagerReference
from checks.truth.mending import IN_DOUBT, Estimate, Screening, mended, screening_of
from checks.truth.reading import mentions_jax
from checks.truth.screen import Errors, Screen, Screened, errors_of, is_a_large_sum, relative_errors, seconds_in_numpy
from refops.toolkit import Trace, is_array, to_numpy

# A screen is compiled once it has taken as long in NumPy as compiling would: this many seconds, and more for each step.
_COMPILING, _COMPILING_A_STEP = 0.1, 0.01
_COMPARED = 2**12  # elements of an output, up to which XLA's are held to NumPy's
_XLA_MAY_DIFFER = 2**4 * FLOAT64.eps


class TorchCall:
    """A call of what may be a PyTorch function. Python numbers stay as they are, unless no argument is an array."""

    backend: Backend
    rules: Rules

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs

    @functools.cached_property
    def _call(self) -> Call:
        args, kwargs = self._args, self._kwargs
        if not any(map(is_array, jax.tree.leaves((args, kwargs)))):
            args = [np.asarray(x) if isinstance(x, float | complex) else x for x in args]
        names = argument_names(self._function, len(args), "arg{}")
        return Call.of(names, args, kwargs, lambda x: Role.DATA if is_array(x) else Role.SETTING)

    @functools.cached_property
    def arrays(self) -> Sequence[np.ndarray]:
        return [to_numpy(leaf.value) for leaf in self._call.arrays]

    @functools.cached_property
    def _home(self) -> str:
        return max(filter(None, (registry.place_of(leaf.value) for leaf in self._call.arrays)), default="cpu")

    @functools.cached_property
    def _reference(self) -> EagerReference:
        return EagerReference(self._function, {}, self._call, self._home, elementwise=False)

    def gives_tensors(self) -> bool:
        """If so it is PyTorch's, though JAX may run it too: `x.var()` differs there."""
        if mentions_jax(self._function):
            return False
        reference = self._reference
        try:
            return bool(reference.outputs(self.arrays))
        except UsageError:
            return False

    def evaluate(self) -> Callable[[], Any]:
        """Raises what the function raises. What it returns gives the mended result."""
        reference = self._reference
        try:
            computed = reference.survey(self.arrays).computed
        except UsageError:  # such as a gradient that it takes itself; the run below says what else
            computed = None
        self._eager = reference.function(len(self.arrays))
        self.backend = self._eager.backend_on(self._home, HOST)
        self.rules = Rules(Precision.of(self.arrays, [], computed))
        screen = Screen(self.backend, self.rules)
        values = list(map(screen.argument, self.arrays))
        outputs, filled = self._eager.walk_whole(self.backend, screen, self.arrays, values)
        results = [self.backend.hand_over(y.value[0].clone()) for y in outputs]
        return lambda: filled(mended(self, results, screening_of(screen, self.backend.xp, outputs)))

    def walk(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        return self._eager.walk_whole(self.backend, interpreter, self.arrays, values)[0]

    walk_exactly = walk


class _JaxCall(TracedCall):
    backend = HOST

    def __init__(self, trace: Trace, arrays: Sequence[np.ndarray]) -> None:
        super().__init__(trace, arrays)
        self.rules = _rules_for(trace.eps)


@functools.cache
def _rules_for(eps: float) -> Rules:
    """Under which only steps that are coarser than `eps` are rounded."""
    format = next((one for one in (BFLOAT16, FLOAT16, FLOAT32) if one.eps <= eps), FLOAT64)
    return Rules(Precision(format, format, format))


def of_a_trace(result: Any, trace: Trace, arrays: Sequence[np.ndarray]) -> Any:
    """The result that JAX has computed for these arguments, mended."""
    leaves, tree = jax.tree.flatten(result)
    call = _JaxCall(trace, arrays)
    if tree != trace.tree:
        return result
    results = [y if isinstance(y, np.ndarray) else np.zeros(0) for y in leaves]
    with call.scope(), HOST.scope():
        try:
            screening = _screened(call, results)
        except Exception as error:  # the result itself has been computed
            warnings.warn(f"oracle could not estimate its error: {first_line(error)}", stacklevel=3)
            return result
        if screening:
            results = mended(call, results, screening)
    return jax.tree.unflatten(
        tree, [y if isinstance(x, np.ndarray) else x for x, y in zip(leaves, results, strict=True)]
    )


def _screened(call: _JaxCall, results: Sequence[np.ndarray]) -> Screening | None:
    """None if there is no need, or if it would have to call the user's own code on other numbers."""
    shared = call.shared
    computing = [step for step in shared.steps if step.kind.computes]
    if shared.calls_out or not computing or (len(computing) == 1 and is_a_large_sum(computing[0]) and not shared.loops):
        return None
    if not shared.compiled:
        with contextlib.suppress(TooLarge):
            return _in_numpy(call, shared, results)
        shared.compile(functools.partial(_in_a_trace, shared, call.rules))
    assert shared.compiled
    errors, each, facts = shared.compiled(*call.operands(on_the_host=False))
    estimates = [
        Estimate(Errors(*own), lambda own=array: own, *flags)  # type: ignore[misc]
        for own, array, flags in zip(np.asarray(errors).tolist(), each, facts.flags, strict=True)
    ]
    return Screening(estimates, facts.work)


def _in_numpy(call: _JaxCall, shared: Shared, results: Sequence[np.ndarray]) -> Screening:
    """Raises TooLarge once compiling is the better choice."""
    patience = _COMPILING + _COMPILING_A_STEP * len(shared.steps) - shared.seconds_in_numpy
    screen = Screen(HOST, call.rules, patience=patience)
    if sum(map(seconds_in_numpy, shared.steps)) > patience:
        raise TooLarge
    outputs = shared.walk(screen, list(map(screen.argument, call.operands(on_the_host=True))))
    screening = screening_of(screen, np, outputs)
    are_compared = [not y.is_mixed and y.draw is not None and y.value.size <= _COMPARED for y in outputs]
    if shared.loops or not all(are_compared):  # for the others, NumPy is quick enough
        shared.seconds_in_numpy += screen.seconds
    for i, (y, result) in enumerate(zip(outputs, results, strict=True)):
        if are_compared[i] and result.shape == y.value.shape[1:] and y.value.dtype.kind in "fc":
            screening.estimates[i] = _held_to_numpy(screening.estimates[i], y.value, result)
    return screening


def _held_to_numpy(estimate: Estimate, value: np.ndarray, result: np.ndarray) -> Estimate:
    """Some of XLA's functions are hundreds of ULP off, and it flushes subnormals. An element that shows it is in doubt."""
    differs = ~(abs(result - value) <= abs(value) * (_XLA_MAY_DIFFER + 8 * estimate.errors.relative))
    if (
        not differs.any()
        or not (differs := differs & (result != value) & ((result == result) | (value == value))).any()
    ):
        return estimate
    each = np.where(differs, np.maximum(estimate.each(), IN_DOUBT), estimate.each())
    return estimate._replace(errors=estimate.errors._replace(relative=float(each.max())), each=lambda: each)


@jax.tree_util.register_static
class _Facts:
    """What is known of a screen before it runs."""

    def __init__(self, screen: Screen, outputs: Sequence[Screened]) -> None:
        self.work, self.flags = screen.work, [(y.is_mixed, y.is_a_gradient) for y in outputs]


def _in_a_trace(shared: Shared, rules: Rules, backend: Backend, *arrays: Any) -> Any:
    xp, screen = backend.xp, Screen(backend, rules)
    outputs = shared.walk_rolled(screen, list(map(screen.argument, arrays)))
    errors = xp.asarray([errors_of(xp, y) for y in outputs])
    each = [None if y.is_mixed or y.draw is None else relative_errors(xp, y) for y in outputs]
    return errors, each, _Facts(screen, outputs)
