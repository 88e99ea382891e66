"""Tensors: which are plain, and how they get to and from the arrays of NumPy and JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from checks.core.case import Like
from checks.core.devices import device_name
from checks.core.formats import Format, coarsest
from checks.frameworks.torch import private


def is_floating_tensor(x: Any) -> bool:
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


@functools.cache
def _has_its_own_numbers(kind: type) -> bool:
    """Attention's `CausalBias` is a tensor in name only."""
    return issubclass(kind, torch.Tensor) and not private.is_a_wrapper(kind) and kind.__name__ != "CausalBias"


def is_plain(x: Any) -> bool:
    """Whether it is a dense tensor that has its numbers in memory of its own."""
    return _has_its_own_numbers(x.__class__) and x.layout == torch.strided and not (x.is_meta or x.is_nested)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The plain ones."""
    if isinstance(tree, dict):
        return tensors_in(list(tree.values()))
    if isinstance(tree, list | tuple):
        return [x for part in tree for x in tensors_in(part)]
    return [tree] if is_plain(tree) else []


def each_changed(x: Any, change: Callable[[Any], Any]) -> Any:
    """One argument of an op, in which lists are the only containers."""
    return [each_changed(part, change) for part in x] if isinstance(x, list | tuple) else change(x)


def mapped(args: Any, kwargs: Any, change: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
    return each_changed(args, change), {name: each_changed(x, change) for name, x in kwargs.items()}


def like_of(x: torch.Tensor) -> Like:
    return Like(tuple(x.shape), x.dtype)


def format_of(tensors: Sequence[torch.Tensor]) -> Format | None:
    return coarsest(Format.of(x.dtype) for x in tensors if is_floating_tensor(x))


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
