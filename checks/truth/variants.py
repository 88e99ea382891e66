"""Other valid ways to compute the same function. Each goes by what the steps do, and so serves every framework.

Sound kernels take the first two, so the draws include them. The others are rewrites of single steps, with which the
truth is computed again to see whether a kernel has taken them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import BFLOAT16, TF32, Format, Precision, is_floating
from checks.frameworks.backend import Backend
from checks.program.step import Stack, Step, StepKind, Tag, aligned
from checks.truth.draws import Draws, Nudges, finite_part
from checks.truth.noise import DRAWS

_LONGEST_WAY = 12  # steps, views included, from the product that makes a softmax's cotangent to the sum over its row

# Flash attention's order.


class _Trail(NamedTuple):
    """What an array has to do with a softmax."""

    shift: Stack | None = None  # what was subtracted from it, or from its logarithm
    has_weights: bool = False  # it is an exponential, times other things
    other_order: Callable[[], Stack] | None = None  # its error if the factors of its product were rounded once more
    length: int = 0  # steps since that product


def as_flash_attention(nudge: Nudges, step: Step, inputs: Sequence[Draws], y: Draws) -> Draws:
    """A fused backward pass rounds in two places where autodiff does not.

    It takes the weights as exp(scores - logsumexp), so the rounding of the largest score no longer cancels. And it
    takes each row's mean slope, Σ weights · (cotangent @ values), as cotangent · output, with the output as it was
    stored. Where one weight is near 1, that rounding is all that the gradient has.
    """
    trails = [x.in_a_softmax or _Trail() for x in inputs]
    if step.kind is StepKind.SUM and trails[0].has_weights:
        return y._replace(stack=y.stack + _error_of_a_row(nudge, step, inputs[0], trails[0]))
    trail = None
    if Tag.SUBTRACTS in step.tags and len(inputs) == 2 and inputs[1].varying:
        trail = _Trail(shift=inputs[1].stack[:1])
    elif Tag.EXPONENTIAL in step.tags:
        trail = _Trail(trails[0].shift, has_weights=True)
    elif step.kind is StepKind.PRODUCT and len(inputs) == 2 and step.place.backward:
        trail = _Trail(other_order=functools.partial(_rounded_again, nudge, step, [x.stack[:1] for x in inputs]))
    elif _is_linear(step):
        trail = _passed_on(nudge, step, inputs, trails)
    return y._replace(in_a_softmax=trail)


def _is_linear(step: Step) -> bool:
    """A cotangent is filled with zeros where the weights were cut, as they are to drop a sink."""
    fills_zeros = Tag.FILLS in step.tags and step.place.backward
    return Tag.MULTIPLIES in step.tags or Tag.LINEAR in step.tags or step.kind is StepKind.CAST or fills_zeros


def _passed_on(nudge: Nudges, step: Step, inputs: Sequence[Draws], trails: list[_Trail]) -> _Trail | None:
    """Through a step that is linear in its first operand, or in each."""
    if Tag.VIEW in step.tags and len(inputs) > 1:  # it is put together from several arrays
        return None
    linear = trails if Tag.MULTIPLIES in step.tags else trails[:1]
    found = _Trail(trails[0].shift if step.kind is StepKind.CAST else None, any(one.has_weights for one in linear))
    position = next((i for i, one in enumerate(linear) if one.other_order and one.length < _LONGEST_WAY), None)
    if position is None:
        return found
    others, earlier = [None if i == position else x.stack[:1] for i, x in enumerate(inputs)], trails[position]

    def other_order() -> Stack:
        assert earlier.other_order
        return step.run_wide([earlier.other_order() if x is None else x for x in others], nudge.xp)[0]

    return found._replace(other_order=other_order, length=earlier.length + 1)


def _rounded_again(nudge: Nudges, product: Step, factors: Sequence[Stack]) -> Stack:
    (y,) = product.run_wide([nudge(x, nudge.rules.precision.eps) for x in factors], nudge.xp)
    return y - y[:1]


def _error_of_a_row(nudge: Nudges, total: Step, terms: Draws, trail: _Trail) -> Any:
    xp, eps = nudge.xp, nudge.rules.precision.of_float32_steps
    if trail.other_order:
        return finite_part(xp, total.run_wide([trail.other_order()], xp)[0])
    if trail.shift is None:
        return 0
    weights, shift = aligned([terms.stack[:1], finite_part(xp, abs(trail.shift))])
    (size,) = total.run_wide([weights * xp.clip(eps * shift, 0, 1)], xp)
    return finite_part(xp, size) * nudge.by_position(size.shape[1:])


# A recurrence's parallel form.


def as_a_parallel_recurrence(
    xp: Any, precision: Precision, arguments: Sequence[Any], gradients: Sequence[Any], departures: Sequence[Any]
) -> list[Any]:
    """Its kernel takes a gate's gradient as a difference of other arguments times their gradients.

    That is done in float32, and leaves its rounding however small the gate's own gradient is.
    """
    terms = [finite_part(xp, abs(x * gradient)) for x, gradient in zip(arguments, gradients, strict=True)]
    largest = xp.stack([term.max(initial=0) for term in terms]).max()
    draws = np.arange(len(departures[0]))
    signs = np.where(draws < DRAWS, (-1) ** draws, 0)  # the draw that rounds constants adds no noise
    noise = signs * precision.of_float32_steps * largest
    return [(own + noise.reshape(-1, *[1] * (own.ndim - 1))).astype(own.dtype) for own in departures]


# Rewrites of single steps. Each takes its settings, and then the backend, the step and the stacks of its operands.

Variant = tuple[Any, ...]  # a rewrite with its settings, in a form by which a device can look its program up

# A name, the format of the factors, and whether they are cut off. Tensor cores do that to what was not rounded first.
REDUCED_PRODUCTS = [("TF32", TF32, False), ("TF32", TF32, True), ("bfloat16", BFLOAT16, False)]
_TERMS_AT_ONCE, _SUM_BITS = 32, 13  # of Hopper's float8 tensor cores
_HANDED_ON = 128  # terms, after which the default adds the sum to one in float32. Up to here both are the same.
_CORNER = 16  # rows and columns of a product that are imitated
_LOST_PER_TERM = 1 / 4  # eps of the total: each addition is off by up to eps / 2 of a partial sum, half as large
# Of the total: a rounding of bfloat16, reached at 131,072 float32 terms. A longer loop can lose more, and that matters.
_MOST_LOST = 2**-8


def reduced_products(format: Format, truncates: bool, backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
    """The factors of each product keep only the digits of this format."""
    xp, steps = backend.xp, 2 / format.eps

    def shortened(x: Stack) -> Stack:
        fraction, exponent = xp.frexp(x)
        return xp.ldexp((xp.trunc if truncates else xp.round)(fraction * steps) / steps, exponent)

    if step.kind is StepKind.PRODUCT:
        stacks = [shortened(x) if is_floating(x) and not xp.iscomplexobj(x) else x for x in stacks]
    return step.run_wide(stacks, xp)


def nan_as_the_least(backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
    """A step that finds positions, such as that of a maximum, no longer takes NaN for the largest number."""
    if step.kind is StepKind.EXACT and not all(map(is_floating, step.outputs)):
        stacks = [backend.xp.where(x != x, -math.inf, x) if is_floating(x) else x for x in stacks]
    return step.run_wide(stacks, backend.xp)


def truncated_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b as the tensor cores sum it. The sum so far and the next terms are cut to the largest one's last place."""
    total = np.zeros((len(a), 1, b.shape[1]))
    for start in range(0, len(b), _TERMS_AT_ONCE):
        taken = slice(start, start + _TERMS_AT_ONCE)
        terms = np.concatenate([total, a[:, taken, None] * b[taken]], 1)
        place = np.ldexp(1.0, np.frexp(abs(terms).max(1, keepdims=True))[1] - 1 - _SUM_BITS)
        total = (np.trunc(terms / place) * place).sum(1, keepdims=True)
    return total[:, 0]


