"""Sliding windows as plain slices. No FFT or Winograd transform can then spread a NaN or cost accuracy."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from refops._arguments import per_axis, require

Size = int | tuple[int, ...]


def spatial(x: Array, rank: int) -> None:
    layout = ("[N, C, L]", "[N, C, H, W]", "[N, C, D, H, W]")[rank - 1]
    require(x.ndim == rank + 2, f"`x` must be {layout}, but has shape {x.shape}")


def windows(x: Array, kernel: tuple[int, ...], stride: Size, padding: Size, dilation: Size, fill: float) -> Array:
    """[N, C, *lengths] to [N, C, taps, *positions]."""
    rank = len(kernel)
    strides, dilations = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
    x = jnp.pad(x, [(0, 0), (0, 0), *((p, p) for p in per_axis("padding", padding, rank, 0))], constant_values=fill)
    reach = [n - (k - 1) * d for n, k, d in zip(x.shape[2:], kernel, dilations, strict=True)]
    require(min(*reach, *kernel) > 0, f"a kernel of {kernel} does not fit in `x`, which is {x.shape[2:]} with padding")
    taps = []
    for start in itertools.product(*(range(0, k * d, d) for k, d in zip(kernel, dilations, strict=True))):
        stop = [s + r for s, r in zip(start, reach, strict=True)]
        taps.append(lax.slice(x, (0, 0, *start), (*x.shape[:2], *stop), (1, 1, *strides)))
    return jnp.stack(taps, 2)


def room_for(dims: str, span: Callable[[Mapping[str, Any]], int]) -> Callable[..., dict[str, int]]:
    """Test sizes in which a window fits."""
    return lambda sizes, params: {name: max(sizes[name], span(params)) for name in dims.split()}


def largest(size: Size) -> int:
    return max(size) if isinstance(size, tuple | list) else size


def longest(rank: int) -> int:
    """Of a test's long axis. A volume has so many taps that it gets a shorter one."""
    return 263 if rank == 3 else 1031
