"""Builds the models and inputs of a problem file, as KernelBench does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from checks.frameworks.torch.function import TorchFunction
from checks.frameworks.torch.private import Dropout, pytree


def _made(make: Callable[[], Any], device: str, seed: int) -> Any:
    """On the device itself, since a CPU takes many seconds to draw a billion numbers."""
    own = TorchFunction.find_device(device)
    torch.manual_seed(seed)
    with own:
        made = make()
    return pytree.tree_map_only((torch.Tensor, torch.nn.Module), lambda x: x.to(own), made)


def model(kind: Callable[..., Any], settings: Callable[[], Sequence[Any]], device: str, seed: int) -> Any:
    """With one seed for both, a model and its solution draw the same parameters."""
    return _made(lambda: kind(*settings()), device, seed)


def drops_out(model: Any) -> bool:
    parts = model.modules() if isinstance(model, torch.nn.Module) else []
    return any(isinstance(part, Dropout) and part.p > 0 for part in parts)


def inputs(make: Callable[[], Sequence[Any]], device: str, seed: int) -> list[Any]:
    return list(_made(make, device, seed))
