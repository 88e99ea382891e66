"""The noise of the screen's draw. It is one fixed table, so that the same call always gets the same estimate."""

import math

import numpy as np

from checks.frameworks.backend import Backend
from checks.program.step import Stack

MEAN_NOISE = 0.75  # its mean size
# The noise goes round in steps of the golden ratio, which two Fibonacci numbers give. Then neighbours never move alike.
_PERIOD, _TURN = 28657, 17711
_STRIDE = 1012  # by which the noise moves on at each step. That is 0.45 of a round, so near steps never move alike.


def _noise_of(turns: np.ndarray) -> np.ndarray:
    """A number between ½ and 1 in size, for each number of turns. No two or three that are near each other cancel."""
    return (1 + turns % 1) * np.where(turns * math.e % 1 < 0.5, -0.5, 0.5)


_NOISE = _noise_of(np.arange(2 * _PERIOD) * (_TURN / _PERIOD))


class FixedNoise:
    """It moves on in the table at each use. Another `seed` begins elsewhere, and goes by other strides."""

    def __init__(self, backend: Backend, seed: int) -> None:
        self._backend, self._xp = backend, backend.xp
        self._offset, self._stride = seed * _PERIOD // 3, _STRIDE + seed

    def added(self, stack: Stack, nudge: float, is_spare: bool = False) -> Stack:
        """Times 1 + nudge · noise, where it lies if it `is_spare`. The parts of a complex number move separately."""
        xp, size = self._xp, math.prod(stack.shape)
        if xp.iscomplexobj(stack):
            return self._backend.join(self.added(stack.real, nudge), self.added(stack.imag, nudge))
        offset = self._offset = (self._offset + self._stride) % _PERIOD
        if self._backend.traces and size <= _PERIOD:
            return stack * (1 + nudge * _NOISE[offset : offset + size].reshape(stack.shape))
        if self._backend.traces and max(stack.shape[-1], size // stack.shape[-1]) <= _PERIOD:
            columns, rows = (_NOISE[offset : offset + n] for n in (stack.shape[-1], size // stack.shape[-1]))
            return stack * (1 + nudge * columns) * (1 + nudge / 4 * rows.reshape(*stack.shape[:-1], 1))
        if self._backend.traces:
            return stack * xp.resize(1 + nudge * _NOISE[offset : offset + _PERIOD], stack.shape)
        factors = self._backend.share(1 + nudge * _NOISE[offset : offset + min(size, _PERIOD)])
        if size <= _PERIOD:
            return stack * factors.reshape(stack.shape)
        flat = stack.reshape(-1)
        found = flat if is_spare else xp.empty(size, dtype=stack.dtype, device=stack.device)
        end = size - size % _PERIOD
        xp.multiply(flat[:end].reshape(-1, _PERIOD), factors, out=found[:end].reshape(-1, _PERIOD))
        xp.multiply(flat[end:], factors[: size - end], out=found[end:])
        return found.reshape(stack.shape)
