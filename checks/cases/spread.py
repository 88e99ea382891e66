"""Random numbers that are spread as an example's are. Noise would make a gate explode, or a weight drown its input."""

import dataclasses
import math
from typing import Any

import numpy as np

from checks.cases.domains import has_structure, imposed
from checks.core.domains import Domain, Structure
from checks.core.formats import is_floating
from refops.toolkit import widen

_MOST_SAMPLED = 2**12  # elements of an example, which give its quantiles closely enough
_BY_CHANCE = 3  # standard errors by which the mean of normal numbers may miss 0, and their spread 1
_MEAN, _LOG_OF_THE_SPREAD = 1 / 4, 1 / 2  # and by how much more they may, and still be near enough
_FEWEST_OF_ONE_SIGN = 8  # so many normal numbers share their sign less than 1 time in 100
_MOST_COEFFICIENTS, _JITTER = 4, 0.02  # of a recursive filter, and the share by which each is moved
_OF_ROWS = (Structure.UNIT_ROWS, Structure.PROBABILITIES)


@dataclasses.dataclass(frozen=True)
class Spread:
    sample: np.ndarray  # in order. Of a few coefficients, it is the example itself.
    domain: Domain  # hard values stay inside it
    is_coefficients: bool = False

    @classmethod
    def of(cls, example: Any, is_recurrent: bool) -> "Spread | None":
        """None if normal numbers are like it already, or if it says nothing, as ones or a mask do.

        A recurrence is stable only for some gates and coefficients, so its examples are followed more closely.
        """
        if not is_floating(example) or example.dtype.kind == "c" or not example.size:
            return None
        step = example.size // _MOST_SAMPLED | 1  # odd, so that it meets every column
        given = widen(np.asarray(example.ravel()[::step]))
        sample = np.sort(given[np.isfinite(given)])
        if is_recurrent and example.ndim == 1 and 1 < len(sample) == len(given) <= _MOST_COEFFICIENTS:
            return cls(given, Domain(), is_coefficients=True)
        if len(np.unique(sample)) <= 2:
            return None
        slack = _BY_CHANCE / math.sqrt(len(sample))
        has_one_sign = len(sample) >= _FEWEST_OF_ONE_SIGN and sample[0] * sample[-1] >= 0
        is_centred = abs(sample.mean()) < _MEAN + slack and not has_one_sign
        if is_centred and abs(math.log(sample.std() or 1)) < _LOG_OF_THE_SPREAD + slack:
            return None
        structures = [own for own in _OF_ROWS if isinstance(example, np.ndarray) and has_structure(example, own)]
        most = 1 if is_recurrent and sample[0] >= 0 and sample[-1] <= 1 else math.inf
        low, high = 0 if sample[0] >= 0 else -math.inf, 0 if sample[-1] <= 0 else most
        return cls(sample, Domain(low, high, next(iter(structures), None)))

    def draw(self, shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
        if self.is_coefficients:
            return np.resize(self.sample, shape) * rng.uniform(1 - _JITTER, 1 + _JITTER, shape)
        found = np.interp(rng.random(shape), np.linspace(0, 1, len(self.sample)), self.sample)
        return imposed(np.asarray(found), self.domain, dtype)

    def kept(self, x: np.ndarray, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
        """Hard values, with the sign and the structure that all the example's have. NaN and infinities stay."""
        if self.is_coefficients:
            return np.where(np.isfinite(x), self.draw(x.shape, dtype, rng), x)
        return np.where(np.isfinite(x), imposed(np.nan_to_num(x, posinf=0, neginf=0), self.domain, dtype), x)
