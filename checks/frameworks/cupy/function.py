"""The adapter for CuPy functions."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import cupy
import jax
import numpy as np

from checks.core.case import Case, Operands
from checks.core.devices import device_name, missing, split
from checks.core.errors import UsageError
from checks.core.layouts import AnyLayout, Storage, Strides
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function, Outcome, flatten

_POISON = 0xFF  # in every byte: NaN in each floating format


class CupyFunction(Function):
    library = "CuPy"
    device_kinds = ("gpu",)
    differentiable = False
    can_be_poisoned = True

    @staticmethod
    def find_device(device: str) -> Any:
        kind, index = split(device)
        if kind != "gpu":
            raise UsageError(f"CuPy cannot run on {device}. Use the device gpu, or the framework numpy.")
        found = cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 0
        if index >= found:
            raise missing(device, "CuPy", found, "Check the NVIDIA driver")
        return cupy.cuda.Device(index)

    @staticmethod
    def gpu_name(device: str) -> str:
        return cupy.cuda.runtime.getDeviceProperties(split(device)[1])["name"].decode()

    @staticmethod
    def place_of(x: Any) -> str:
        return device_name("gpu", x.device.id) if isinstance(x, cupy.ndarray) else "cpu"

    def free_gpu_memory(self) -> float:
        return self._device.mem_info[0]

    def put(self, x: np.ndarray) -> Any:
        with self._device:
            return cupy.asarray(x)

    @staticmethod
    def layout_of(x: Any) -> AnyLayout:
        return Strides.of(x.shape, tuple(n // x.itemsize for n in x.strides), 0)

    def view(self, buffer: Any, storage: Storage) -> Any:
        strides = tuple(n * buffer.itemsize for n in storage.strides)
        return cupy.ndarray(storage.shape, buffer.dtype, buffer.data + storage.offset * buffer.itemsize, strides)

    def empty(self, length: int, dtype: np.dtype) -> Any:
        with self._device:
            return cupy.empty(length, dtype)

    def copy(self, own: Any) -> Any:
        return own.copy()

    def has_same_bits(self, a: Any, b: Any) -> bool:
        return bool(cupy.array_equal(*(cupy.ascontiguousarray(x).view("uint8") for x in (a, b))))

    def run_poisoned(self, case: Case, quantity: Quantity) -> Outcome:
        allocate = cupy.cuda.get_allocator()

        def poisoned(size: int) -> Any:
            memory = allocate(size)
            memory.memset(_POISON, size)
            return memory

        with self.scope(), cupy.cuda.using_allocator(poisoned), self._with_nan_after_each_argument():
            return dataclasses.replace(self.run(case, quantity), allocations=1)

    def from_jax(self, x: Any) -> Any:
        with self._device:
            return cupy.from_dlpack(x.block_until_ready())

    @staticmethod
    def to_jax(y: Any) -> Any:
        with y.device:
            return jax.dlpack.from_dlpack(cupy.asarray(y, order="C"))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with super().scope(), self._device:
            yield

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        found = self._results(operands.arrays, _arrays_of)
        self._device.synchronize()
        return Evaluation(found)


def _arrays_of(result: Any) -> list[Any]:
    return flatten(result, lambda y: isinstance(y, cupy.ndarray | np.ndarray))
