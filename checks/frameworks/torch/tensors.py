"""Between PyTorch's tensors and NumPy's arrays."""

from typing import Any

import numpy as np
import torch

from checks.core.devices import device_name


def is_floating_tensor(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def to_torch(x: np.ndarray, device: Any) -> torch.Tensor:
    """A copy."""
    name = x.dtype.name
    if name == "bfloat16" or name.startswith("float8"):  # NumPy cannot hand these over, but their bits it can
        bits = np.array(x, order="C").view(f"int{8 * x.itemsize}")
        return torch.from_numpy(bits).view(getattr(torch, name)).to(device)
    return torch.from_numpy(np.array(x, order="C")).to(device)


def bits_of(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view(getattr(torch, f"int{8 * x.itemsize}")) if x.is_floating_point() else x


def place_of(x: torch.Tensor) -> str:
    return device_name("gpu" if x.is_cuda else x.device.type, x.device.index)
