"""NumPy functions. They have values only."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.cases.case import Case
from checks.cases.layouts import lay_out
from checks.errors import Unsupported, UsageError
from checks.subjects.base import Outcome, Subject, flatten


def place_of(x: Any) -> str:
    return "cpu"


class NumpySubject(Subject):
    kinds = ("cpu",)

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        super().__init__(function, device)
        if device != "cpu":
            raise UsageError(f"NumPy cannot run on {device}. Use the device cpu, or the framework cupy.")

    def run(self, case: Case, quantity: str) -> Outcome:
        if quantity != "value":
            raise Unsupported("NumPy has no derivatives")
        stored = list(map(lay_out, case.arrays, case.layouts or ["dense"] * len(case.arrays)))
        buffers = [storage.buffer.copy() for storage in stored]
        result = self.value([s.view(buffer) for s, buffer in zip(stored, buffers, strict=True)])
        outputs = flatten(result, lambda y: isinstance(y, np.ndarray | np.generic | float | int))
        overwritten = [i for i, storage in enumerate(stored) if storage.differs_from(buffers[i])]
        return Outcome([np.array(y) for y in outputs], ["cpu"], overwritten)

    def value(self, arrays: Sequence[Any]) -> Any:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return self.function(*arrays)
