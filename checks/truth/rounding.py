"""The interpreters that compute a function's truth in float64, and its draws.

The largest departure of the draws from the truth is the *wobble*: how far rounding alone can move a result.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.errors import NoFloat64
from checks.core.formats import FLOAT16, FLOAT32, Format, Precision, is_floating
from checks.frameworks.backend import Backend
from checks.program.program import Formula
from checks.program.step import Interpreter, Stack, Step, StepKind, Tag, Turn, aligned
from checks.truth import chains, sums
from checks.truth.draws import Draws, Nudges, Rules, finite_part
from checks.truth.noise import PERIOD, Noise
from checks.truth.variants import Variant, as_flash_attention

_TURN_STRIDE = 7919  # how far the noise moves on at each turn of a loop on a device: a prime, longer than most states
_REACH = 2  # a threshold within this many times a draw's departure counts as crossed
_WIDTH_OF_A_SLOPE = 4  # of a sigmoid or tanh. Draws that move its argument less far meet the slope by themselves.
_APART = 2.0**-48  # a relative move that breaks a tie in float64, and changes no other order


class InFloat64(Interpreter[Draws]):
    """Computes the truth. With a `variant`, that does each step in its own way."""

    decides = True
    # If this is a set, a step with no float64 form runs in its own dtypes and is listed here. If not, it is refused.
    narrow_steps: set[str] | None = None

    def __init__(self, backend: Backend, rules: Rules, variant: Variant = ()) -> None:
        self._backend, self._xp, self._rules, self._variant = backend, backend.xp, rules, variant
        self.unrolls = not backend.traces
        self._depth = 1  # of a stack in which every draw has its layer
        self._numbers: dict[str, Draws] = {}

    def argument(self, x: Any) -> Draws:
        eps = self._rules.precision.compute.eps
        is_narrowed = self._rules.as_a_model and is_floating(x) and Format.of(x.dtype).eps < eps
        return Draws(self._backend.widen(x)[None], not is_narrowed, is_floating(x))

    def constant(self, x: Any) -> Draws:
        return Draws(self._backend.constant(x)[None], True, False)

    def read(self, value: Draws) -> Any:
        return value.truth

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        if self._takes_apart(step) and step.formula and (formula := step.formula()):
            return self._by_formula(step, formula, inputs)
        if step.constant is not None:
            if repr(step.constant) not in self._numbers:
                self._numbers[repr(step.constant)] = self.constant(np.asarray(step.constant))
            inputs = [*inputs, self._numbers[repr(step.constant)]]
        return self._whole(self._as_it_is_run(step), inputs)

    def _takes_apart(self, step: Step) -> bool:
        return Tag.ONLY_A_FORMULA in step.tags

    def _as_it_is_run(self, step: Step) -> Step:
        if self.narrow_steps is not None and step.op:
            step = step._replace(run_wide=functools.partial(self._as_wide_as_it_goes, step))
        if not self._variant:
            return step
        rewrite, *settings = self._variant
        return step._replace(run_wide=lambda stacks, xp: rewrite(*settings, self._backend, step, list(stacks)))

    def _as_wide_as_it_goes(self, step: Step, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        assert step.op and self.narrow_steps is not None
        try:
            return step.run_wide(stacks, xp)
        except NoFloat64:
            self.narrow_steps.add(step.name)
            return step.op.run_narrow(stacks)

    def _by_formula(self, step: Step, formula: Formula, inputs: list[Draws]) -> list[Draws]:
        """The truth is that of the fused op itself, and the draws depart from it as those of its formula do."""
        parts, varying = formula.run(self, inputs), any(x.varying for x in inputs)
        if Tag.ONLY_A_FORMULA in step.tags:
            found = [self._backend.zeros(y)[None] for y in step.outputs]
        else:
            found = self._as_it_is_run(step).run_wide([x.stack[:1] for x in inputs], self._xp)
        results = [Draws(y, False, varying) for y in found]
        for index, part in parts.items():
            stack = part.stack.reshape(len(part.stack), *found[index].shape[1:])
            if Tag.ONLY_A_FORMULA not in step.tags:  # adding a zero would lose the sign of -0
                stack = found[index] - finite_part(self._xp, stack[:1] - stack)
            results[index] = part._replace(stack=stack, exact=False, varying=varying)
        return results

    def _whole(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        exact, varying = all(x.exact for x in inputs), any(x.varying for x in inputs)
        if step.kind is StepKind.EXACT:
            has_one_order = Tag.ANY_ORDER_OF_TIES not in step.tags or not self._rules.breaks_exact_ties
            found = self._picked(step, inputs, exact)
            return [Draws(y, exact and (has_one_order or is_floating(y)), varying) for y in found]
        if step.kind in (StepKind.COMPARISON, StepKind.JUMP):
            return [Draws(y, exact, varying) for y in self._decided(step, inputs, exact)]
        if step.kind is StepKind.CAST and self._is_lossless(step, exact):
            return [Draws(y, exact, varying) for y in self._run(step, inputs)]
        if step.format and step.format.eps > self._rules.precision.compute.eps:
            # Rounding to a narrower format than the kernel computes in is part of the function: a jump, not an error.
            exact = exact and step.kind is StepKind.CAST
            stacks = self._run(step, inputs) if step.kind is StepKind.CAST else self._rounded(step, inputs, varying)
            return [
                Draws(self._quantised(y, step.format, exact) if is_floating(y) else y, exact, varying) for y in stacks
            ]
        return [Draws(y, False, varying) for y in self._rounded(step, inputs, varying)]

    def _is_lossless(self, cast: Step, exact: bool) -> bool:
        """A JAX reference is traced in float64, where the cast of a half type to float32 seems to narrow it."""
        holds_the_input = cast.format == FLOAT32 and self._rules.precision.input.eps >= FLOAT32.eps
        return Tag.NARROWS not in cast.tags or (exact and holds_the_input)

    def _run(self, step: Step, inputs: Sequence[Draws]) -> list[Stack]:
        return step.run_wide([x.stack for x in inputs], self._xp)

    def _picked(self, step: Step, inputs: list[Draws], exact: bool) -> list[Stack]:
        return self._run(step, inputs)

    def _decided(self, step: Step, inputs: list[Draws], exact: bool) -> list[Stack]:
        return self._run(step, inputs)

    def _rounded(self, step: Step, inputs: list[Draws], varying: bool) -> list[Stack]:
        return self._run(step, inputs)

    def _quantised(self, stack: Stack, format: Format, exact: bool) -> Stack:
        """A variant may have overflowed already, and a cast that saturates must not undo that."""
        rounded = self._backend.round(stack[:1], format)
        return self._xp.where(self._xp.isfinite(stack[:1]), rounded, stack[:1]) if self._variant else rounded

    def scan(
        self, turn: Turn[Draws], state: list[Draws], items: list[Draws], length: int, reverse: bool
    ) -> list[Draws]:
        xp, totals = self._xp, self._accumulators(turn, state, items) if length else []

        def carried(stacks: Sequence[Stack]) -> list[Draws]:
            return [Draws(x, False, True, sums.an_accumulator() if i in totals else None) for i, x in enumerate(stacks)]

        def deep(x: Draws) -> Stack:
            return xp.broadcast_to(x.stack, (self._depth, *x.stack.shape[1:]))

        def body(stacks: list[Stack], given: tuple[Any, list[Stack]]) -> tuple[list[Stack], list[Stack]]:
            current = [Draws(stack, x.exact, x.varying) for x, stack in zip(items, given[1], strict=True)]
            results = self._at_a_turn(given[0], turn, carried(stacks), current)
            return list(map(deep, results[: len(state)])), [y.stack for y in results[len(state) :]]

        turns = xp.arange(length, dtype="uint32") * _TURN_STRIDE % PERIOD
        scanned = turns, [xp.moveaxis(x.stack, 1, 0) for x in items]
        last, rows = self._backend.scan(body, list(map(deep, state)), scanned, reverse)
        return [*carried(last), *(Draws(xp.moveaxis(y, 0, 1), False, True) for y in rows)]

    def _accumulators(self, turn: Turn[Draws], state: list[Draws], items: list[Draws]) -> list[int]:
        return []

    def _at_a_turn(self, offset: Any, turn: Turn[Draws], state: list[Draws], items: list[Draws]) -> list[Draws]:
        return turn(state, items)


class Rounding(InFloat64):
    """Computes the truth and, behind it, the draws that `noise` has layers for."""

    def __init__(self, backend: Backend, rules: Rules, noise: Noise, moves_arguments: bool = True) -> None:
        super().__init__(backend, rules)
        self._nudge, self._depth, self._moves_arguments = Nudges(backend, rules, noise), len(noise.u), moves_arguments
        self._follows_loops = rules.precision.is_half and not rules.narrow_loops
        self._stores_in_float16 = rules.as_a_model and rules.precision.compute == FLOAT16

    def argument(self, x: Any) -> Draws:
        found = super().argument(x)
        if not self._moves_arguments or not is_floating(x):
            return found
        precision = self._rules.precision
        stack = self._nudge(
            found.stack, precision.eps if self._rules.float32_softmax else precision.of_argument(x.dtype)
        )
        if self._stores_in_float16:  # a tiny parameter keeps few digits, and equal ones all move one way
            stack = self._nudge.tried(stack, self._backend.round(stack[:1], FLOAT16), abs(stack[:1]) < FLOAT16.tiny)
        return found._replace(stack=stack)

    def constant(self, x: Any) -> Draws:
        """A kernel may round it to its dtype, which moves everything one way."""
        found, precision = super().constant(x), self._rules.precision
        if precision.has_statistics and is_floating(x) and math.prod(x.shape) == 1:
            rounded = precision.compute.round(np.asarray(x.item())).item()
            if 0 < abs(rounded - x.item()) < precision.eps * abs(x.item()):
                return found._replace(stack=self._nudge.tried(found.stack, rounded))
        return found

    @property
    def precision(self) -> Precision:
        return self._rules.precision

    def blurred(self, value: Draws, size: Any) -> Draws:
        """With a further error of up to this size in each element, for rounding that no step shows."""
        return value._replace(stack=self._nudge(value.stack, self.precision.eps, size[None]), exact=False)

    def _takes_apart(self, step: Step) -> bool:
        """A draw with no truth beside it has nothing for a formula to depart from."""
        return self._depth > 1 or super()._takes_apart(step)

    def _whole(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        additions = None
        if self._follows_loops:
            step, inputs, additions = sums.in_a_loop(self._nudge, step, inputs)
        if self._rules.reorders_chains:
            inputs = chains.operands(self._nudge, step, inputs)
        results = super()._whole(step, inputs)
        if len(results) != 1 or not inputs or not is_floating(results[0].stack):
            return results
        y = results[0]._replace(in_a_loop=additions) if additions else results[0]
        if self._rules.reorders_chains:
            y = chains.result(self._nudge, step, inputs, y)
        return [as_flash_attention(self._nudge, step, inputs, y) if self._rules.fused_softmax else y]

    def _may_fall_either_way(self, exact: bool) -> bool:
        """Whether a kernel's own rounding may put a number on the other side of a threshold."""
        return self._rules.either_way and not exact

    def _picked(self, step: Step, inputs: list[Draws], exact: bool) -> list[Stack]:
        """The positions that a sort returns stay the truth's, like the outcome of any comparison."""
        results = self._run(step, inputs)
        if Tag.ANY_ORDER_OF_TIES in step.tags and (self._may_fall_either_way(exact) or self._rules.breaks_exact_ties):
            x = inputs[0].stack
            apart = self._nudge(x, _APART, _APART * finite_part(self._xp, abs(x[:1])) + FLOAT32.subnormal**2)
            others = step.run_wide([apart, *(own.stack for own in inputs[1:])], self._xp)
            return [y if is_floating(y) else other for y, other in zip(results, others, strict=True)]
        if self._may_fall_either_way(exact):
            return results
        return [y if is_floating(y) else y[:1] for y in results]

    def _decided(self, step: Step, inputs: list[Draws], exact: bool) -> list[Stack]:
        """A nudge must not carry a number over a jump, or break a tie, unless the number may fall either way."""
        deciders = range(len(inputs)) if step.deciders is None else step.deciders
        deciders = [i for i in deciders if is_floating(inputs[i].stack)]
        frozen = [x.stack[:1] if i in deciders else x.stack for i, x in enumerate(inputs)]
        decided = step.run_wide(frozen, self._xp)
        reaches = {i: self._reach(inputs[i].stack) for i in deciders if not inputs[i].exact}
        if not self._may_fall_either_way(exact) or not reaches:
            return decided
        if step.kind is StepKind.COMPARISON:
            a, b, *reach = aligned([*frozen, *reaches.values()])
            return [decided[0] ^ ((a != b) & (abs(a - b) <= sum(reach)))]
        results = decided
        for sign in (1, -1):
            pushed = [x + sign * reaches[i] if i in reaches else x for i, x in enumerate(frozen)]
            results = list(map(self._where_it_differs, step.run_wide(pushed, self._xp), decided, results))
        return results

    def _reach(self, stack: Stack) -> Stack:
        """For each draw, how far from the truth a threshold may lie and count as crossed."""
        return finite_part(self._xp, _REACH * abs(stack - stack[:1]))

    def _where_it_differs(self, pushed: Stack, decided: Stack, otherwise: Stack) -> Stack:
        return self._xp.where(pushed != decided, pushed, otherwise)

    def _quantised(self, stack: Stack, format: Format, exact: bool) -> Stack:
        rounded = decided = super()._quantised(stack, format, exact)
        for sign in (1, -1) if self._may_fall_either_way(exact) else ():
            pushed = self._backend.round(stack[:1] + sign * self._reach(stack), format)
            rounded = self._where_it_differs(pushed, decided, rounded)
        return rounded

    def _rounded(self, step: Step, inputs: list[Draws], varying: bool) -> list[Stack]:
        precision = self._rules.precision
        eps = precision.eps
        if not varying:  # tables that depend on no input are made in float32, unless they say otherwise
            eps = max(min(eps, FLOAT32.eps), step.format.eps if step.format else 0)
        if Tag.IN_FLOAT32 in step.tags or precision.only_stores_half or sums.runs_in_float32(self._rules, step):
            eps = precision.of_float32_steps
        if self._rules.float32_softmax and step.kind is not StepKind.PRODUCT:
            eps = min(eps, precision.of_float32_steps)
        results = self._moved(step, inputs, eps)
        return list(map(self._underflowed, results)) if self._stores_in_float16 else results

    def _moved(self, step: Step, inputs: list[Draws], eps: float) -> list[Stack]:
        """What kind of step it is decides how far its results, and its operands, move."""
        nudge, stacks = self._nudge, [x.stack for x in inputs]
        if step.kind.adds_up or step.kind is StepKind.SCATTERED_SUM:
            return sums.drawn(nudge, step, inputs, eps)
        if Tag.JOINS_GRADIENTS in step.tags and len(stacks) == 2 and not self._rules.elementwise:
            return [sums.joined(nudge, step, stacks, eps)]
        if Tag.SATURATES in step.tags and self._may_fall_either_way(inputs[0].exact):
            stacks = [self._on_the_slope(stacks[0])]
        if step.kind in (StepKind.GATE, StepKind.TAIL) and self._rules.gates:
            (y,) = step.run_wide(stacks, self._xp)
            return [nudge(y, eps, self._xp.minimum(abs(y[:1]), eps))]  # eps, but never more than the number itself
        if Tag.FACTORISES in step.tags:
            stacks = [nudge(x, eps, eps * _norm(x)) if is_floating(x) else x for x in stacks]
        results = step.run_wide(stacks, self._xp)
        if step.kind is StepKind.ROUNDED:
            results = list(map(self._within_the_domain, results))
        return nudge.results(results, eps, stacks)

    def _on_the_slope(self, stack: Stack) -> Stack:
        """A draw that could step over a gate's whole slope lands on it, as a kernel's own rounding may."""
        reach = self._reach(stack)
        return self._xp.where((reach > _WIDTH_OF_A_SLOPE) & (abs(stack[:1]) <= reach), 0, stack)

    def _underflowed(self, stack: Stack) -> Stack:
        """Numbers below half the least one of float16 all become zero, which moves them one way."""
        if not is_floating(stack):
            return stack
        moved = self._nudge(stack, FLOAT32.eps, self._xp.minimum(abs(stack[:1]), FLOAT16.subnormal))
        return self._nudge.tried(moved, 0, abs(stack) < FLOAT16.subnormal / 2)

    def _within_the_domain(self, stack: Stack) -> Stack:
        """A draw that has left it says nothing, so the truth takes its place."""
        if len(stack) == 1 or not is_floating(stack):
            return stack
        if not self._backend.traces and self._xp.isfinite(stack.sum()):  # the quickest way to know
            return stack
        return self._xp.where(self._xp.isfinite(stack), stack, stack[:1])

    def _accumulators(self, turn: Turn[Draws], state: list[Draws], items: list[Draws]) -> list[int]:
        """The parts of a scan's state that are only added to. One turn is traced to see, and its results are unused."""
        if not self._follows_loops:
            return []
        first = [Draws(x.stack[:, 0], x.exact, x.varying) for x in items]
        results = turn([Draws(x.stack, False, True, sums.Additions(1)) for x in state], first)
        return [i for i, y in enumerate(results[: len(state)]) if y.in_a_loop and y.in_a_loop.count > 1]

    def _at_a_turn(self, offset: Any, turn: Turn[Draws], state: list[Draws], items: list[Draws]) -> list[Draws]:
        outside, self._nudge.turn = self._nudge.turn, offset
        results = turn(state, items)
        self._nudge.turn = outside
        return results


def _norm(stack: Stack) -> Stack:
    """The rms length of the rows of each matrix of the truth."""
    if stack.ndim < 3 or not math.prod(stack.shape):
        return abs(stack[:1])
    return (abs(stack[:1]) ** 2).sum(-1).mean(-1)[..., None, None] ** 0.5
