"""What `refops.oracle` does about the errors that the screen has found: nothing, exact arithmetic, or an error."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from checks.core.errors import LostDigits, NoExactForm, TooLarge, first_line
from checks.core.formats import FLOAT32, FLOAT64, formats_of
from checks.frameworks.backend import Backend
from checks.oracles.elements import Elements, NotElementwise, Unrolled
from checks.oracles.screen import Look, Screen
from checks.oracles.screened import GAIN, Blame, Errors, Screened, errors_of, relative_errors
from checks.program.origin import origin_of
from checks.program.step import Interpreter, Tag, Value
from checks.truth.draws import Rules
from checks.truth.exact import Known, Walk, settled
from checks.truth.rounding import InFloat64
from refops.toolkit import is_array, to_numpy

# Relative errors.
_LAST_PLACES = 2**4 * FLOAT64.eps  # that a result of few elements may have
_TWELVE_DIGITS = 2**12 * FLOAT64.eps  # that any result may have
_WHILE_AT_IT = 2**7 * FLOAT64.eps  # that is left where much is mended, as an estimate may be 30 times too low
TEN_DIGITS = 1e-10  # with more, it is mended at any cost, or else refused
_FOR_NARROW_ARGUMENTS = FLOAT32.eps / 16  # is refused only with more, as no result in their own dtype would show less
_BY_CHANCE = 2**8 * FLOAT64.eps  # times their number: one call in a hundred has such an element among random sums
_NEVER_BY_CHANCE = 1e-3  # however many there are
IN_DOUBT = 2 * _TWELVE_DIGITS  # an element with this error is mended, but never refused
_FEW = 2**8  # elements
_MANY = 2**4  # lost elements
_MORE_THAN_BY_CHANCE = 0.01  # of all elements
_RARE = 2**6  # among n elements, one has n times the usual relative error. It has so much more in one call of as many.
# Work in exact arithmetic, of which a million take about a second.
_AT_ONCE = 2**11  # this little is not worth picking elements from
CHEAP = 2**16  # for digits that few would miss
_FOR_A_SMALL_ELEMENT = 2**20  # of a result that is right as a whole
_MOST = 2**23
_PATIENCE = 60  # seconds, by estimate, that the closer look may take. After these, the first look stands.
_SATURATED, _GENTLE_GAIN = 0.1, 4  # a draw that departs so far counts no digits. One with this gain is taken then.
_RERUNS = 6  # times its estimate, that the work may come to as the precision rises and loops go on


class Run(Protocol):
    """A call whose steps can be given to an interpreter again."""

    backend: Backend
    rules: Rules

    @property
    def arrays(self) -> Sequence[np.ndarray]: ...

    def walk(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]: ...

    def walk_exactly(self, interpreter: Interpreter[Value], values: Sequence[Value]) -> list[Value]:
        """With each op of refops as its exact form."""


class Estimate(NamedTuple):
    """What the screen says of one output."""

    errors: Errors
    each: Callable[[], Any]  # the relative error of each element
    is_mixed: bool
    is_a_gradient: bool
    blame: Blame | None = None


class Screening(NamedTuple):
    estimates: list[Estimate]
    work: float
    has_guessed: bool = False

    def error_of(self, output: int) -> float:
        """Where positions mix, some elements cancel by chance. And all gradients are one vector, with true zeros."""
        own = self.estimates[output]
        if not own.is_mixed:
            return own.errors.relative
        sizes = [one.errors.mean_size for one in self.estimates if one.is_a_gradient and own.is_a_gradient]
        return min(own.errors.overall, own.errors.absolute / max(sizes)) if sizes else own.errors.overall

    def has_lost_a_small_element(self, output: int, count: int) -> bool:
        """Whether one of its `count` elements has fewer digits than chance explains, and that is quick to mend."""
        own = self.estimates[output]
        if not own.is_mixed or own.is_a_gradient or self.work > _FOR_A_SMALL_ELEMENT:
            return False
        return own.errors.relative > max(TEN_DIGITS, _RARE * count * own.errors.overall)

    def has_lost_a_mixed_output(self, results: Sequence[np.ndarray]) -> bool:
        mixed = [i for i, one in enumerate(self.estimates) if one.is_mixed]
        return any(self.error_of(i) > TEN_DIGITS or self.has_lost_a_small_element(i, results[i].size) for i in mixed)


def screening_of(screen: Screen, backend: Backend, outputs: Sequence[Screened]) -> Screening:
    estimates = [
        Estimate(
            Errors(*map(float, errors_of(backend, y))),
            functools.partial(relative_errors, backend, y),
            y.is_mixed,
            y.is_a_gradient,
            y.blame,
        )
        for y in outputs
    ]
    return Screening(estimates, screen.work, screen.has_guessed)


def mended(run: Run, results: list[np.ndarray], screening: Screening, given: Any) -> list[np.ndarray]:
    """The results, with exact numbers for those that float64 has lost. Raises LostDigits if some stay lost.

    `given` holds the arguments in their own dtypes.
    """
    mending = _Mending(run, results, screening)
    if mending.doubtful:
        mending.go_on_cheaply()
    if mending.needs_more():
        mending.go_on_at_any_cost()
        formats = formats_of(filter(is_array, jax.tree.leaves(given)))
        mending.refuse_beyond(TEN_DIGITS if all(one == FLOAT64 for one in formats) else _FOR_NARROW_ARGUMENTS)
    return mending.results


class _Mending:
    """`doubtful` are the outputs that may still be wrong."""

    def __init__(self, run: Run, results: list[np.ndarray], screening: Screening) -> None:
        self._run, self.results, self._screening = run, list(results), screening
        self._obstacle = "it is too large to be computed exactly"
        self._is_impossible = False
        self._second: Screening | None = None  # by another draw
        self._unknown: dict[int, np.ndarray] = {}  # where exact arithmetic has not settled an output
        self.doubtful = [i for i in range(len(results)) if screening.has_guessed or self._is_doubtful(i)]

    def go_on_cheaply(self) -> None:
        if self._screening.work > _AT_ONCE and not self._screening.has_guessed:
            self._mend_elements(CHEAP)
        if self.doubtful and self._screening.work <= CHEAP:
            self._mend_whole(CHEAP)

    def go_on_at_any_cost(self) -> None:
        """But first the screen looks closer, since that is far quicker than exact arithmetic."""
        self._screening = self._closer() or self._screening
        if any(map(self._has_many_lost, self.doubtful)) and (second := self._closer(seed=1)):
            self._second = second
        self.doubtful = list(filter(self._is_doubtful, self.doubtful))
        self._mend_elements(_MOST)
        budget = _MOST if any(map(self._is_lost, self.doubtful)) else _FOR_A_SMALL_ELEMENT
        if self.needs_more() and self._screening.work <= budget:
            self._mend_whole(budget)

    def refuse_beyond(self, limit: float) -> None:
        if lost := [i for i in self.doubtful if self._is_lost(i, limit) and not self._has_only_crossed_a_cut_off(i)]:
            raise LostDigits(self._complaint(max(lost, key=self._error)))

    def _closer(self, gain: float = GAIN, seed: int = 0) -> Screening | None:
        screen = Screen(self._run.backend, self._run.rules, Look.CLOSE, _PATIENCE, gain, seed)
        with contextlib.suppress(TooLarge):
            outputs = self._run.walk(screen, list(map(screen.argument, self._run.arrays)))
            return screening_of(screen, self._run.backend, outputs)
        return None

    @functools.cached_property
    def _gentler(self) -> Screening | None:
        return self._closer(_GENTLE_GAIN)

    # Which errors count.

    def _has_only_crossed_a_cut_off(self, output: int) -> bool:
        """A pseudo-inverse drops singular values of a few roundings, which a draw makes far larger."""
        blame = self._screening.estimates[output].blame
        if not blame or Tag.FACTORISES not in blame.step.tags or not self._gentler:
            return False
        return self._gentler.error_of(output) * GAIN / _GENTLE_GAIN < _TWELVE_DIGITS

    def needs_more(self) -> bool:
        return any(map(self._needs_more, self.doubtful))

    def _needs_more(self, output: int) -> bool:
        if not self._screening.estimates[output].is_mixed:
            return self._error(output) > _TWELVE_DIGITS
        return self._is_lost(output) or self._screening.has_lost_a_small_element(output, self.results[output].size)

    def _limit(self, output: int) -> float:
        return _LAST_PLACES if self.results[output].size <= _FEW else _TWELVE_DIGITS

    def _is_doubtful(self, output: int) -> bool:
        estimate = self._screening.estimates[output]
        if not estimate.is_mixed:
            return estimate.errors.relative > self._limit(output)
        count = sum(y.size for y in self.results)
        return estimate.errors.relative > _BY_CHANCE * count or estimate.errors.overall > _TWELVE_DIGITS

    def _error(self, output: int) -> float:
        if output in self._unknown and not self._screening.estimates[output].is_mixed:
            return float(self._still_off(output).max(initial=0))
        return self._screening.error_of(output)

    def _is_lost(self, output: int, limit: float = TEN_DIGITS) -> bool:
        """In a large elementwise result, a few elements cancel by chance."""
        error, size = self._error(output), self.results[output].size
        if error <= limit or self._screening.estimates[output].is_mixed:
            return error > limit
        are_many = np.count_nonzero(self._still_off(output) > limit) > _MORE_THAN_BY_CHANCE * size
        return bool(are_many) or error > min(_MANY * _BY_CHANCE * size, _NEVER_BY_CHANCE)

    def _still_off(self, output: int) -> np.ndarray:
        """The errors of the elements of an elementwise output that are not mended."""
        return self._each(output)[self._unknown.get(output, slice(None))]

    def _each(self, output: int) -> np.ndarray:
        found = [to_numpy(one.estimates[output].each()) for one in (self._screening, self._second) if one]
        return functools.reduce(np.maximum, found).reshape(-1)

    def _has_many_lost(self, output: int) -> bool:
        """Then one draw might pass over another by chance."""
        if self._screening.estimates[output].is_mixed or not self._is_lost(output):
            return False
        return int(np.count_nonzero(self._each(output) > TEN_DIGITS)) > _MANY

    # Exact arithmetic.

    @functools.cached_property
    def _recorded(self) -> tuple[Unrolled, list[Any]] | None:
        recording = Unrolled(InFloat64(self._run.backend, self._run.rules))
        with contextlib.suppress(Exception):  # whatever it is, the whole program meets it too
            return recording, self._run.walk_exactly(recording, list(map(recording.argument, self._run.arrays)))
        return None

    def _mend_elements(self, budget: float) -> None:
        """If they are too many, the worst ones."""
        for output in [i for i in self.doubtful if not self._screening.estimates[i].is_mixed]:
            is_for_later = budget < _MOST and self._has_many_lost(output)
            if is_for_later or output in self._unknown or self._is_impossible or not self._recorded:
                continue
            errors, (recording, sources) = self._each(output), self._recorded
            chosen = np.flatnonzero(errors > min(self._limit(output), _WHILE_AT_IT if budget == _MOST else math.inf))
            with contextlib.suppress(NotElementwise):
                elements = Elements(recording, self._run.backend, sources[output], chosen[:CHEAP])
                most = int(budget // max(len(elements.program.steps), 1))
                if len(chosen) > most:
                    if budget < _MOST or np.count_nonzero(errors > TEN_DIGITS) > most:
                        continue
                    chosen = np.argpartition(errors, -most)[-most:]
                if len(chosen) > CHEAP or len(chosen) == most:
                    elements = Elements(recording, self._run.backend, sources[output], chosen)
                if found := self._exactly(elements.walk, elements.stacks, math.inf):
                    self._take(output, chosen, found[0])

    def _mend_whole(self, budget: float) -> None:
        if self._is_impossible or all(i in self._unknown for i in self.doubtful):
            return
        stacks = [x[None] for x in self._run.arrays]
        for output, known in enumerate(self._exactly(self._run.walk_exactly, stacks, budget * _RERUNS)):
            if known.nearest.size == self.results[output].size:
                self._take(output, np.arange(known.nearest.size), known)

    def _exactly(self, walk: Walk, stacks: Sequence[np.ndarray], budget: float) -> list[Known]:
        """Nothing if it cannot be done."""
        from checks.truth.in_balls import InBalls

        made: list[InBalls] = []

        def interpreter_for(samples: np.ndarray) -> InBalls:
            interpreter = InBalls(len(samples), self._run.backend, self._run.rules.precision.eps)
            interpreter.most_effort = budget - sum(one.effort for one in made)
            made.append(interpreter)
            return interpreter

        try:
            return settled(interpreter_for, walk, stacks)
        except TooLarge:
            return []
        except NoExactForm as error:
            self._obstacle = f"its step {error.step.name} cannot be done in exact arithmetic"
        except Exception as error:  # float64's results may still be good enough
            self._obstacle = f"exact arithmetic raises {first_line(error)}"
        self._is_impossible = True
        return []

    def _take(self, output: int, positions: np.ndarray, known: Known) -> None:
        """A zero keeps its sign."""
        nearest, is_known = (np.broadcast_to(x.reshape(-1), positions.shape) for x in (known.nearest, known.is_known))
        result = self.results[output] = np.asarray(self.results[output], order="C")
        flat = result.reshape(-1)
        is_new = is_known & (flat[positions] != nearest)
        flat[positions[is_new]] = nearest[is_new]
        if not is_known.all():
            self._unknown[output] = positions[~is_known]
            self._obstacle = "exact arithmetic does not settle them either"
        elif output in self.doubtful:
            self.doubtful.remove(output)

    def _complaint(self, output: int) -> str:
        estimate, error = self._screening.estimates[output], self._error(output)
        if error * GAIN > _SATURATED and (gentler := self._gentler):
            error = max(error, gentler.error_of(output) * GAIN / _GENTLE_GAIN)
            estimate = gentler.estimates[output] if gentler.estimates[output].blame else estimate
        digits = 0 if error * _GENTLE_GAIN > _SATURATED else int(-math.log10(error))
        left = {0: "no right digit is", 1: "about 1 digit is"}.get(digits, f"about {digits} digits are")
        which = "the result" if len(self.results) == 1 else f"output {output}"
        lines = [f"float64 has lost the digits of {which}: {left} left, and {self._obstacle}."]
        if estimate.blame:
            origin = origin_of(estimate.blame.step, "", ("", 0))
            lines.append(f"They are lost in {origin if origin.file else origin.primitive}")
        lines.append("Write that step so that it does not cancel or overflow, or call the oracle on less at a time.")
        return "\n".join(lines)
