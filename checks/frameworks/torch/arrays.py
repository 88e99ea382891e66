"""Tensors on one device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from checks.core.devices import missing, split
from checks.core.layouts import AnyLayout, Storage, Strides
from checks.frameworks.arrays import Arrays
from checks.frameworks.torch import tensors
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.tensors import to_torch


class TorchArrays(Arrays):
    index_dtype = "int64"
    xp = torch
    place_of = staticmethod(tensors.place_of)
    from_jax = staticmethod(tensors.from_jax)
    to_jax = staticmethod(tensors.to_jax)

    @staticmethod
    def find_device(device: str) -> torch.device:
        kind, index = split(device)
        found = torch.cuda.device_count() if kind == "gpu" else 1
        if index >= found:
            raise missing(device, "PyTorch", found, "With an NVIDIA driver, install a CUDA build of torch")
        return torch.device("cuda", index) if kind == "gpu" else torch.device("cpu")

    @staticmethod
    def gpu_name(device: str) -> str:
        return torch.cuda.get_device_name(split(device)[1])

    def free_gpu_memory(self) -> float:
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        return torch.cuda.mem_get_info(self._device)[0] + cached

    def put(self, x: np.ndarray) -> Any:
        with torch.inference_mode(False):
            return to_torch(x, self._device)

    def view(self, buffer: Any, storage: Storage) -> Any:
        return buffer.as_strided(storage.shape, storage.strides, storage.offset).detach()

    def empty(self, length: int, dtype: np.dtype) -> Any:
        return torch.empty(length, dtype=getattr(torch, dtype.name), device=self._device)

    @staticmethod
    def layout_of(x: Any) -> AnyLayout:
        return Strides.of(tuple(x.shape), x.stride(), x.storage_offset())

    @staticmethod
    def copy_of_an_example(x: Any) -> Any:
        with torch.inference_mode(False):
            return x.detach().clone().requires_grad_(x.requires_grad)

    def refill(self, own: Any, x: Any) -> None:
        """Through `data`, as a captured graph or another library would write: the version counter does not tell."""
        own.data.copy_(self.from_jax(x) if self._is_here(x) else self.put(np.asarray(x)))

    def copy(self, own: Any) -> Any:
        return own.detach().clone()

    def as_rows(self, arrays: Sequence[Any]) -> tuple[Any, Any]:
        return torch, torch.stack([TORCH.wide(x).flatten().to(arrays[0].device) for x in arrays])

    def has_same_bits(self, a: Any, b: Any) -> bool:
        return a.device == b.device and torch.equal(tensors.bits_of(a), tensors.bits_of(b))