def fast_accum(backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
    """Float8 products are summed in the tensor cores alone. The host imitates a corner; the rest is NaN."""
    results = step.run_wide(stacks, backend.xp)
    if step.kind is not StepKind.PRODUCT:
        return results
    found = np.full(results[0].shape, np.nan)
    a, b, *others = (backend.hand_over(x[0]) for x in stacks)
    if not others and a.ndim == b.ndim == 2 and list(step.summed_axes) == [1] and a.shape[1] == len(b) > _HANDED_ON:
        found[0, :_CORNER, :_CORNER] = truncated_product(a[:_CORNER], b[:, :_CORNER])
    return [backend.put(found), *results[1:]]


def unsaturated(backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
    """A cast to float8 overflows, which that of some releases of PyTorch does not."""
    results, format, xp = step.run_wide(stacks, backend.xp), step.format, backend.xp
    if format is None or not format.only_stores:
        return results
    beyond = np.inf if format.has_infinity else np.nan
    return [xp.where(format.overflows(xp, y), y * beyond, y) if is_floating(y) else y for y in results]


@dataclasses.dataclass(frozen=True)
class LargerExponents:
    """The argument of some exponentials, or the scores of some softmaxes, times a factor. It serves one walk.

    They are dealt out to `groups` groups in turn, and only those of `group` are changed.
    """

    factor: float
    group: int
    groups: int
    _met: Iterator[int] = dataclasses.field(default_factory=itertools.count, compare=False)

    def __call__(self, backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
        if Tag.EXPONENTIAL in step.tags and next(self._met) % self.groups == self.group:
            stacks = [stacks[0] * self.factor, *stacks[1:]]
        return step.run_wide(stacks, backend.xp)


def equal_terms(eps: float, backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
    """Each sum loses the most that a plain loop can, where it adds one number again and again and so rounds one way."""
    xp, results = backend.xp, step.run_wide(stacks, backend.xp)
    if not step.sums_terms:
        return results
    for position in (i for i, x in enumerate(stacks) if is_floating(x)):
        # With its other numbers at zero, a step only adds these up. What it multiplies by those is no equal term.
        before, after = (
            [xp.zeros_like(x) if is_floating(x) else x for x in part] for part in _around(stacks, position)
        )
        repeated = _repeated(xp, stacks[position])
        counts = step.run_wide([*before, repeated, *after], xp)
        sizes = step.run_wide([*before, repeated * abs(stacks[position]), *after], xp)
        for i in (i for i, y in enumerate(results) if is_floating(y)):
            share = xp.clip(_LOST_PER_TERM * eps * abs(counts[i]), 0, _MOST_LOST)
            results[i] = results[i] + finite_part(xp, share * abs(sizes[i]))
    return results


def _around(stacks: list[Stack], position: int) -> tuple[list[Stack], list[Stack]]:
    return stacks[:position], stacks[position + 1 :]


def _repeated(xp: Any, terms: Stack) -> Stack:
    """1 where a term equals the one before it along some axis, and otherwise 0. Zeros are added exactly."""
    found = xp.zeros_like(terms, dtype=xp.bool)
    for axis in range(1, terms.ndim):
        if terms.shape[axis] > 1:
            found = found | (terms == xp.roll(terms, 1, axis))
    return xp.where(found & (terms != 0), xp.ones_like(terms), 0)


def library_sums(cast: Callable[[Any], Any], backend: Backend, step: Step, stacks: list[Stack]) -> list[Stack]:
    """Each sum is the library's own kernel, for the dtype that `cast` gives."""
    if not step.sums_terms or step.op is None:
        return step.run_wide(stacks, backend.xp)
    return [backend.widen(y)[None] for y in step.op.run([cast(x[0]) if is_floating(x) else x[0] for x in stacks])]
