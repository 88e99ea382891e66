"""What the rounding model knows of an array, what it grants a kernel, and how it moves a number.

A *draw* is a run of a function's steps with every rounded result times 1 + eps · u. The numbers u depend only on the
step and on the element's position, or in a half type its value. So host and device, and any grouping of the draws, give
the same wobble.
"""

import dataclasses
import math
import random
from typing import Any, NamedTuple

from checks.core.formats import Precision, is_floating
from checks.frameworks.backend import Backend
from checks.program.step import Stack
from checks.truth.noise import PERIOD, Noise, keys_of

_AT_ONCE = 2**25  # elements of an array whose noise is looked up together


class Draws(NamedTuple):
    """What is known of one array."""

    stack: Stack
    exact: bool  # made from the inputs without rounding
    varying: bool  # depends on a floating input
    in_a_loop: Any = None  # how it came about, for the model of sums
    in_a_softmax: Any = None  # and for the variant of flash attention
    chain: Any = None  # and for a product whose result is scaled or summed again

    @property
    def truth(self) -> Any:
        return self.stack[0]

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
    breaks_exact_ties: bool = False  # pick any of several equal arguments. A derivative has its subgradients instead.
    gates: bool = False  # compute a gate with an absolute error, which whatever multiplies it then scales
    elementwise: bool = False  # all elements share their noise, so a number's wobble does not depend on where it stands
    slices: float = 1  # a kernel sums over a batch that is this many times as long as the one at hand
    float8: bool = False  # do its products in float8 tensor cores
    fused_softmax: bool = False  # take the derivative of a softmax as flash attention does
    reorders_chains: bool = False  # take a product and the scales and sums after it in another order
    narrow_loops: bool = True  # round the total of a loop to its own dtype at every turn
    # Be a model, which may store every step in float16, where a kernel keeps it in float32. And it may be given its
    # arguments and parameters in a narrower dtype than its reference is.
    as_a_model: bool = False
    float32_softmax: bool = False  # round only its arguments and its products to a half type


class Nudges:
    """Moves stacks by the numbers of `noise`, which has a layer for the truth and one for each draw."""

    def __init__(self, backend: Backend, rules: Rules, noise: Noise) -> None:
        self.backend, self.xp, self.rules, self.noise = backend, backend.xp, rules, noise
        self.turn: Any = 0  # moves the noise on, in a loop whose steps are traced only once
        self._offsets = random.Random(0)

    def by_position(self, shape: tuple[int, ...]) -> Stack:
        """u for each position. The first layer, for the truth, is zero."""
        return self.noise.by_position(self.backend, self._offsets.randrange(PERIOD) + self.turn, shape)

    def tried(self, stack: Stack, other: Any, where: Any = True) -> Stack:
        """With `other` in the layer that adds no noise. An error that goes one way is tried there, and not drawn."""
        return self.xp.where(self.noise.rounding_layer(stack.ndim) & where, other, stack)

    def __call__(self, stack: Stack, eps: float, size: Stack | None = None) -> Stack:
        """Times 1 + eps · u, or plus `size` · u."""
        if not eps or not is_floating(stack):
            return stack
        if self.xp.iscomplexobj(stack):  # the two parts move separately
            return self.backend.join(self(stack.real, eps, size), self(stack.imag, eps, size))
        precision, count = self.rules.precision, math.prod(stack.shape[1:])
        is_plain = size is None and not self.backend.traces
        if precision.is_half and eps >= precision.eps:
            if is_plain and count > PERIOD:
                return self._scaled_by_value(stack, eps)
            offset, apart = self._offsets.randrange(PERIOD), not self.rules.elementwise
            keys = keys_of(self.xp, stack[0], precision.compute, apart)
            u = self.backend.look_up(self.noise.u, keys + offset)
        elif self.rules.elementwise:
            u = self.by_position((1,) * (stack.ndim - 1))
        elif is_plain and count > PERIOD:
            return self.noise.scaled_by_position(self.backend, self._offsets.randrange(PERIOD), stack, eps)
        else:
            u = self.by_position(stack.shape[1:])
        return self.backend.moved(stack, u, eps, size)

    def _scaled_by_value(self, stack: Stack, eps: float) -> Stack:
        """For a long array, the factors themselves are looked up, and then become the result.

        A very long one goes in parts, since its keys would take several times its own memory.
        """
        offset, apart = self._offsets.randrange(PERIOD), not self.rules.elementwise
        factors, flat = eps * self.noise.by_key(offset) + 1, stack.reshape(len(stack), -1)

        def scaled(first: int) -> Stack:
            part = flat[:, first : first + _AT_ONCE]
            found = self.backend.look_up(factors, keys_of(self.xp, part[0], self.rules.precision.compute, apart, first))
            found *= part
            return found

        if flat.shape[1] <= _AT_ONCE:
            return scaled(0).reshape(-1, *stack.shape[1:])
        found = self.xp.empty((len(self.noise.u), flat.shape[1]), dtype=flat.dtype, device=flat.device)
        for first in range(0, flat.shape[1], _AT_ONCE):
            found[:, first : first + _AT_ONCE] = scaled(first)
        return found.reshape(-1, *stack.shape[1:])


def finite_part(xp: Any, stack: Stack) -> Stack:
    """With zeros for NaN and the infinities."""
    return xp.where(xp.isfinite(stack), stack, 0)
