"""The one model of sums, however they are written: as a reduction, a product, a scatter or a loop.

A sound kernel keeps its partial sums in float32 or wider, or in the accumulators of tensor cores.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.core.case import Like
from checks.core.formats import FLOAT16, FLOAT32, FLOAT64, is_floating
from checks.program.program import Recording, Source
from checks.program.step import Stack, Step, StepKind, Tag, aligned
from checks.truth.draws import Draws, Nudges, Rules, finite_part

# A plain float32 loop over n terms drifts by √n / 12 roundings: each partial sum is rounded by a uniform error.
DRIFT_PER_ROOT = 1 / 12
_RUNS = 4  # the terms of a long sum also drift together, in this many runs
_UNITS_OF_CUT_FACTORS = 3  # what TF32 factors may cost a product, as for any half type
# Tensor cores truncate their sums, so a product loses up to this many float32 roundings for each of its terms.
_TRUNCATION_PER_TERM = 1 / 12
_SLIGHT = 1 / 128  # of a half type's eps: such a loss is no more than the drift of any sum
_LONGEST_RUN = 2**22  # terms. A library splits a longer sum between several accumulators.
# Hopper's tensor cores truncate the sums of float8 products to 13 bits, and hand them on to float32 every 128 terms.
_FLOAT8_ERROR = 2.0**-10  # twice the loss that is measured for terms of one sign, and 8 times the error of others
_FAST_BIAS_PER_TERM = 2.0**-15  # if they are never handed on: twice what is measured
_FAST_TERMS = 512  # then the error of terms of either sign also grows, by _FLOAT8_ERROR for each so many
_TREE = 2  # roundings of the terms' norm: what the ten levels of a tree over one block of threads add up to
_LONGEST_FORMULA = 3  # additions in a row. More than these, with nothing else reading between them, are a loop.
# The mean square of a running total, in the squares of where it ends and of where such totals usually end. A random
# walk has 1/3 and 1/6, and a draw has twice the variance of a rounding. But among millions, some stray twice as far.
_ON_THE_WAY, _ASTRAY = 1 / 6, 1 / 3


def drawn(nudge: Nudges, step: Step, inputs: Sequence[Draws], eps: float) -> list[Stack]:
    """The results of a sum or a product. `eps` is the size of its last rounding."""
    rules, stacks = nudge.rules, [x.stack for x in inputs]
    if step.kind is StepKind.SCATTERED_SUM:
        return [_scattered(nudge, step, stacks, eps)]
    if Tag.IN_A_TREE in step.tags and rules.precision.is_half:
        return [_in_a_tree(nudge, step, stacks, eps)]
    if step.kind is StepKind.PRODUCT and rules.precision.is_half:  # factors are cast for the tensor cores
        stacks = [x.stack if x.exact else _cast(nudge, x.stack, eps) for x in inputs]
    if step.factors and step.factors.eps > rules.precision.eps:
        eps = max(step.factors.eps * _UNITS_OF_CUT_FACTORS, _truncation(rules, step)) / rules.precision.limit
        stacks = [nudge(x, eps) for x in stacks]
    drift = min(eps, FLOAT32.eps) * round(math.sqrt(step.terms) * DRIFT_PER_ROOT)
    terms = stacks[0]
    if drift >= eps and step.summed_axes:
        stacks[0] = _in_runs(nudge, step, terms, drift)
    if drift > eps:
        stacks[0], eps = nudge(stacks[0], drift, made_of=[terms]), drift
    if step.kind is StepKind.PRODUCT and (rules.float8 or Tag.TAKES_FLOAT8 in step.tags):
        return _in_float8_cores(nudge, step, stacks, eps)
    if step.kind is StepKind.PRODUCT and rules.precision.has_statistics and _truncation(rules, step) > _SLIGHT * eps:
        return _in_half_cores(nudge, step, stacks, eps)
    return nudge.results(step.run_wide(stacks, nudge.xp), eps, stacks)


def _truncation(rules: Rules, product: Step) -> float:
    """The share of its partial sums that a product may lose in tensor cores."""
    terms = product.terms * rules.slices if Tag.SUMS_THE_BATCH in product.tags else product.terms
    return min(terms, _LONGEST_RUN) * _TRUNCATION_PER_TERM * FLOAT32.eps


def _in_half_cores(nudge: Nudges, step: Step, stacks: list[Stack], eps: float) -> list[Stack]:
    """A long product of a half type. Its float32 accumulator is truncated, which moves the sum one way."""
    lost = _truncation(nudge.rules, step)
    if step.summed_axes:
        stacks = [_in_runs(nudge, step, stacks[0], lost), *stacks[1:]]
    results = [nudge(y, max(eps, lost)) for y in step.run_wide(stacks, nudge.xp)]
    return [nudge.tried(y, y * (1 - lost)) if is_floating(y) else y for y in results]


def runs_in_float32(rules: Rules, step: Step) -> bool:
    """Whether it is a running sum that the reference has widened on purpose, as that of a recurrence's gates.

    Its partial sums are then a kernel's accumulator too. Rounded to a half type, their differences would mean nothing.
    """
    is_widened = step.format == FLOAT32 and rules.precision.input.eps > FLOAT32.eps
    return Tag.RUNNING in step.tags and is_widened and not rules.as_a_model


def _cast(nudge: Nudges, factor: Stack, eps: float) -> Stack:
    """In float16, a weight among thousands of keys is subnormal, and keeps fewer digits."""
    moved = nudge(factor, eps)
    if nudge.rules.precision.compute != FLOAT16 or not nudge.rules.fused_softmax or not is_floating(factor):
        return moved
    return nudge(moved, FLOAT32.eps, nudge.xp.minimum(abs(factor[:1]), FLOAT16.subnormal))


def _in_runs(nudge: Nudges, step: Step, terms: Stack, drift: float) -> Stack:
    """A drift follows the partial sums, which can be far larger than the total. So whole runs move together."""
    axis = 1 + max(step.summed_axes, key=lambda axis: terms.shape[axis + 1])
    length, others = terms.shape[axis], [i for i in range(1, terms.ndim) if i != axis]
    factors, runs = 1 + drift * nudge.by_position((_RUNS,)), np.arange(length) * _RUNS // max(length, 1)
    factors = factors.take(runs, 1) if nudge.xp is np else factors[:, runs]  # NumPy's index would transpose them
    return terms * nudge.xp.expand_dims(factors, others)


def _in_a_tree(nudge: Nudges, step: Step, stacks: Sequence[Stack], eps: float) -> Stack:
    """In quadrature, the nodes of each level are as large as the terms are, however small their total is."""
    (y,), (squares,) = step.run_wide(stacks, nudge.xp), step.run_wide([x[:1] ** 2 for x in stacks], nudge.xp)
    return nudge(nudge(y, eps), eps, finite_part(nudge.xp, _TREE * eps * squares**0.5))


def _scattered(nudge: Nudges, step: Step, stacks: Sequence[Stack], eps: float) -> Stack:
    """It drifts as any sum does. The step itself counts each result's terms, and adds up their squares."""
    xp, truths = nudge.xp, [x[:1] for x in stacks]
    (y,) = step.run_wide(stacks, xp)
    (counts,) = step.run_wide([xp.ones_like(x) if is_floating(x) else x for x in truths], xp)
    (squares,) = step.run_wide([x * xp.conj(x) if is_floating(x) else x for x in truths], xp)
    each = min(eps, FLOAT32.eps) * DRIFT_PER_ROOT
    drift = each * xp.where(abs(counts) > 2, abs(counts), 0) ** 0.5 * (abs(y[:1]) + abs(squares) ** 0.5)
    return nudge(nudge(y, eps), each, finite_part(xp, drift))


