"""The rounding model in PyTorch's own arrays, for a PyTorch reference. Nothing is compiled, at any size."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from checks.core.formats import Format
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.torch.numbers import TorchNumbers
from checks.frameworks.torch.tensors import from_jax, to_jax, to_torch, wide_dtype


class _AsInNumpy:
    """The few functions that the rounding model needs, under NumPy's names."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    iscomplexobj = staticmethod(torch.is_complex)

    def arange(self, length: int) -> torch.Tensor:
        return torch.arange(length, device=self.device)

    @staticmethod
    def astype(x: torch.Tensor, dtype: str) -> torch.Tensor:
        return x.to(getattr(torch, dtype))

    @staticmethod
    def minimum(x: torch.Tensor, most: float) -> torch.Tensor:
        return x.clamp(max=most)

    @staticmethod
    def expand_dims(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        for axis in sorted(axes):
            x = x.unsqueeze(axis)
        return x


class TorchBackend(TorchNumbers, Backend):
    """It takes the arrays of the backend `judge`, and hands its results over to that one."""

    def __init__(self, device: torch.device, judge: Backend) -> None:
        self.device, self.xp, self._judge = device, _AsInNumpy(device), judge

    @property
    def is_in_host_memory(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    def put(self, x: Any) -> Any:
        """It may share the memory of a JAX array."""
        if isinstance(x, jax.Array):
            x = from_jax(x)
        return x.to(self.device) if torch.is_tensor(x) else to_torch(np.asarray(x), self.device)

    def share(self, x: Any) -> Any:
        return torch.from_numpy(x) if self.is_in_host_memory and isinstance(x, np.ndarray) else self.put(x)

    def widen(self, x: Any) -> Any:
        x = self.put(x)
        return x.to(wide_dtype(x.dtype))

    constant = widen

    def hand_over(self, x: Any) -> Any:
        if self._judge is HOST:
            return x.detach().resolve_conj().resolve_neg().cpu().numpy()
        with self._judge.scope():
            return self._judge.put(to_jax(x))

    def round(self, x: Any, format: Format) -> Any:
        if x.is_complex():
            return self.join(self.round(x.real, format), self.round(x.imag, format))
        return x.to(getattr(torch, format.name)).to(x.dtype)

    def join(self, real: Any, imag: Any) -> Any:
        return torch.complex(*torch.broadcast_tensors(real, imag))

    def look_up(self, table: Any, positions: Any) -> Any:
        return table.index_select(1, positions.reshape(-1)).reshape(len(table), *positions.shape)

    def moved(self, stack: Any, u: Any, eps: float, size: Any | None) -> Any:
        if size is not None:
            return stack + size * u
        factors = (eps * u).add_(1)
        return factors.mul_(stack) if factors.shape[1:] == stack.shape[1:] else stack * factors

    def concatenated(
        self, total: int, function: Callable[[Any, int], list[Any]], at_once: int, threads: int
    ) -> list[Any]:
        """Each group is copied into its place at once, so that no layer is in memory twice."""
        if at_once >= total:
            return function(0, total)
        whole: list[Any] = []
        for first in range(0, total, at_once):
            group = function(first, min(at_once, total - first))
            whole = whole or [y.new_empty((total, *y.shape[1:])) for y in group]
            for layers, y in zip(whole, group, strict=True):
                layers[first : first + len(y)] = y
        return whole
