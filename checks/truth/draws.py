"""What the rounding model knows of an array, what it grants a kernel, and how it moves a number.

A *draw* is a run of a function's steps with every rounded result times 1 + eps · u. The numbers u depend only on the
step and on the element's position, or in a half type its value. So host and device, and any grouping of the draws, give
the same wobble.
"""

import dataclasses
import math
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import Precision, is_floating
from checks.frameworks.backend import HOST, Backend
from checks.program.step import Stack
from checks.truth.noise import PERIOD, Noise, keys_of

# Elements of an array whose noise is looked up together. On the host, their keys and factors then stay in the cache.
_AT_ONCE, _AT_ONCE_ON_THE_HOST = 2**25, 2**14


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
        self._in_numpy: Nudges | None = None  # PyTorch takes several times as long for each of these small steps
        if backend is not HOST and backend.is_in_host_memory:
            self._in_numpy = Nudges(HOST, rules, Noise(*map(backend.on_the_host, noise)))
            self._in_numpy._offsets = self._offsets

    def by_position(self, shape: tuple[int, ...]) -> Stack:
        """u for each position. The first layer, for the truth, is zero."""
        return self.noise.by_position(self.backend, self._offsets.randrange(PERIOD) + self.turn, shape)

    def tried(self, stack: Stack, other: Any, where: Any = True) -> Stack:
        """With `other` in the layer that adds no noise. An error that goes one way is tried there, and not drawn."""
        return self.xp.where(self.noise.rounding_layer(stack.ndim) & where, other, stack)

    def __call__(
        self, stack: Stack, eps: float, size: Stack | None = None, made_of: Iterable[Stack] | None = None
    ) -> Stack:
        """Times 1 + eps · u, or plus `size` · u.

        With `made_of`, a step has just made the stack of those, and nothing else will read it. The host then moves it
        where it lies, since new memory costs more than the arithmetic does.
        """
        if not eps or not is_floating(stack):
            return stack
        if self._in_numpy:
            return self._through_numpy(self._in_numpy, stack, eps, size, made_of)
        if self.xp.iscomplexobj(stack):  # the two parts move separately
            return self.backend.join(self(stack.real, eps, size), self(stack.imag, eps, size))
        precision, count = self.rules.precision, math.prod(stack.shape[1:])
        is_long = count > PERIOD and size is None and not self.backend.traces
        if precision.is_half and eps >= precision.eps:
            if is_long:
                return self._scaled_by_value(stack, eps, self._room_for(stack, made_of))
            offset, apart = self._offsets.randrange(PERIOD), not self.rules.elementwise
            keys = keys_of(self.xp, stack[0], precision.compute, apart)
            u = self.backend.look_up(self.noise.u, keys + offset)
        elif self.rules.elementwise:
            u = self.by_position((1,) * (stack.ndim - 1))
        elif is_long:
            offset = self._offsets.randrange(PERIOD)
            return self.noise.scaled_by_position(self.backend, offset, stack, eps, self._room_for(stack, made_of))
        else:
            u = self.by_position(stack.shape[1:])
        return self.backend.moved(stack, u, eps, size)

    def results(self, made: Sequence[Stack], eps: float, operands: Sequence[Stack]) -> list[Stack]:
        """Those that a step has just made of these operands. Several may share their memory."""
        return [self(y, eps, made_of=operands if len(made) == 1 else None) for y in made]

    def _through_numpy(
        self, nudge: "Nudges", stack: Stack, eps: float, size: Stack | None, made_of: Iterable[Stack] | None
    ) -> Stack:
        shared = self.backend.on_the_host
        operands = None if made_of is None else map(shared, made_of)  # only a long stack looks at them
        with HOST.scope():
            return self.backend.share(nudge(shared(stack), eps, None if size is None else shared(size), operands))

    def _room_for(self, stack: Stack, made_of: Iterable[Stack] | None) -> Stack:
        """For a long stack once it is moved: itself, if it has a layer for each draw in memory of its own."""
        layers = len(self.noise.u)
        if made_of is not None and self.backend is HOST and len(stack) == layers > 1:
            is_dense = stack.flags.c_contiguous and stack.flags.writeable
            if is_dense and not any(np.may_share_memory(stack, x) for x in made_of):
                return stack
        return self.xp.empty((layers, *stack.shape[1:]), dtype=stack.dtype, device=stack.device)

    def _scaled_by_value(self, stack: Stack, eps: float, into: Stack) -> Stack:
        """For a long array, the factors themselves are looked up. It goes in parts, which bounds their memory."""
        offset, apart = self._offsets.randrange(PERIOD), not self.rules.elementwise
        factors, at_once = eps * self.noise.by_key(offset) + 1, _AT_ONCE_ON_THE_HOST if self.xp is np else _AT_ONCE
        flat, found = stack.reshape(len(stack), -1), into.reshape(len(into), -1)
        for first in range(0, flat.shape[1], at_once):
            part = slice(first, first + at_once)
            keys = keys_of(self.xp, flat[0, part], self.rules.precision.compute, apart, first)
            self.xp.multiply(flat[:, part], self.backend.look_up(factors, keys), out=found[:, part])
        return into


def finite_part(xp: Any, stack: Stack) -> Stack:
    """With zeros for NaN and the infinities."""
    return xp.where(xp.isfinite(stack), stack, 0)
