"""The one model of rounding: run the steps of a function with every rounded result times 1 + eps · u.

Each such run is a *draw*. The largest departure of the draws from the truth is the *wobble*. The numbers u depend only
on the step and on the element's position, or in a half type its value. So host and device, and any grouping of the
draws, give the same wobble.
"""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import FLOAT16, FLOAT32, Format, Precision, is_floating
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.steps import Hook, Stack, Step, StepKind, Turn, aligned
from checks.truth.noise import DRAWS, PERIOD, Noise

_TURN_STRIDE = 7919  # how far the noise moves on at each turn of a loop on a device: a prime, longer than most states
# A plain float32 loop over n terms drifts by √n / 12 roundings: each partial sum is rounded by a uniform error.
_DRIFT_PER_ROOT = 1 / 12
_RUNS = 4  # the terms of a long sum also drift together, in this many runs
_UNITS_OF_CUT_FACTORS = 3  # what TF32 factors may cost a product, as for any half type
# Tensor cores truncate their sums, so a TF32 product loses up to this many float32 roundings for each of its terms.
_TRUNCATION_PER_TERM = 1 / 12
_LONGEST_RUN = 2**22  # terms. A library splits a longer sum between several accumulators.
# Hopper's tensor cores truncate the sums of float8 products to 13 bits, and hand them on to float32 every 128 terms.
_FLOAT8_ERROR = 2.0**-10  # twice the loss that is measured for terms of one sign, and 8 times the error of others
_FAST_BIAS_PER_TERM = 2.0**-15  # if they are never handed on: twice what is measured
_FAST_TERMS = 512  # then the error of terms of either sign also grows, by _FLOAT8_ERROR for each so many
_AT_ONCE = 2**25  # elements of an array whose noise is looked up together
_REACH = 2  # a threshold within this many times a draw's departure counts as crossed


