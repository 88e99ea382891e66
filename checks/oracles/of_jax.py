"""`refops.oracle` for a JAX function, whose result is there already. Its trace is screened, in NumPy or compiled."""

import collections
import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.errors import TooLarge, Unsupported, first_line
from checks.core.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Precision, is_floating
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.jax.screened import TracedCall, compiled
from checks.oracles.large_sums import cancels_as_any_sum, is_a_large_sum, is_a_short_sum
from checks.oracles.mending import CHEAP, IN_DOUBT, Estimate, Screening, mended, screening_of
from checks.oracles.screen import Look, Screen, TooRough, seconds_in_numpy
from checks.oracles.screened import Errors, Screened, errors_of, relative_errors
from checks.program.step import Step, Tag
from checks.truth.draws import Rules
from refops.toolkit import Trace, warn_of_no_estimate

# A screen is compiled once it has taken as long in NumPy as compiling would: this many seconds, and more for each step.
_COMPILING, _COMPILING_A_STEP = 0.1, 0.01
_LONG_LOOP = 2**8  # steps. From about here on, compiling a loop takes a time that grows with their square.
_COMPARED = 2**12  # elements of an output, up to which XLA's are held to NumPy's
_XLA_MAY_DIFFER, _ESTIMATES = 2**4 * FLOAT64.eps, 8  # relatively, and by so many times the estimate
_MOST_KEPT = 32  # screeners. Each may keep a jitted function's constants in memory.
_kept: collections.OrderedDict[Hashable, "_Screener"] = collections.OrderedDict()


def mended_result(result: Any, trace: Trace, arrays: Sequence[np.ndarray], given: Any, is_an_op: bool) -> Any:
    """`result` is what JAX has computed for these arrays, which are the `given` arguments in float64."""
    (leaves, tree), call = jax.tree.flatten(result), _Call(trace, arrays)
    if tree != trace.tree or not leaves:
        return result
    results = [np.asarray(y) if isinstance(y, np.ndarray | np.generic | float | int) else np.zeros(0) for y in leaves]
    with call.scope(), HOST.scope():
        try:
            screener = _screener_for(call)
            if screener.is_needless(is_an_op) or screener.is_an_ordinary_sum(call, results):
                return result
            screening = screener.screened(call, results)
        except Exception as error:
            warn_of_no_estimate(first_line(error))
            return result
        pairs = zip(leaves, mended(call, results, screening, given), strict=True)
    return jax.tree.unflatten(tree, [new if isinstance(old, np.ndarray) else old for old, new in pairs])


class _Call(TracedCall):
    backend = HOST

    def __init__(self, trace: Trace, arrays: Sequence[np.ndarray]) -> None:
        super().__init__(trace, arrays)
        self.rules = _rules_for(trace.eps)


@functools.cache
def _rules_for(eps: float) -> Rules:
    """Under which only steps that are coarser than `eps` are rounded."""
    format = next((one for one in (BFLOAT16, FLOAT16, FLOAT32) if one.eps <= eps), FLOAT64)
    return Rules(Precision(format, format, format))


def _screener_for(call: _Call) -> "_Screener":
    form = call.form
    _kept[form] = found = _kept.pop(form, None) or _Screener(call)
    if len(_kept) > _MOST_KEPT:
        _kept.popitem(last=False)
    return found


