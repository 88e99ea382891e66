"""Whether the masks that a kernel draws are random: their rate, and the independence of calls, rows and columns.

If they are, each count below is binomial, so its limits are exact. A test that makes many comparisons shares its
chance of a false alarm among them.
"""

import math
from collections.abc import Iterator

import numpy as np

from checks.core.result import Observation
from checks.core.words import Kind, Verdict

# Of one test. The rate is tested on every result, a few thousand times in a run, so all stay below 1e-6 together.
FALSE_ALARMS = 1e-10
_LONGEST_ROW = 1024  # a mask with one axis is folded into such rows, and longer ones are compared by their starts
_MOST_ROWS = 2048  # that are compared with each other
_MOST_CALLS = 8  # that are compared with the next one at every shift


def _is_unlikely(counts: np.ndarray, total: int, chance: float) -> bool:
    """Whether any of these counts of successes, each in `total` trials, is."""
    if not counts.size or not total:
        return False
    from scipy.stats import binom  # it takes half a second to import

    below, above = binom.cdf(counts.min(), total, chance), binom.sf(counts.max() - 1, total, chance)
    return bool(2 * counts.size * min(below, above) < FALSE_ALARMS)


def _fault(message: str) -> Observation:
    return Observation(Verdict.FAIL, Kind.NOT_RANDOM, message)


def of_the_rate(kept: int, total: int, drop_rate: float) -> Observation | None:
    if not _is_unlikely(np.array([kept]), total, 1 - drop_rate):
        return None
    return _fault(f"It keeps {kept / total:.2%} of {total:,} elements, where {1 - drop_rate:.2%} is due.")


def _agreements(rows: np.ndarray) -> np.ndarray:
    """For each pair of rows, in how many places they agree."""
    signs = np.where(rows, 1, -1).astype("float32")
    return ((signs @ signs.T)[np.triu_indices(len(rows), 1)] + rows.shape[1]) // 2


def _at_every_shift(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    a, b = (np.fft.rfft(np.where(mask.ravel(), 1.0, -1.0)) for mask in (first, second))
    return np.round((np.fft.irfft(a * b.conj(), first.size) + first.size) / 2)


def _comparisons(masks: np.ndarray, keep_rate: float) -> Iterator[tuple[str, np.ndarray, int, float]]:
    """What it would mean, the counts, of how many trials each is, and the chance of a success."""
    agree = keep_rate**2 + (1 - keep_rate) ** 2
    shifts = [_at_every_shift(*pair) for pair in zip(masks[:_MOST_CALLS], masks[1:], strict=False)]
    yield "The masks of two calls are not independent: they agree in", np.array(shifts), masks[0].size, agree
    width = masks.shape[-1] if masks.ndim > 2 else math.gcd(masks[0].size, _LONGEST_ROW)
    rows = masks.reshape(-1, width)
    yield "The masks of two rows are not independent: they agree in", _agreements(rows[:_MOST_ROWS]), width, agree
    columns = rows[:, :_LONGEST_ROW].T
    yield "The masks of two columns are not independent: they agree in", _agreements(columns), len(rows), agree
    yield "The rate is not the same in every column: one keeps", rows.sum(0), len(rows), keep_rate
    yield "The rate is not the same in every row: one keeps", rows.sum(1), width, keep_rate
    yield "It keeps", np.array([masks.sum()]), masks.size, keep_rate


def observe(masks: np.ndarray, drop_rate: float) -> Observation:
    """`masks` has one for each call, in which True keeps.

    One fault upsets several counts. The one that is farthest from its due, in deviations, names it.
    """
    faults = []
    for meaning, counts, total, chance in _comparisons(masks, 1 - drop_rate):
        if _is_unlikely(counts, total, chance):
            oddest = counts.flat[abs(counts - chance * total).argmax()] / total
            message = f"{meaning} {oddest:.1%} of {total:,} places, where chance gives {chance:.1%}."
            faults.append((abs(oddest - chance) * math.sqrt(total / (chance * (1 - chance) or 1)), message))
    if not faults:
        return Observation(Verdict.PASS, elements=masks.size)
    return _fault(max(faults)[1])
