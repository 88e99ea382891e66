"""The fixed numbers u by which the draws move each rounded result."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import FLOAT64, Format, Precision
from checks.frameworks.backend import HOST, Backend

DRAWS = 8
PERIOD = 32749  # of the noise along an array. A prime, so that it does not line up with rows.
_KEY_BITS = 4  # numbers within 1/16 of a step of a half type share their noise
_KEYS = 2**14  # after so many, the keys repeat
_POSITIONS = 16381  # the prime below that
_LAST_PLACES = 2**10  # of float64, by which a computed 1 may miss 1
_OFF_CENTRE = 0.47  # no exact product lies on the border between two keys, where host and device might part


class Noise(NamedTuple):
    """One layer for the truth, which is zero, and one for each draw."""

    u: Any  # [layer, 2 · PERIOD]
    rounds_constants: Any  # [layer]: such a draw adds no noise, but rounds the function's constants to the dtype

    @property
    def draws(self) -> int:
        return len(self.u) - 1

    def rounding_layer(self, rank: int) -> Any:
        """`rounds_constants`, shaped to broadcast against a stack with so many axes."""
        return self.rounds_constants.reshape(-1, *[1] * (rank - 1))

    def on(self, backend: Backend) -> "Noise":
        return self if backend.traces else Noise(*map(backend.share, self))

    def some(self, backend: Backend, first: Any, count: int) -> "Noise":
        """`count` of the draws."""
        if count == self.draws:
            return self
        if not backend.traces:  # a GPU would wait for a list of layers to arrive
            return Noise(*(backend.xp.concatenate([x[:1], x[first + 1 : first + count + 1]]) for x in self))
        layers = backend.xp.concatenate([np.zeros(1, int), first + np.arange(1, count + 1)])
        return Noise(*(backend.xp.asarray(x)[layers] for x in self))

    def by_position(self, backend: Backend, offset: Any, shape: tuple[int, ...]) -> Any:
        size = math.prod(shape)
        if backend.traces:
            return backend.look_up(self.u, (offset + backend.xp.arange(size, dtype="uint32").reshape(shape)) % PERIOD)
        window = self.u[:, offset : offset + min(size, PERIOD)]
        if size > PERIOD:
            window = backend.xp.tile(window, (math.ceil(size / PERIOD),))[:, :size]
        return window.reshape(len(window), *shape)

    def scaled_by_position(self, backend: Backend, offset: int, stack: Any, eps: float, into: Any) -> Any:
        """stack · (1 + eps · u) for a long array, in one pass over it: its u is never written out."""
        xp, flat, found = backend.xp, stack.reshape(len(stack), -1), into.reshape(len(into), -1)
        factors = eps * self.u[:, offset : offset + PERIOD] + 1
        if xp is np:  # with a third axis, NumPy would copy the operands into buffers, and take five times as long
            for first in range(0, flat.shape[1], PERIOD):
                part = flat[:, first : first + PERIOD]
                np.multiply(part, factors[:, : part.shape[1]], out=found[:, first : first + PERIOD])
            return into
        periods, rest = divmod(flat.shape[1], PERIOD)
        end = periods * PERIOD
        xp.multiply(
            flat[:, :end].reshape(-1, periods, PERIOD),
            factors[:, None],
            out=found[:, :end].reshape(-1, periods, PERIOD),
        )
        xp.multiply(flat[:, end:], factors[:, :rest], out=found[:, end:])
        return into

    def by_key(self, offset: int) -> Any:
        """A table of u for each of the keys."""
        return self.u[:, offset : offset + _KEYS]


def keys_of(xp: Any, truth: Any, format: Format, apart: bool, first: int = 0) -> Any:
    """Equal numbers round alike, so their errors do not average out. They get one key, and so do very close ones.

    A number that the format holds, such as 1, has no error of its own to share. With `apart`, it goes by position,
    counted from `first`.
    """
    dropped = FLOAT64.fraction_bits - format.fraction_bits - _KEY_BITS
    bits = abs(truth).view(xp.int64)
    keys = (bits + int(_OFF_CENTRE * 2**dropped)) >> dropped
    if apart:
        is_held = (bits + _LAST_PLACES) & (2 ** (dropped + _KEY_BITS) - 1) < 2 * _LAST_PLACES
        if xp is not np or is_held.any():
            positions = first + xp.arange(math.prod(truth.shape)).reshape(truth.shape)
            keys = xp.where(is_held, (keys + positions) % _POSITIONS, keys)
    return keys & (_KEYS - 1)


@functools.cache
def _uniform(seed: int) -> np.ndarray:
    """Each position's largest |u| is the average one."""
    u = np.random.default_rng(seed).uniform(-1, 1, (DRAWS, PERIOD))
    return np.tile(u * DRAWS / (DRAWS + 1) / np.abs(u).max(0), 2)


@functools.cache
def _on(backend: Backend, gain: float, seed: int, with_constants: bool) -> Noise:
    silent = np.zeros((1, 2 * PERIOD))
    layers = [silent, gain * _uniform(seed)]
    if with_constants:
        layers.append(silent)
    rounds_constants = np.arange(sum(map(len, layers))) > DRAWS
    return Noise(backend.put(np.concatenate(layers)), backend.put(rounds_constants))


def noise_for(precision: Precision, backend: Backend = HOST, gain: float = 1, seed: int = 0) -> Noise:
    return _on(backend, gain, seed, precision.has_statistics)