class _Screener:
    """Screens the calls of one form."""

    def __init__(self, call: _Call) -> None:
        self._shared, self._rules = call.shared(), call.rules
        if self._shared.calls_out:
            raise Unsupported("it would have to call the function's callback on other numbers")
        self._computing = [step for step in self._shared.steps if step.kind.computes]
        self._is_large = sum(step.work for step in self._computing) > CHEAP
        may_be_rough = (self._is_large or self._shared.loops) and not self._shared.waits
        self._look = Look.ROUGH if may_be_rough else Look.USUAL
        self._compiled: Callable[..., Any] | None = None
        self._seconds_left = _COMPILING + _COMPILING_A_STEP * len(self._shared.steps)
        if self._shared.waits:
            self._seconds_left *= 1 + len(self._shared.steps) / _LONG_LOOP
        self._seconds_at_least = sum(map(seconds_in_numpy, self._shared.steps))

    def is_needless(self, is_an_op: bool) -> bool:
        """An op is written so that it does not cancel. A large one can lose its digits only to the problem itself."""
        if not self._computing:
            return True
        return is_an_op and self._is_large and not _may_be_ill_conditioned(self._computing)

    def is_an_ordinary_sum(self, call: _Call, results: Sequence[np.ndarray]) -> bool:
        """Whether its one step is a large sum that cancels as any does. A screen would double its time."""
        if len(self._computing) > 1 or self._shared.loops or not is_a_large_sum(self._computing[0]):
            return False
        return cancels_as_any_sum(np, self._computing[0], call.operands(on_the_host=True), results)

    def screened(self, call: _Call, results: Sequence[np.ndarray]) -> Screening:
        """Once a rough look has not been enough, later calls are likely to be alike."""
        if self._look is Look.ROUGH:
            with contextlib.suppress(TooRough):
                screening = self._looked_at(call, results)
                if not screening.has_lost_a_mixed_output(results):
                    return screening
            self._look, self._compiled = Look.USUAL, None
        return self._looked_at(call, results)

    def _looked_at(self, call: _Call, results: Sequence[np.ndarray]) -> Screening:
        if not self._compiled and self._seconds_at_least < self._seconds_left:
            try:
                return self._in_numpy(call, results)
            except TooLarge:
                self._seconds_left = 0
        self._compiled = self._compiled or compiled(functools.partial(self._in_a_trace, self._look))
        known = results if self._look is Look.ROUGH else ()
        errors, arrays, facts = self._compiled(known, *call.operands(on_the_host=False))
        estimates = [
            Estimate(Errors(*own), functools.partial(np.asarray, each), *flags)
            for own, each, flags in zip(np.asarray(errors).tolist(), arrays, facts.flags, strict=True)
        ]
        return Screening(estimates, facts.work)

    def _in_numpy(self, call: _Call, results: Sequence[np.ndarray]) -> Screening:
        screen = Screen(HOST, self._rules, self._look, self._seconds_left)
        outputs = self._shared.walk(screen, list(map(screen.argument, call.operands(on_the_host=True))))
        screening = screening_of(screen, HOST, _beside_the_results(screen, outputs, results))
        are_compared = [not y.is_mixed and y.value.size <= _COMPARED for y in outputs]
        if self._shared.loops or not all(are_compared):  # if not, NumPy is quick enough, and is a second opinion
            self._seconds_left -= screen.seconds
        for i, (y, result) in enumerate(zip(outputs, results, strict=True)):
            if are_compared[i] and y.draw is not None and _is_its_result(result, y):
                screening.estimates[i] = _held_to_numpy(screening.estimates[i], y.value, result)
        return screening

    def _in_a_trace(self, look: Look, backend: Backend, results: Sequence[Any], *arrays: Any) -> Any:
        screen = Screen(backend, self._rules, look)
        outputs = self._shared.walk_rolled(screen, list(map(screen.argument, arrays)))
        outputs = _beside_the_results(screen, outputs, results)
        errors = backend.xp.asarray([errors_of(backend, y) for y in outputs])
        each = [
            None if y.is_mixed or y.draw is None else relative_errors(backend, y).astype("float32") for y in outputs
        ]
        return errors, each, _Facts(screen, outputs)


@jax.tree_util.register_static
class _Facts:
    """What is known of a screen before it runs."""

    def __init__(self, screen: Screen, outputs: Sequence[Screened]) -> None:
        self.work, self.flags = screen.work, [(y.is_mixed, y.is_a_gradient) for y in outputs]


def _may_be_ill_conditioned(steps: Sequence[Step]) -> bool:
    """Of an op. A norm, a softmax or a loss is not, since it adds up squares or exponentials, or takes an average."""
    if any(Tag.FACTORISES in step.tags or is_a_short_sum(step) for step in steps):
        return True
    return not any(step.tags & {Tag.SQUARES, Tag.EXPONENTIAL} for step in steps)


def _is_its_result(result: Any, y: Screened) -> bool:
    return result.shape == y.value.shape[1:] and is_floating(result) and is_floating(y.value)


def _beside_the_results(screen: Screen, outputs: list[Screened], results: Sequence[Any]) -> list[Screened]:
    """A rough look has no values of its own for mixed outputs."""
    if not screen.was_rough:
        return outputs
    pairs = zip(outputs, results, strict=True)
    return [
        y._replace(value=own[None], draw=y.moved) if y.is_mixed and _is_its_result(own, y) else y for y, own in pairs
    ]


def _held_to_numpy(estimate: Estimate, value: np.ndarray, result: np.ndarray) -> Estimate:
    """Some of XLA's functions are hundreds of ULP off, and it flushes subnormals. Such elements are in doubt."""
    differs = ~(abs(result - value) <= abs(value) * (_XLA_MAY_DIFFER + _ESTIMATES * estimate.each()))
    if differs.any():
        differs &= (result != value) & ~(np.isnan(result) & np.isnan(value))
    if not differs.any():
        return estimate
    each = np.where(differs, np.maximum(estimate.each(), IN_DOUBT), estimate.each())
    return estimate._replace(errors=estimate.errors._replace(relative=float(each.max())), each=lambda: each)
