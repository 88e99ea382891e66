"""Float64 convolutions on a GPU. cuDNN's take many times as long as PyTorch's own, which are matrix products."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_FLOAT64_BYTES = 8
# PyTorch unfolds one sample of one group at a time into a matrix, with a launch of its own.
_WORTH_A_LAUNCH = 2**20  # bytes of that matrix
_MOST_OF_THE_DEVICE = 1 / 16  # of its memory


def unfolded_bytes(name: str, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> int:
    """Of that matrix: a row for each weight of a filter, and a column for each place that the filter is laid on."""
    if name == "convolution":
        x, weight, y, is_transposed = args[0], args[1], outputs[0], args[6]
    else:
        y, x, weight, is_transposed = args[0], args[1], args[2], args[7]
    places = x.shape[2:] if is_transposed else y.shape[2:]
    return _FLOAT64_BYTES * math.prod(weight.shape[1:]) * math.prod(places)


@contextlib.contextmanager
def as_products(
    name: str, args: Sequence[Any], outputs: Sequence[torch.Tensor], device: torch.device
) -> Iterator[None]:
    """Switches cuDNN off for a convolution that is large enough to gain by it, and small enough to be unfolded."""
    before = torch.backends.cudnn.enabled
    if device.type == "cuda" and name in ("convolution", "convolution_backward"):
        room = _MOST_OF_THE_DEVICE * torch.cuda.get_device_properties(device).total_memory
        if _WORTH_A_LAUNCH <= unfolded_bytes(name, args, outputs) <= room:
            torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before)
