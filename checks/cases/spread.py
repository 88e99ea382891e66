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
_NEAR_ENOUGH = 1 / 2  # and by how much more: of the mean, and of the spread's logarithm
_OF_ROWS = (Structure.UNIT_ROWS, Structure.PROBABILITIES)


@dataclasses.dataclass(frozen=True)
class Spread:
    quantiles: np.ndarray
    structure: Structure | None

    @classmethod
    def of(cls, example: Any) -> "Spread | None":
        """None if normal numbers are like it already, or if it says nothing, as ones or a mask do."""
        if not is_floating(example) or example.dtype.kind == "c" or not example.size:
            return None
        step = example.size // _MOST_SAMPLED | 1  # odd, so that it meets every column
        sample = widen(np.asarray(example.ravel()[::step]))
        sample = np.sort(sample[np.isfinite(sample)])
        if len(np.unique(sample)) <= 2:
            return None
        slack = _NEAR_ENOUGH + _BY_CHANCE / math.sqrt(len(sample))
        if abs(sample.mean()) < slack - _NEAR_ENOUGH / 2 and abs(math.log(sample.std() or 1)) < slack:
            return None
        found = [own for own in _OF_ROWS if isinstance(example, np.ndarray) and has_structure(example, own)]
        return cls(sample, next(iter(found), None))

    def draw(self, shape: tuple[int, ...], dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
        places = np.linspace(0, 1, len(self.quantiles))
        return imposed(
            np.asarray(np.interp(rng.random(shape), places, self.quantiles)), Domain(structure=self.structure), dtype
        )
