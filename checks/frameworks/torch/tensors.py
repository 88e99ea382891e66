"""Between PyTorch's tensors and the arrays of NumPy and JAX."""

import functools
from typing import Any

import jax
import numpy as np
import torch

from checks.core.devices import device_name


def is_floating_tensor(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


@functools.cache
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


def from_jax(x: Any) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_dlpack(x.block_until_ready())


def to_jax(y: torch.Tensor) -> Any:
    """PyTorch exports a tensor only while its device is the current one, and without its lazy signs."""
    with torch.cuda.device_of(y):
        y = y.detach().resolve_conj().resolve_neg().contiguous()
        y = y.flatten().view(y.shape)  # JAX would take any other stride of an axis of size 1 for another layout
        if y.is_cuda:
            torch.cuda.current_stream().synchronize()
        return jax.dlpack.from_dlpack(y)


def bits_of(x: torch.Tensor) -> torch.Tensor:
    x = x.detach().resolve_conj().resolve_neg()
    x = torch.view_as_real(x) if x.is_complex() else x
    return x.view(getattr(torch, f"int{8 * x.itemsize}")) if x.is_floating_point() else x


def place_of(x: torch.Tensor) -> str:
    return device_name("gpu" if x.is_cuda else x.device.type, x.device.index)
