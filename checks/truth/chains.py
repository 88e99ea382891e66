"""The rounding of a product of matrices whose result is scaled or summed again, in a half type.

A fused kernel may take such a chain in another order. Linear attention takes (q @ k.T) @ v as q @ (k.T @ v), divides
its weights before it multiplies them by v, and takes a gate's gradient as Σ k · dk. So it rounds other arrays than its
reference has.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from checks.core.formats import FLOAT16, FLOAT32
from checks.program.step import Stack, Step, StepKind, Tag
from checks.truth.draws import Draws, Nudges, finite_part

_LONGEST_CHAIN = 12  # steps after the product, views included


class Chain(NamedTuple):
    """What is known of an array that is linear in a product. Each size is computed only if a later step needs it."""

    terms: Callable[[], Stack]  # for each element, the norm of the terms that were added up
    # The same if the product's computed factor were all ones. None once the product has been scaled.
    unweighted: Callable[[], Stack] | None
    length: int


def operands(nudge: Nudges, step: Step, inputs: list[Draws]) -> list[Draws]:
    """What a further sum reads. A product moves by a rounding of its terms, however they cancel, and anew each time."""
    if not step.kind.adds_up and Tag.JOINS_GRADIENTS not in step.tags:
        return inputs
    eps = nudge.rules.precision.eps
    return [x._replace(stack=nudge(x.stack, eps, eps * x.chain.terms())) if x.chain else x for x in inputs]


def result(nudge: Nudges, step: Step, inputs: Sequence[Draws], y: Draws) -> Draws:
    """A step's result, with its chain if it begins or continues one."""
    if step.kind is StepKind.PRODUCT and len(inputs) == 2:
        return y._replace(chain=_begun(nudge, step, inputs))
    if Tag.MULTIPLIES in step.tags or Tag.SELECTS in step.tags:
        linear = inputs
    elif Tag.LINEAR in step.tags or step.kind is StepKind.CAST:
        linear = inputs[:1]
    else:
        return y
    chains = {i: x.chain for i, x in enumerate(linear) if x.chain and x.chain.length < _LONGEST_CHAIN}
    if not chains:
        return y
    first, truths = next(iter(chains.values())), [x.stack[:1] for x in inputs]
    terms = _once(nudge, _passed_on, step, truths, {i: chain.terms for i, chain in chains.items()})
    chain = Chain(terms, None, 1 + max(chain.length for chain in chains.values()))
    if first.unweighted and len(inputs) == 1:
        return y._replace(
            chain=chain._replace(unweighted=_once(nudge, _passed_on, step, truths, {0: first.unweighted}))
        )
    if first.unweighted and step.kind.computes:  # the scale goes into the weights, which may then be subnormal
        lost = nudge.xp.minimum(abs(y.stack[:1]), FLOAT16.subnormal * first.unweighted())
        y = y._replace(stack=nudge(y.stack, FLOAT32.eps, finite_part(nudge.xp, lost)))
    return y._replace(chain=chain)


def _begun(nudge: Nudges, product: Step, factors: Sequence[Draws]) -> Chain:
    weights, other = (x.stack[:1] for x in factors)
    terms = _once(nudge, _norm_of_terms, product, weights, other)
    if nudge.rules.precision.compute != FLOAT16 or factors[0].exact:
        return Chain(terms, None, 0)
    return Chain(terms, _once(nudge, _norm_of_terms, product, nudge.xp.ones_like(weights), other), 0)


def _once(nudge: Nudges, function: Callable[..., Stack], *args: object) -> Callable[[], Stack]:
    """A traced array that was first asked for inside a loop must not be kept beyond it, and XLA shares it anyway."""
    later = functools.partial(function, nudge, *args)
    return later if nudge.backend.traces else functools.cache(later)


def _norm_of_terms(nudge: Nudges, product: Step, first: Stack, second: Stack) -> Stack:
    (squares,) = product.run_wide([first**2, second**2], nudge.xp)
    return finite_part(nudge.xp, abs(squares) ** 0.5)


def _passed_on(nudge: Nudges, step: Step, truths: Sequence[Stack], sizes: Mapping[int, Callable[[], Stack]]) -> Stack:
    """How far a step's result moves if these operands move so far."""
    (y,), found = step.run_wide(truths, nudge.xp), 0
    for position, size in sizes.items():
        moved = [x + size() if i == position else x for i, x in enumerate(truths)]
        found = found + abs(step.run_wide(moved, nudge.xp)[0] - y)
    return finite_part(nudge.xp, found)