def _in_float8_cores(nudge: Nudges, step: Step, stacks: list[Stack], eps: float) -> list[Stack]:
    """Truncation moves a sum one way, so where there are statistics, that is tried as well."""
    precision, scatter, bias = nudge.rules.precision, _FLOAT8_ERROR, _FLOAT8_ERROR
    if precision.fast_accum:
        scatter, bias = scatter * max(step.terms / _FAST_TERMS, 1), max(step.terms * _FAST_BIAS_PER_TERM, bias)
    if step.summed_axes:
        stacks = [_in_runs(nudge, step, stacks[0], bias / precision.limit), *stacks[1:]]
    results = step.run_wide([nudge(x, scatter / precision.limit) for x in stacks], nudge.xp)
    results = [nudge(y, max(eps, max(scatter, bias) / precision.limit)) for y in results]
    return [nudge.tried(y, y * (1 - bias)) if is_floating(y) else y for y in results]


def joined(nudge: Nudges, step: Step, stacks: Sequence[Stack], eps: float) -> Stack:
    """The sum of two gradients. Those of slices are each among zeros, and adding a zero rounds nothing."""
    (y,), (a, b) = step.run_wide(stacks, nudge.xp), aligned([x[:1] for x in stacks])
    is_exact = (a == 0) | (b == 0)
    if nudge.backend.is_in_host_memory and not is_exact.any():
        return nudge(y, eps, made_of=stacks)
    return nudge.xp.where(is_exact, y, nudge(y, eps))


