"""The screen: it estimates the error of float64 itself, by one draw beside the values.

In the draw, each rounded result is off by about GAIN roundings. So a result's error is about its departure over GAIN.
"""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.errors import TooLarge, is_out_of_memory
from checks.core.formats import FLOAT64, is_floating
from checks.frameworks.backend import Backend
from checks.oracles import lineage
from checks.oracles.closer_look import blamed, error_of, is_exact
from checks.oracles.fixed_noise import MEAN_NOISE, FixedNoise
from checks.oracles.large_sums import FEW_TERMS, SMALL, cancels_as_any_sum, is_a_large_sum, is_zero, stays_zero
from checks.oracles.lineage import rounded_ones
from checks.oracles.screened import GAIN, LARGEST, TINY, Screened, departure, parts_of, relative_errors, share_of
from checks.program.program import Formula
from checks.program.step import WORK_OF_A_STEP, Interpreter, Stack, Step, StepKind, Tag, aligned
from checks.truth.draws import Draws, Rules, finite_part
from checks.truth.rounding import InFloat64

_LOOSE = 8  # roundings of its operand, that a loose step is off by
_FAR = 20  # only beyond this does a transcendental function leave float64's range. Nearer, it has a pole or a zero.
_SMALL_PRODUCT = 2**20  # terms, up to which a second product costs less than estimating it does
_OTHER_FACTORS = 2.0**-6  # a draw whose factors depart by this share has chosen others
_REACH = 2**8  # times its estimate, that an error may be where the draw has nearly cancelled too
_STRAYED = 1 / 4  # of its value, is the departure of a draw that no longer moves in proportion to the errors
_NEARLY_CERTAIN = 2.0**-12  # a log-probability that is nearer to zero has fewer than twelve digits
_MASK, _MOST_SCORE = -1e8, 1e4  # a number below the first that is added to scores is meant to drown them
_SECONDS_OF_A_STEP, _SECONDS_OF_AN_ELEMENT = 5e-5, 6e-9  # of the screen in NumPy
_QUICK_TERMS = 100  # of a product, that take as long as one element does


def seconds_in_numpy(step: Step) -> float:
    """About how long the screen takes over it."""
    terms = step.work / (_QUICK_TERMS if step.kind is StepKind.PRODUCT else 4)
    return _SECONDS_OF_A_STEP + (step.size + terms) * _SECONDS_OF_AN_ELEMENT


class Look(enum.Enum):
    """How closely the screen looks. The oracle goes on to the next only if one has found a loss."""

    # Large steps of mixed arrays are run only on the draw, which is then held to results that are known already. It
    # takes a broken tie or a sum that is zero for a loss.
    ROUGH = enum.auto()
    USUAL = enum.auto()
    # Good enough to raise an error on. It spares results that are exact, lets all but the shortest sums count as zero,
    # and finds the step to blame.
    CLOSE = enum.auto()
    # The usual one, which also finds the step to blame. It suits a narrower dtype, where exact results would round.
    FOR_BLAME = enum.auto()


class TooRough(Exception):
    """A rough look has met a guard on a difference. Without the values, it cannot tell whether that hides a loss."""