class Draws(NamedTuple):
    """What is known of one array."""

    stack: Stack
    exact: bool  # made from the inputs without rounding
    varying: bool  # depends on a floating input

    @property
    def truth(self) -> Any:
        return self.stack[0]

    def wobble(self) -> Any:
        if not is_floating(self.stack):
            return (self.stack != self.stack[:1]).any(0) * 1.0
        return abs(self.stack - self.stack[:1])[: 1 + DRAWS].max(0)

    def departures(self, xp: Any, count: int) -> Any:
        """Of each of `count` draws from the truth. An integer departs by 1 or by 0."""
        truth, draws = self.stack[:1], self.stack[-count:]
        found = draws - truth if is_floating(truth) else (draws != truth) * 1.0
        return xp.broadcast_to(found, (count, *truth.shape[1:]))


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a sound kernel may do besides rounding."""

    precision: Precision
    either_way: bool = False  # fall on either side of a threshold that a rounded number is within its wobble of
    gates: bool = False  # compute a gate with an absolute error, which whatever multiplies it then scales
    elementwise: bool = False  # all elements share their noise, so a number's wobble does not depend on where it stands
    slices: float = 1  # a kernel sums over a batch that is this many times as long as the one at hand
    float8: bool = False  # do its products in float8 tensor cores


class Rounding(Hook[Draws]):
    """Makes the draws that `noise` has layers for. Without it, it computes the truth alone."""

    # A model may store every step in float16, where a kernel keeps it in float32. And it may be given its arguments and
    # parameters in a narrower dtype than its reference is.
    is_for_a_model = False

    def __init__(self, backend: Backend, rules: Rules, noise: Noise | None = None) -> None:
        self._backend, self._xp, self._rules = backend, backend.xp, rules
        self._table, self._count = noise, noise.draws if noise else 0
        self._eps = rules.precision.eps if noise else 0.0
        self._turn: Any = 0
        self.sees_values = backend is HOST  # a device's program is traced
        self.draws = noise is not None
        self._offsets = random.Random(0)

    def argument(self, x: Any, nudged: bool = True) -> Draws:
        stack, compute = self._backend.widen(x)[None], self._rules.precision.compute
        is_narrowed = self.is_for_a_model and is_floating(x) and Format.of(x.dtype).eps < compute.eps
        if nudged and self._table and is_floating(x):
            stack = self._nudge(stack, self._rules.precision.of_argument(x.dtype))
            if self.is_for_a_model and compute == FLOAT16:
                stack = self._with_subnormals_rounded(stack, self._table)
        return Draws(stack, not is_narrowed, is_floating(x))

    def constant(self, x: Any) -> Draws:
        """A constant that a kernel rounds to its dtype moves everything one way, so that is tried and not drawn."""
        stack, precision = self._backend.constant(x)[None], self._rules.precision
        if self._table and precision.has_statistics and is_floating(x) and math.prod(x.shape) == 1:
            rounded = precision.compute.round(np.asarray(x.item())).item()
            if 0 < abs(rounded - x.item()) < precision.eps * abs(x.item()):
                stack = self._xp.where(self._table.rounding_layer(x.ndim + 1), rounded, stack)
        return Draws(stack, True, False)

    def integer(self, value: Draws) -> int:
        return int(value.truth)

    def truth_of(self, value: Draws) -> Any:
        return value.truth

    def step(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        exact, varying = all(x.exact for x in inputs), any(x.varying for x in inputs)
        if step.kind is StepKind.EXACT:
            return [Draws(y, exact, varying) for y in self._picked(step, inputs, exact)]
        if step.kind in (StepKind.COMPARISON, StepKind.JUMP):
            return [Draws(y, exact, varying) for y in self._decided(step, inputs, exact)]
        if step.kind is StepKind.CAST and self._is_lossless(step, exact):
            return [Draws(y, exact, varying) for y in self._run(step, inputs)]
        if step.format and step.format.eps > self._rules.precision.compute.eps:
            return self._quantised(step, step.format, inputs, exact and step.kind is StepKind.CAST, varying)
        results = self._rounded(step, inputs, varying)
        if self.is_for_a_model and self._table and self._rules.precision.compute == FLOAT16:
            results = [self._underflowed(y, self._table) if is_floating(y) else y for y in results]
        return [Draws(y, False, varying) for y in results]

    def _with_subnormals_rounded(self, stack: Stack, table: Noise) -> Stack:
        """A tiny parameter keeps few digits in float16, and equal ones all move one way. So that is tried."""
        layers, truth = table.rounding_layer(stack.ndim), stack[:1]
        return self._xp.where(layers & (abs(truth) < FLOAT16.tiny), self._backend.round(truth, FLOAT16), stack)

    def _underflowed(self, stack: Stack, table: Noise) -> Stack:
        """Numbers below half the least one all become zero. That moves them one way, so it is tried as well."""
        least, layers = FLOAT16.subnormal, table.rounding_layer(stack.ndim)
        moved = self._nudge(stack, FLOAT32.eps, self._xp.minimum(abs(stack[:1]), least))
        return self._xp.where(layers & (abs(stack) < least / 2), 0, moved)

    def _run(self, step: Step, inputs: Sequence[Draws]) -> list[Stack]:
        return step.run_wide([x.stack for x in inputs], self._xp)

    def _may_fall_either_way(self, exact: bool) -> bool:
        """Whether a kernel's own rounding may put a number on the other side of a threshold."""
        return self._rules.either_way and self._count > 0 and not exact

    def _is_lossless(self, cast: Step, exact: bool) -> bool:
        return not cast.narrows or (exact and cast.format == self._rules.precision.input == FLOAT32)

    def _picked(self, step: Step, inputs: list[Draws], exact: bool) -> list[Stack]:
        """The positions that a sort returns stay the truth's, like the outcome of any comparison."""
        results = self._run(step, inputs)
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
        reach = _REACH * abs(stack - stack[:1])
        return self._xp.where(self._xp.isfinite(reach), reach, 0)

    def _where_it_differs(self, pushed: Stack, decided: Stack, otherwise: Stack) -> Stack:
        return self._xp.where(pushed != decided, pushed, otherwise)

    def _quantised(self, step: Step, format: Format, inputs: list[Draws], exact: bool, varying: bool) -> list[Draws]:
        """Rounding to a narrower format than the kernel computes in is part of the function: a jump, not an error."""
        stacks = self._run(step, inputs) if step.kind is StepKind.CAST else self._rounded(step, inputs, varying)
        results = []
        for y in stacks:
            rounded = decided = self._narrowed(y[:1], format) if is_floating(y) else y
            if self._may_fall_either_way(exact) and is_floating(y):
                for sign in (1, -1):
                    pushed = self._narrowed(y[:1] + sign * self._reach(y), format)
                    rounded = self._where_it_differs(pushed, decided, rounded)
            results.append(Draws(rounded, exact, varying))
        return results

    def _narrowed(self, stack: Stack, format: Format) -> Stack:
        return self._backend.round(stack, format)

    def _rounded(self, step: Step, inputs: list[Draws], varying: bool) -> list[Stack]:
        """The results of a step that rounds. What kind of step it is decides how far they, and its operands, move."""
        eps, stacks = self._eps, [x.stack for x in inputs]
        if not eps:
            return step.run_wide(stacks, self._xp)
        if inputs and not varying:  # tables that depend on no input are made in float32, unless they say otherwise
            eps = max(min(eps, FLOAT32.eps), step.format.eps if step.format else 0)
        if step.in_float32 or self._rules.precision.only_stores_half:
            eps = self._rules.precision.of_float32_steps
        if step.kind in (StepKind.GATE, StepKind.TAIL) and self._rules.gates:
            (y,) = step.run_wide(stacks, self._xp)
            error = self._xp.minimum(abs(y[:1]), eps)  # eps, but never more than the number itself
            return [self._nudge(y, eps, error)]
        if step.kind is StepKind.PRODUCT and self._rules.precision.is_half:  # factors are cast for the tensor cores
            stacks = [x.stack if x.exact else self._nudge(x.stack, eps) for x in inputs]
        if step.factors and step.factors.eps > self._rules.precision.eps:
            eps = max(step.factors.eps * _UNITS_OF_CUT_FACTORS, self._truncation(step)) / self._rules.precision.limit
            stacks = [self._nudge(x, eps) for x in stacks]
        if step.by_norm:
            stacks = [self._nudge(x, eps, eps * self._norm(x)) if is_floating(x) else x for x in stacks]
        if step.kind.adds_up:
            stacks[0], eps = self._drifting(step, stacks[0], eps)
        if step.kind is StepKind.PRODUCT and (self._rules.float8 or step.takes_float8):
            return self._in_float8_cores(step, stacks, eps)
        results = step.run_wide(stacks, self._xp)
        if step.kind is StepKind.ROUNDED:
            results = list(map(self._within_the_domain, results))
        return [self._nudge(y, eps) for y in results]

    def _in_float8_cores(self, step: Step, stacks: list[Stack], eps: float) -> list[Stack]:
        """Truncation moves a sum one way, so where there are statistics, that is tried as well."""
        assert self._table
        precision, scatter, bias = self._rules.precision, _FLOAT8_ERROR, _FLOAT8_ERROR
        if precision.fast_accum:
            scatter, bias = scatter * max(step.terms / _FAST_TERMS, 1), max(step.terms * _FAST_BIAS_PER_TERM, bias)
        if step.summed_axes:
            stacks = [self._in_runs(step, stacks[0], bias / precision.limit), *stacks[1:]]
        results = []
        for y in step.run_wide([self._nudge(x, scatter / precision.limit) for x in stacks], self._xp):
            y = self._nudge(y, max(eps, max(scatter, bias) / precision.limit))
            layers = self._table.rounding_layer(y.ndim)
            results.append(self._xp.where(layers, y * (1 - bias), y) if is_floating(y) else y)
        return results

    def _truncation(self, step: Step) -> float:
        terms = step.terms * self._rules.slices if step.sums_the_batch else step.terms
        return min(terms, _LONGEST_RUN) * _TRUNCATION_PER_TERM * FLOAT32.eps

    def _norm(self, stack: Stack) -> Stack:
        """The rms length of the rows of each matrix of the truth."""
        if stack.ndim < 3 or not math.prod(stack.shape):
            return abs(stack[:1])
        return (abs(stack[:1]) ** 2).sum(-1).mean(-1)[..., None, None] ** 0.5

    def _within_the_domain(self, stack: Stack) -> Stack:
        """A draw that has left it says nothing, so the truth takes its place."""
        is_finite = self._xp.isfinite(stack)
        if len(stack) == 1 or (self.sees_values and is_finite.all()):
            return stack
        return self._xp.where(is_finite, stack, stack[:1])

    def _drifting(self, step: Step, terms: Stack, eps: float) -> tuple[Stack, float]:
        """The terms and the rounding of a sum whose accumulator is a plain loop in float32 or wider."""
        drift = min(eps, FLOAT32.eps) * round(math.sqrt(step.terms) * _DRIFT_PER_ROOT)
        if drift >= eps and step.summed_axes:
            terms = self._in_runs(step, terms, drift)
        if drift > eps:
            return self._nudge(terms, drift), drift
        return terms, eps

    def _in_runs(self, step: Step, terms: Stack, drift: float) -> Stack:
        """A drift follows the partial sums, which can be far larger than the total. So whole runs move together."""
        axis = 1 + max(step.summed_axes, key=lambda axis: terms.shape[axis + 1])
        length, others = terms.shape[axis], [i for i in range(1, terms.ndim) if i != axis]
        factors = (1 + drift * self._noise((_RUNS,)))[:, np.arange(length) * _RUNS // max(length, 1)]
        return terms * self._xp.expand_dims(factors, others)

    def _noise(self, shape: tuple[int, ...]) -> Stack:
        """u for each position. The first layer, for the truth, is zero."""
        assert self._table
        return self._table.by_position(self._backend, self._offsets.randrange(PERIOD) + self._turn, shape)

    def _nudge(self, stack: Stack, eps: float, size: Stack | None = None) -> Stack:
        """Times 1 + eps · u, or plus `size` · u."""
        if not eps or not is_floating(stack):
            return stack
        if self._xp.iscomplexobj(stack):  # the two parts move separately
            return self._backend.join(self._nudge(stack.real, eps, size), self._nudge(stack.imag, eps, size))
        assert self._table
        precision = self._rules.precision
        if precision.is_half and eps >= precision.eps:
            if size is None and not self._backend.traces and math.prod(stack.shape[1:]) > _AT_ONCE:
                return self._nudge_in_parts(stack, eps, self._table)
            offset, apart = self._offsets.randrange(PERIOD), not self._rules.elementwise
            u = self._table.by_value(self._backend, offset, stack[0], precision.compute, apart)
        elif self._rules.elementwise:
            u = self._noise((1,) * (stack.ndim - 1))
        elif size is None and not self._backend.traces and math.prod(stack.shape[1:]) > PERIOD:
            return self._table.scaled_by_position(self._backend, self._offsets.randrange(PERIOD), stack, eps)
        else:
            u = self._noise(stack.shape[1:])
        return self._backend.moved(stack, u, eps, size)

    def _nudge_in_parts(self, stack: Stack, eps: float, table: Noise) -> Stack:
        """The same by value, for a long array. Its keys would take several times its own memory."""
        offset, apart = self._offsets.randrange(PERIOD), not self._rules.elementwise
        flat = stack.reshape(len(stack), -1)
        found = self._xp.empty((len(table.u), flat.shape[1]), dtype=flat.dtype, device=flat.device)
        for first in range(0, flat.shape[1], _AT_ONCE):
            part = flat[:, first : first + _AT_ONCE]
            u = table.by_value(self._backend, offset, part[0], self._rules.precision.compute, apart, first)
            found[:, first : first + _AT_ONCE] = self._backend.moved(part, u, eps, None)
        return found.reshape(len(found), *stack.shape[1:])

    def scan(
        self, turn: Turn[Draws], state: list[Draws], items: list[Draws], length: int, reverse: bool
    ) -> list[Draws]:
        xp, outer = self._xp, self._turn

        def deep(x: Draws) -> Stack:
            return xp.broadcast_to(x.stack, (self._count + 1, *x.stack.shape[1:]))

        def body(stacks: list[Stack], given: tuple[Any, list[Stack]]) -> tuple[list[Stack], list[Stack]]:
            self._turn, own = given
            current = [x._replace(stack=stack) for x, stack in zip(items, own, strict=True)]
            results = turn([Draws(stack, False, True) for stack in stacks], current)
            return list(map(deep, results[: len(state)])), [y.stack for y in results[len(state) :]]

        turns = xp.arange(length, dtype="uint32") * _TURN_STRIDE % PERIOD
        scanned = turns, [xp.moveaxis(x.stack, 1, 0) for x in items]
        last, rows = self._backend.scan(body, list(map(deep, state)), scanned, reverse)
        self._turn = outer
        return [Draws(y, False, True) for y in (*last, *(xp.moveaxis(y, 0, 1) for y in rows))]
