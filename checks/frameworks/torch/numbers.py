"""The few things that are done to a model's tensors where they lie."""

import cmath
import math
from typing import Any

import numpy as np
import torch

from checks.frameworks.numbers import Numbers
from checks.frameworks.torch import private
from checks.frameworks.torch.tensors import is_floating_tensor, numpy_dtype, to_torch, wide_dtype
from refops.toolkit import to_numpy

_AT_ONCE_ON_A_GPU = 2**24  # elements: enough to keep it busy, and an eighth of a gigabyte in float64


def _computable(x: torch.Tensor) -> torch.Tensor:
    """The float8 types only store numbers."""
    return x.float() if x.is_floating_point() and x.itemsize == 1 else x


class TorchNumbers(Numbers):
    xp = torch

    def adopt(self, x: Any, beside: Any) -> Any:
        return x.to(beside.device) if torch.is_tensor(x) else to_torch(to_numpy(x), beside.device)

    def dtype_of(self, x: Any) -> np.dtype:
        return numpy_dtype(x.dtype)

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.to(getattr(torch, np.dtype(dtype).name))

    def wide(self, x: Any) -> Any:
        return x.detach().to(wide_dtype(x.dtype) if is_floating_tensor(x) else torch.float64)

    def is_finite(self, x: Any) -> bool:
        """These tests need no memory. On the CPU a sum is the quickest, though it may overflow by itself."""
        if not is_floating_tensor(x) or private.is_all_zeros(x) or not x.numel():
            return True
        x = _computable(x)
        if x.is_cuda and not x.is_complex():
            return math.isfinite(torch.linalg.vector_norm(x, math.inf).item())
        return cmath.isfinite(x.sum().item()) or bool(x.isfinite().all())

    def not_finite(self, x: Any) -> Any:
        return (_computable(x) * 0).isnan()

    def is_nan(self, x: Any) -> Any:
        return _computable(x).isnan()

    def are_equal(self, a: Any, b: Any) -> bool:
        return a.dtype == b.dtype and torch.equal(_computable(a), _computable(b))

    def count(self, where: Any) -> int:
        return int(where.count_nonzero())

    def first(self, where: Any) -> tuple[int, ...]:
        position = int(where.view(torch.uint8).argmax())
        return tuple(map(int, np.unravel_index(position, where.shape)))

    def extremes(self, x: Any) -> tuple[float, float]:
        x = _computable(x.detach().abs() if x.is_complex() else x.detach())
        if not x.numel():
            return math.inf, -math.inf
        least, largest = map(float, torch.aminmax(x))
        if math.isfinite(least) and math.isfinite(largest):
            return least, largest
        return float(x.nan_to_num(*[math.inf] * 3).min()), float(x.nan_to_num(*[-math.inf] * 3).max())

    def at_once(self, x: Any) -> int:
        return _AT_ONCE_ON_A_GPU if x.is_cuda else super().at_once(x)

    def normal(self, like: Any, seed: int) -> Any:
        generator = torch.Generator(like.device).manual_seed(seed)
        dtype = _computable(torch.empty(0, dtype=like.dtype)).dtype
        return torch.randn(like.shape, generator=generator, dtype=dtype, device=like.device).to(like.dtype)


TORCH = TorchNumbers()