@dataclasses.dataclass
class Additions:
    """Those in a row that have made an array. Any other step that reads it ends the row."""

    count: int
    is_a_total: bool = False  # it was spared its rounding to the kernel's dtype


def an_accumulator() -> Additions:
    """Of an array that is known to be one."""
    return Additions(_LONGEST_FORMULA, is_a_total=True)


def in_a_loop(nudge: Nudges, step: Step, inputs: list[Draws]) -> tuple[Step, list[Draws], Additions | None]:
    """A float32 loop that adds parts up is a sum, so a kernel in a half type rounds only its total.

    A residual stream or a recurrence's state is none, since other steps read it after each addition. Returns the step
    and its inputs as they are to be rounded, and what is then known of its result.
    """
    rows: list[Additions] = [x.in_a_loop for x in inputs if x.in_a_loop]
    if Tag.VIEW in step.tags:
        return step, inputs, rows[-1] if rows else None
    before = max((row.count for row in rows), default=0)
    for row in rows:
        row.count = 0
    is_wide = step.format is not None and step.format.eps <= FLOAT32.eps
    adds = Tag.ADDS in step.tags and is_wide and len(inputs) == 2 and step.constant is None
    if adds and before >= _LONGEST_FORMULA:
        return step._replace(tags=step.tags | {Tag.IN_FLOAT32}), inputs, Additions(before + 1, is_a_total=True)
    eps = nudge.rules.precision.eps
    inputs = [x._replace(stack=nudge(x.stack, eps)) if x.in_a_loop and x.in_a_loop.is_a_total else x for x in inputs]
    return step, inputs, Additions(before + 1) if adds else None


def added_in_pieces(total: Source, pieces: int) -> Source:
    """A gradient as autograd makes it of those of several calls: with a running total in its own dtype.

    Each addition rounds at the size of the total so far, which may be far from where it ends. So something of the size
    of all those totals together is added, with one rounding, and taken away again.
    """
    if pieces <= 2:  # its last rounding is there already
        return total
    like, recording = [Like(tuple(total.like.shape), total.like.dtype)], Recording()
    sizes = functools.partial(_running_totals, pieces - 2)
    (size,) = recording.step(Step("sum", StepKind.EXACT, sizes, like), [total])
    (larger,) = recording.step(Step("add", StepKind.ARITHMETIC, lambda x, xp: [x[0] + x[1]], like), [total, size])
    return recording.step(Step("sub", StepKind.EXACT, lambda x, xp: [x[0] - x[1]], like), [larger, size])[0]


def _running_totals(count: int, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
    """The norm of an element's totals. How far they stray is judged by the other elements of its row and column."""
    total = finite_part(xp, stacks[0][:1])
    squares = (abs(total) ** 2).reshape(-1, total.shape[-1])
    usual = squares.mean(0) * (squares.mean(1)[:, None] / (squares.mean() + FLOAT64.tiny))
    size = ((count * (_ON_THE_WAY * squares + _ASTRAY * usual)) ** 0.5).reshape(total.shape)
    return [xp.where(total.real < 0, -size, size)]
