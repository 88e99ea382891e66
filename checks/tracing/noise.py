"""The tolerance for a function with no reference: rerun it with every rounding exaggerated."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from checks.dtypes import Accuracy, is_floating, limits, narrow
from checks.functions.base import Arrays, Function
from refops._oracle import widen

_PAIRS = 3  # of opposite nudges, so that an element at the edge of a kink is tipped over by one of each pair
_MARGIN = 4
_SUMS = ("sum", "mean", "var", "std", "norm", "dot", "mm", "mv", "conv", "softmax", "attention", "_loss")


def _size(dtype: np.dtype, precision: str | None) -> float:
    accuracy = Accuracy.of([dtype], precision)
    return accuracy.eps * accuracy.limit / 2


class _Nudges:
    def __init__(self, seed: int, sign: int, precision: str | None, spreads: "Spreads | None") -> None:
        self._rng, self._sign, self._precision = np.random.default_rng(seed), sign, precision
        self._spreads = spreads

    def _nudged(self, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return narrow(widen(x) * (1 + self._sign * _size(x.dtype, self._precision) * noise), x.dtype)

    def before(self, name: str, inputs: Arrays) -> Arrays:
        """A sum's own roundings are those of its terms, each by itself."""
        if not any(word in name for word in _SUMS):
            return inputs
        return [self._nudged(x, self._rng.uniform(-1, 1, x.shape)) if is_floating(x) else x for x in inputs]

    def after(self, name: str, inputs: Arrays, outputs: Arrays) -> Arrays:
        salt = self._rng.uniform(1e5, 2e5)
        moved = [y if _is_exact(y, inputs) else self._nudged(y, _noise_of(y, salt)) for y in outputs]
        if self._spreads is not None:
            self._spreads.see(name, moved)
        return moved


def _noise_of(y: np.ndarray, salt: float) -> np.ndarray:
    """A function of the value, so that ties stay ties. Small whole and half numbers, where kinks lie, stay put."""
    size = np.abs(widen(y))
    fraction, exponent = np.frexp(np.where(np.isfinite(size), size, 0))
    return np.where((size <= 8) & (2 * size % 1 == 0), 0, np.sin(salt * (1e4 * fraction + exponent)))


def _is_exact(y: np.ndarray, inputs: Arrays) -> bool:
    """An operation that only picks from its inputs, or has none that are floating, does not round."""
    given = [np.abs(widen(x)).ravel() for x in inputs if is_floating(x)]
    if not is_floating(y) or not y.size or not given:
        return True
    sizes = np.abs(widen(y)).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
    sample = sizes[:: max(len(sizes) // 16, 1)]
    # By chance, any bfloat16 number turns up in a large enough array, so a narrow result always counts as rounded.
    return y.itemsize > 2 and bool(np.isin(sample, np.concatenate([x[np.isin(x, sample)] for x in given])).all())


class Spreads:
    """How far each recorded array moves over the draws. A draw's operations are matched to the record in order."""

    def __init__(self, names: Sequence[str], arrays: Sequence[Arrays]) -> None:
        self._names, self._arrays, self._next = list(names), arrays, 0
        self.of = [[np.zeros(y.shape) for y in each] for each in arrays]

    def rewind(self) -> None:
        self._next = 0

    def see(self, name: str, moved: Arrays) -> None:
        if name not in self._names[self._next : self._next + 4]:
            return
        at = self._names.index(name, self._next)
        self._next = at + 1
        for i, (y, new) in enumerate(zip(self._arrays[at], moved, strict=False)):
            if y.shape == new.shape:
                gap = np.abs(widen(new) * 1.0 - widen(y) * 1.0)
                self.of[at][i] = np.fmax(self.of[at][i], np.where(np.isfinite(gap), gap, 0))


def measure(
    function: Function,
    device: str,
    seed: int | None,
    precision: str | None,
    outputs: Spreads,
    inner: Spreads | None = None,
) -> None:
    for draw in range(2 * _PAIRS):
        for spreads in filter(None, (outputs, inner)):
            spreads.rewind()
        with np.errstate(all="ignore"):
            last = function.record(device, seed, _Nudges(draw // 2, (-1) ** draw, precision, inner))[-1]
            outputs.see("output", last.inputs)


def tolerance(y: np.ndarray, spread: np.ndarray, precision: str | None) -> np.ndarray:
    if not is_floating(y):
        return spread
    size = np.abs(widen(y))
    unit = spread + _size(y.dtype, precision) * np.where(np.isfinite(size), size, 0)
    flushed = limits(y.dtype)[0 if y.dtype == jnp.float16 else 1]
    return (
        _MARGIN
        * (unit + (unit.mean(-1, keepdims=True) if unit.ndim and unit.size else 0))
        / (1 if y.itemsize > 2 else 2)
        + flushed
    )


def apart(a: np.ndarray, b: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """The distance in multiples of the tolerance; infinite where only one of the two is NaN or infinite."""
    with np.errstate(all="ignore"):
        a, b = widen(a) * 1.0, widen(b) * 1.0
        distance = np.minimum(np.abs(a - b) / allowed, 1e300)
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return np.where(same, 0, np.where(np.isfinite(a) & np.isfinite(b), distance, np.inf))
