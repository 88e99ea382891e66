"""Builds the models and inputs of a problem file, as KernelBench does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from checks.frameworks.torch.function import TorchFunction
from checks.frameworks.torch.private import Dropout, load_dynamo, op_names, pytree

_MOVE = 1 / 4  # far more than any rounding, and little enough to keep a model's numbers in their range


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


def state_of_pytorch() -> list[Any]:
    """Its settings that change numbers, and the functions that a solution could replace."""
    layers = [kind for kind in vars(torch.nn).values() if isinstance(kind, type)]
    return [
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.enabled,
        [own.fp32_precision for own in (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn)],
        [id(getattr(torch, name, None)) for name in dir(torch.Tensor) if not name.startswith("_")],
        [{name: id(x) for name, x in vars(own).items()} for own in (torch.nn.functional, torch.Tensor)],
        [id(getattr(kind, "forward", None)) for kind in layers],
    ]


def registered_ops() -> set[str]:
    """Their names. A second library of the same name could not be loaded."""
    load_dynamo()  # a first check would do so, and that registers some
    return set(op_names())


def running_statistics(model: Any) -> list[torch.Tensor]:
    buffers = model.named_buffers() if isinstance(model, torch.nn.Module) else []
    return [x for name, x in buffers if name.rpartition(".")[2].startswith("running_")]


def parameters(model: Any) -> list[torch.Tensor]:
    return list(model.parameters()) if isinstance(model, torch.nn.Module) else []


@torch.no_grad()
def move_from_the_start(model: Any, solution: Any) -> None:
    """Gives their parameters and running statistics other values. A fresh layer often does nothing at all.

    Each new number follows from the old one alone, so the two stay alike however each names and lays out its arrays.
    """
    statistics = [x.clone() for x in running_statistics(model)]
    moved: dict[int, torch.Tensor] = {}
    for module in (one for one in (model, solution) if isinstance(one, torch.nn.Module)):
        alike = [x for x in module.buffers() if any(torch.equal(x.flatten().to(y), y.flatten()) for y in statistics)]
        moved |= {id(x): x for x in (*module.parameters(), *alike) if x.is_floating_point()}
    for x in moved.values():
        x.copy_(torch.where(x == 0, _MOVE, x * (1 + _MOVE)))
