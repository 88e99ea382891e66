"""CuPy functions and raw CUDA kernels. They have values only."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import jax
import numpy as np

from checks.cases.case import Case
from checks.cases.layouts import lay_out
from checks.devices import device_name, missing, split
from checks.errors import Unsupported, UsageError
from checks.subjects.base import Outcome, Subject, flatten


def place_of(x: Any) -> str:
    return device_name("gpu", x.device.id) if isinstance(x, cupy.ndarray) else "cpu"


class CupySubject(Subject):
    kinds = ("gpu",)

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        super().__init__(function, device)
        kind, index = split(device)
        if kind != "gpu":
            raise UsageError(f"CuPy cannot run on {device}. Use the device gpu, or the framework numpy.")
        found = cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 0
        if index >= found:
            raise missing(device, "CuPy", found, "Check the NVIDIA driver")
        self._device = cupy.cuda.Device(index)

    def run(self, case: Case, quantity: str) -> Outcome:
        if quantity != "value":
            raise Unsupported("CuPy has no derivatives")
        stored = list(map(lay_out, case.arrays, case.layouts or ["dense"] * len(case.arrays)))
        with self._device:
            buffers = [cupy.asarray(storage.buffer) for storage in stored]
            views = [
                cupy.ndarray(s.shape, buffer.dtype, buffer.data, tuple(n * buffer.itemsize for n in s.strides))
                for s, buffer in zip(stored, buffers, strict=True)
            ]
            outputs = flatten(self.value(views), lambda y: isinstance(y, cupy.ndarray | np.ndarray))
            return Outcome(
                [cupy.asnumpy(y) for y in outputs],
                list(map(place_of, outputs)),
                [i for i, storage in enumerate(stored) if storage.differs_from(buffers[i].get())],
            )

    def from_jax(self, x: Any) -> Any:
        return cupy.from_dlpack(x.block_until_ready())

    def to_jax(self, y: Any) -> Any:
        return jax.dlpack.from_dlpack(cupy.ascontiguousarray(y))

    def value(self, arrays: Sequence[Any]) -> Any:
        with self._device:
            result = self.function(*arrays)
            self._device.synchronize()
        return result