class Screen(Interpreter[Screened]):
    """Its values are those of InFloat64. It raises TooLarge once NumPy would need more seconds than `patience`."""

    decides = True

    def __init__(
        self,
        backend: Backend,
        rules: Rules,
        look: Look = Look.USUAL,
        patience: float = math.inf,
        gain: float = GAIN,
        seed: int = 0,
    ) -> None:
        self._backend, self._xp, self._plain = backend, backend.xp, InFloat64(backend, rules)
        self._eps, self._noise, self._patience = rules.precision.eps, FixedNoise(backend, seed), patience
        self._is_close = look is Look.CLOSE
        self._blames = self.wants_frames = look in (Look.CLOSE, Look.FOR_BLAME)
        self._may_be_rough, self.was_rough = look is Look.ROUGH, False
        self._gain, self._nudge = gain, gain * FLOAT64.eps / 2
        self.work = 0.0  # that exact arithmetic would have
        self.seconds = 0.0  # that it has taken in NumPy, by estimate
        self.turns = 1  # of the rolled loops that it is inside
        self.has_guessed = False  # a branch was taken by a number that has lost its digits
        self.largest_error_read = 0.0  # of the floats that Python has taken out. What it does with them is not seen.

    def argument(self, x: Any) -> Screened:
        return Screened(self._plain.argument(x).stack, varies=is_floating(x))

    def constant(self, x: Any) -> Screened:
        return Screened(self._plain.constant(x).stack)

    def read(self, value: Screened) -> Any:
        if value.draw is not None and is_floating(value.value):
            self.largest_error_read = max(self.largest_error_read, error_of(self._backend, value))
        elif value.draw is not None:
            self.has_guessed |= bool((value.draw != value.value).any())
        return value.value[0]

    def glance(self, value: Screened) -> Any:
        return value.value[0]

    def packed(self, x: Screened) -> Any:
        """As the arrays that a traced loop carries."""
        return (x.value[0], x.moved[0]) if is_floating(x.value) else x.value[0]

    def unpacked(self, arrays: Any, sources: Sequence[Screened]) -> Screened:
        value, draw = (arrays[0][None], arrays[1][None]) if isinstance(arrays, tuple) else (arrays[None], None)
        is_mixed, is_a_gradient = any(x.is_mixed for x in sources), any(x.is_a_gradient for x in sources)
        return Screened(value, draw, is_mixed, is_a_gradient, varies=draw is not None)

    def step(self, step: Step, inputs: list[Screened]) -> list[Screened]:
        self._count(step, inputs)
        if lineage.is_random(step, inputs):
            return [Screened(y, is_random=True) for y in self._run(step, [x.value for x in inputs])]
        if self._may_be_rough and lineage.guards_a_difference(step, inputs):
            raise TooRough
        if self._may_be_rough and lineage.is_mixed(step, inputs) and self._is_large(step, inputs):
            results = list(map(Screened, *self._roughly(step, inputs)))
        else:
            results = self._in_full(step, inputs)
        results = [lineage.inherited(step, inputs, y) for y in results]
        return [blamed(self._backend, step, inputs, y) for y in results] if self._blames else results

    def _in_full(self, step: Step, inputs: list[Screened]) -> list[Screened]:
        values = self._run(step, [x.value for x in inputs])
        if step.formula and self._takes_apart(step, inputs, values) and (formula := step.formula()):
            return self._by_formula(formula, inputs, values)
        results = map(Screened, values, self._draws(step, inputs, values))
        return [y._replace(is_zero=self._is_zero(step, inputs, y)) for y in results]

    def _is_zero(self, step: Step, inputs: list[Screened], y: Screened) -> Any:
        if y.draw is None or not is_floating(y.value) or not math.prod(y.value.shape):
            return False
        if not self._counts_as_large(step) or self._may_be_rough:
            return stays_zero(step, inputs)
        reach = abs(y.value).max() + abs(y.draw - y.value).max() / self._gain
        found = is_zero(self._xp, step, [x.value for x in inputs], reach) | stays_zero(step, inputs)
        return found if self._may(found) else False

    def _counts_as_large(self, step: Step) -> bool:
        """A small sum does so only once it has proved too costly to mend."""
        return is_a_large_sum(step) or (self._is_close and step.kind.adds_up and step.terms > FEW_TERMS)

    def _is_large(self, step: Step, inputs: list[Screened]) -> bool:
        return self.turns * max([step.work, *(math.prod(x.value.shape) for x in inputs)]) > SMALL

    def _roughly(self, step: Step, inputs: list[Screened]) -> tuple[list[Stack], Sequence[Stack | None]]:
        """The values that it gives are those of the draw, before the step's own rounding."""
        self.was_rough = True
        if not step.kind.computes or self._is_quantised(step) or not step.size:
            values = self._run(step, [x.moved for x in inputs])
            return values, [y if is_floating(y) else None for y in values]
        if is_a_large_sum(step):
            values = self._run(step, self._moved_terms(step, inputs))
        elif Tag.POINTWISE in step.tags and Tag.LOOSE not in step.tags:
            values = self._run(step, [x.moved for x in inputs])
        else:
            values = self._run(step, self._moved_operands(step, inputs))
        return values, [self._rounded(step, inputs, y, y) if is_floating(y) else None for y in values]

    def _count(self, step: Step, inputs: list[Screened]) -> None:
        work = step.work if step.kind.computes else step.size / 4
        if step.kind is StepKind.SCATTERED_SUM or (step.kind is StepKind.ROUNDED and Tag.POINTWISE not in step.tags):
            work = max([work, *(math.prod(x.value.shape) for x in inputs)])
        self.work += self.turns * (WORK_OF_A_STEP + work)
        self.seconds += seconds_in_numpy(step)
        if self.seconds > self._patience:
            raise TooLarge("It takes too many steps.")

    def _run(self, step: Step, stacks: Sequence[Stack]) -> list[Stack]:
        if step.constant is None and Tag.ONLY_A_FORMULA not in step.tags and not self._is_quantised(step):
            return step.run_wide(stacks, self._xp)
        return [y.stack for y in self._plain.step(step, [Draws(x, False, True) for x in stacks])]

    def _try(self, step: Step, stacks: Sequence[Stack], values: list[Stack]) -> list[Stack]:
        """A draw that the step refuses says nothing."""
        try:
            return self._run(step, stacks)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return values

    def _is_quantised(self, step: Step) -> bool:
        return step.format is not None and step.format.eps > self._eps

    def _may(self, where: Any) -> bool:
        """Whether it may hold anywhere. A trace cannot tell."""
        return self._backend.traces or bool(where.any())

    def _takes_apart(self, step: Step, inputs: list[Screened], values: list[Stack]) -> bool:
        """A fused op may cancel inside. That of a large model gets moved operands instead, which is quicker."""
        if self._is_close or max((math.prod(x.value.shape) for x in inputs), default=0) <= SMALL:
            return step.kind.computes
        if Tag.POINTWISE in step.tags:
            return step.kind.computes and not any(x.is_mixed for x in inputs)
        if Tag.EXPONENTIAL not in step.tags or not step.size:
            return False
        largest = values[0].real.max()  # a log-probability that is nearly zero is the logarithm of a rounded 1
        return self._may((largest <= 0) & (largest > -_NEARLY_CERTAIN))

    def _by_formula(self, formula: Formula, inputs: list[Screened], values: list[Stack]) -> list[Screened]:
        results = list(map(Screened, values))
        for i, part in formula.run(self, inputs).items():
            own, moved = part.value.reshape(values[i].shape), part.moved.reshape(values[i].shape)
            draw = self._xp.where(own == values[i], moved, values[i] + finite_part(self._xp, moved - own))
            results[i] = Screened(values[i], draw, is_zero=part.is_zero)
        return results

    def _draws(self, step: Step, inputs: list[Screened], values: list[Stack]) -> Sequence[Stack | None]:
        is_rounded = any(x.draw is not None for x in inputs)
        if not any(math.prod(y.shape) for y in values) or not (is_rounded or step.kind.computes):
            return [None] * len(values)
        if step.kind in (StepKind.COMPARISON, StepKind.JUMP) or self._is_quantised(step):
            return self._decided(step, inputs, values)
        if not step.kind.computes:
            return self._picked(step, inputs, values)
        if self._counts_as_large(step):
            draws = self._summed(step, inputs, values)
        elif Tag.POINTWISE in step.tags and Tag.LOOSE not in step.tags:
            draws = self._computed(step, inputs, values) if is_rounded else values
            if is_rounded and step.kind is not StepKind.ARITHMETIC and step.size <= SMALL and not self._blames:
                draws = [self._without_strays(inputs, y) if is_floating(y) else y for y in draws]
        else:
            draws = self._from_moved_operands(step, inputs, values)
        pairs = zip(values, draws, strict=True)
        return [self._rounded(step, inputs, y, draw) if is_floating(y) else draw for y, draw in pairs]

    # Steps that round nothing.

    def _picked(self, step: Step, inputs: list[Screened], values: list[Stack]) -> Sequence[Stack | None]:
        """The positions that it returns stay as they are. At a kink, the draw goes to the side that shows."""
        draws = self._try(step, [x.moved for x in inputs], values)
        if lineage.may_have_a_kink(step) and is_floating(values[0]) and self._may(is_flat := draws[0] == values[0]):
            other = self._try(step, list(map(self._mirrored, inputs)), values)[0]
            return [self._xp.where(is_flat & self._xp.isfinite(other), other, draws[0])]
        follows = Tag.POINTWISE in step.tags or Tag.ARRANGES in step.tags
        return [y if follows or is_floating(y) else None for y in draws]

    def _mirrored(self, x: Screened) -> Stack:
        """The draw that departs the other way."""
        if x.draw is None or not is_floating(x.value):
            return x.value
        return x.value + finite_part(self._xp, x.value - x.draw)

    def _decided(self, step: Step, inputs: list[Screened], values: list[Stack]) -> Sequence[Stack | None]:
        """A nudge carries no number over a jump, unless that number has lost its digits."""
        xp, deciders = self._xp, range(len(inputs)) if step.deciders is None else step.deciders
        deciders = [i for i in deciders if inputs[i].draw is not None and is_floating(inputs[i].value)]
        frozen = [x.value if i in deciders else x.moved for i, x in enumerate(inputs)]
        draws = values
        if any(x.draw is not None for i, x in enumerate(inputs) if i not in deciders):
            draws = self._try(step, frozen, values)
        elif deciders and len(inputs) <= 2 and step.kind is StepKind.JUMP and is_floating(values[0]):
            draws = [self._between_jumps(step, inputs, values), *values[1:]]
        is_affordable = not any(x.is_mixed for x in inputs) or (step.size <= SMALL and not self._is_close)
        asked = [i for i in deciders if is_affordable or inputs[i].is_a_difference]
        lost = {i: departure(self._backend, inputs[i]) > abs(inputs[i].value) for i in asked}
        if Tag.POINTWISE in step.tags and any(map(self._may, lost.values())):
            reaches = {i: xp.where(lost[i], self._reach(inputs[i]), 0) for i in lost}
            for sign in (1, -1):
                pushed = [x + sign * reaches[i] if i in lost else x for i, x in enumerate(frozen)]
                other = self._try(step, pushed, values)[0]
                draws = [xp.where(other != values[0], other, draws[0]), *draws[1:]]
        return [None] * len(values) if draws is values else draws

    def _reach(self, x: Screened) -> Stack:
        """How far from its value the true number may lie."""
        return finite_part(self._xp, x.moved - x.value) * min(_REACH / self._gain, 1)

    def _between_jumps(self, step: Step, inputs: list[Screened], values: list[Stack]) -> Stack:
        """A remainder passes on the error of its operand, where a floor does not."""
        if Tag.POINTWISE not in step.tags or inputs[0].draw is None:
            return values[0]
        draw = self._try(step, [inputs[0].moved, *(x.value for x in inputs[1:])], values)[0]
        draw, value, reach = aligned([draw, values[0], departure(self._backend, inputs[0])])
        return self._xp.where(abs(draw - value) <= 2 * reach, draw, value)

    # Steps that round.

    def _computed(self, step: Step, inputs: list[Screened], values: list[Stack]) -> list[Stack]:
        """A draw that has left the domain is taken the other way. Where that costs a trace too much, it stays NaN."""
        xp, draws = self._xp, self._try(step, [x.moved for x in inputs], values)
        if step.kind is not StepKind.ROUNDED or self._backend.traces or not xp.isnan(draws[0].sum()):
            return draws
        others = self._try(step, list(map(self._mirrored, inputs)), values)
        return [xp.where(xp.isnan(y), other, y) for y, other in zip(draws, others, strict=True)]

    def _without_strays(self, inputs: list[Screened], draw: Stack) -> Stack:
        """NaN where an operand's draw has strayed too far to count digits by.

        A function that is not linear may bring it back, as where both settle on the same wrong fixed point.
        """
        for x in rounded_ones(inputs):
            draw, errors = aligned([draw, relative_errors(self._backend, x)])
            draw = self._xp.where(errors * GAIN > _STRAYED, math.nan, draw)
        return draw

    def _moved_operands(self, step: Step, inputs: list[Screened]) -> list[Stack]:
        """A step with many roundings inside is right for operands that are a little off."""
        nudge = self._nudge * (_LOOSE if Tag.LOOSE in step.tags else 1)
        moved = [self._noise.added(x.moved, nudge) if is_floating(x.value) else x.moved for x in inputs]
        for i, x in enumerate(inputs):
            if Tag.LOOSE in step.tags and x.draw is None and is_floating(x.value):  # these are orders and poles
                moved[i] = self._xp.where(x.value.real % 1 == 0, x.value, moved[i])
            if Tag.EXPONENTIAL in step.tags and is_floating(x.value) and self._may(is_masked := x.value.real < _MASK):
                moved[i] = self._xp.where(is_masked, x.moved, moved[i])
        return moved

    def _from_moved_operands(self, step: Step, inputs: list[Screened], values: list[Stack]) -> list[Stack]:
        if Tag.FACTORISES not in step.tags and not all(map(is_floating, values)):  # it orders or counts equal numbers
            draws = self._try(step, [x.moved for x in inputs], values)
            return [y if is_floating(y) else value for y, value in zip(draws, values, strict=True)]
        draws = self._try(step, self._moved_operands(step, inputs), values)
        if step.tags & {Tag.CHOOSES_FACTORS, Tag.UNORDERED}:
            return self._with_the_same_choices(draws, values)
        return [values[i] if i in step.scratch else y for i, y in enumerate(draws)]

    def _with_the_same_choices(self, draws: list[Stack], values: list[Stack]) -> list[Stack]:
        """A draw may have chosen other factors. The values then move by a rounding of their columns."""
        xp = self._xp
        pairs = [(a, b) for a, b in zip(draws, values, strict=True) if math.prod(b.shape)]
        is_alike = functools.reduce(lambda a, b: a & b, [((a == 0) == (b == 0)).all() for a, b in pairs])
        for a, b in pairs:
            is_alike = is_alike & (abs(a - b).max() <= (_OTHER_FACTORS * abs(b).max() if is_floating(b) else 0))

        def moved(y: Stack) -> Stack:
            if not is_floating(y) or not math.prod(y.shape):
                return y
            columns = xp.amax(abs(xp.triu(y)), -2)[..., None, :] * (xp.triu(y) != 0)
            return y + (self._noise.added(columns, self._nudge) - columns)

        return [xp.where(is_alike, a, moved(b)) for a, b in zip(draws, values, strict=True)]

    def _summed(self, step: Step, inputs: list[Screened], values: list[Stack]) -> list[Stack]:
        if Tag.ITERATES in step.tags or self._is_ordinary(step, inputs, values):
            return self._passed_on(inputs, values)
        return self._try(step, self._moved_terms(step, inputs), values)

    def _is_ordinary(self, step: Step, inputs: list[Screened], values: list[Stack]) -> bool:
        """Whether a sum is seen to cancel as any does. It is asked only where a draw would cost more than asking."""
        if self._is_close or self._backend.traces:
            return False
        is_costly = (step.kind is StepKind.PRODUCT and step.work > _SMALL_PRODUCT) or not rounded_ones(inputs)
        return is_costly and cancels_as_any_sum(self._xp, step, [x.value for x in inputs], values)

    def _passed_on(self, inputs: list[Screened], values: list[Stack]) -> list[Stack]:
        """Draws with the relative error of the operands. Where that is all, they are 1, which shows by any value."""
        if not rounded_ones(inputs):
            return values
        share = sum(share_of(self._backend, x) ** 2 for x in rounded_ones(inputs)) ** 0.5
        draws = [self._noise.added(y, (share if self._backend.traces else float(share)) / MEAN_NOISE) for y in values]
        return [self._xp.where(share < 1, y, 1) for y in draws] if self._may(share >= 1) else draws

    def _moved_terms(self, step: Step, inputs: list[Screened]) -> list[Stack]:
        """Terms that are a little off show how much of a sum cancels. Rounded ones are so already."""
        if rounded_ones(inputs) and not self._is_close:
            return [x.moved for x in inputs]
        if step.kind is StepKind.PRODUCT and len(inputs) == 2 and all(is_floating(x.value) for x in inputs):
            smaller = min(inputs, key=lambda x: math.prod(x.value.shape))
            return [self._noise.added(x.moved, self._nudge) if x is smaller else x.moved for x in inputs]
        return self._moved_operands(step, inputs)

    def _rounded(self, step: Step, inputs: list[Screened], value: Stack, draw: Stack) -> Stack:
        """The draw with the step's own rounding."""
        if not math.prod(value.shape):
            return draw
        is_new = draw is not value and step.kind in (StepKind.ARITHMETIC, StepKind.PRODUCT) and not self._is_close
        moved = self._within_the_range(step, inputs, self._noise.added(draw, self._nudge, is_new))
        if Tag.ADDS in step.tags and len(inputs) == 2 and inputs[0].is_mixed != inputs[1].is_mixed:
            scores, added = aligned([x.value for x in (inputs if inputs[0].is_mixed else inputs[::-1])])
            if self._may(is_a_mask := added.real < _MASK):
                moved = self._xp.where(is_a_mask & (abs(scores) < _MOST_SCORE), value, moved)
        if self._is_close and Tag.POINTWISE in step.tags:
            operands = self._operands(step, [x.value for x in inputs])
            moved = self._xp.where(is_exact(self._xp, step, operands, value), draw, moved)
        return moved

    def _within_the_range(self, step: Step, inputs: list[Screened], draw: Stack) -> Stack:
        """Where a step overflows or underflows, the draw stays at that end of the range, and so shows what follows."""
        xp = self._xp
        underflows = not step.tags & {Tag.ADDS, Tag.SUBTRACTS} and step.kind is not StepKind.SUM
        if not self._backend.traces and xp.isfinite(draw.sum()) and (not underflows or not self._has_zeros(draw)):
            return draw
        if self._may_be_rough and is_a_large_sum(step):  # these guesses are for a closer look to undo
            return xp.where(xp.isinf(draw), LARGEST, xp.where((abs(draw) < TINY) & underflows, TINY, draw))
        sizes = list(map(abs, self._operands(step, [x.moved for x in inputs])))
        is_algebraic = step.kind is not StepKind.ROUNDED or step.tags & {Tag.ALGEBRAIC, Tag.MIXES}
        least = 0 if is_algebraic or Tag.POINTWISE not in step.tags else _FAR
        causes = [(x < math.inf) & ((x > least) | (not underflows)) for x in sizes]
        if not causes or not all(math.prod(x.shape) for x in sizes):
            return draw
        causes = aligned([draw, *causes])[1:] if Tag.POINTWISE in step.tags else [x.all() for x in causes]
        is_by_range = functools.reduce(lambda a, b: a & b, causes)
        if underflows:
            draw = xp.where(is_by_range & (abs(draw) < TINY), TINY, draw)
        if not self._may(overflows := is_by_range & xp.isinf(draw)):
            return draw
        return xp.where(overflows, xp.sign(draw.real) * LARGEST, draw)

    def _has_zeros(self, stack: Stack) -> bool:
        """Or subnormals."""
        return any(abs(part).min() < TINY for part in parts_of(self._backend, stack))

    def _operands(self, step: Step, stacks: Sequence[Stack]) -> list[Stack]:
        """The floating ones, with any number among the step's settings."""
        constants = [] if step.constant is None else [self._plain.constant(np.asarray(step.constant)).stack]
        return [*filter(is_floating, stacks), *constants]
