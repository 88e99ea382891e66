"""The adapter for NumPy functions."""

from typing import Any

import numpy as np

from checks.core.case import Operands
from checks.core.errors import UsageError
from checks.core.layouts import AnyLayout, Storage, Strides
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function, flatten


class NumpyFunction(Function):
    library = "NumPy"
    device_kinds = ("cpu",)
    differentiable = False

    @staticmethod
    def find_device(device: str) -> Any:
        if device != "cpu":
            raise UsageError(f"NumPy cannot run on {device}. Use the device cpu, or the framework cupy.")

    @staticmethod
    def place_of(x: Any) -> str:
        return "cpu"

    def put(self, x: np.ndarray) -> Any:
        return x.copy()

    @staticmethod
    def layout_of(x: Any) -> AnyLayout:
        return Strides.of(x.shape, tuple(n // x.itemsize for n in x.strides), 0)

    def view(self, buffer: Any, storage: Storage) -> Any:
        return storage.view(buffer)

    def empty(self, length: int, dtype: np.dtype) -> Any:
        return np.empty(length, dtype)

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        return Evaluation([np.asarray(y) for y in self._results(operands.arrays, _arrays_of)])


def _arrays_of(result: Any) -> list[Any]:
    return flatten(result, lambda y: isinstance(y, np.ndarray | np.generic | float | int))
