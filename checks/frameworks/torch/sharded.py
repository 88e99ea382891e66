"""What refops needs of PyTorch's engines for several ranks: DTensor, DDP and FSDP2.

None of them is imported here, as that takes a second. A class that nobody has imported has no instances.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from checks.frameworks.torch import private, state

_BYPASSED = "_is_bypassed_by_refops"  # an attribute of an engine, for as long as that is so


def _is_a(x: Any, module: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(module), name, ()))


def is_dtensor(x: Any) -> bool:
    return _is_a(x, "torch.distributed.tensor", "DTensor")


def is_distributed(x: Any) -> bool:
    """Whether it is a DTensor, or the result of a collective that may still be under way."""
    return is_dtensor(x) or _is_a(x, *private.PENDING_RESULT)


def is_fsdp(module: Any) -> bool:
    """One that is bypassed does not count."""
    return _is_a(module, "torch.distributed.fsdp", "FSDPModule") and _BYPASSED not in vars(module)


def averages(module: Any) -> bool:
    """Whether it takes the mean of the ranks' gradients."""
    return (isinstance(module, DistributedDataParallel) and _BYPASSED not in vars(module)) or is_fsdp(module)


def local(x: Any) -> Any:
    """The plain tensor that holds this rank's numbers. Anything that is not distributed stays as it is."""
    while is_distributed(x):
        x = private.shard_of(x) if is_dtensor(x) else x.trigger_wait()
    return x


def whole(x: Any) -> Any:
    """As a plain tensor, without a history. For a DTensor, all ranks of its mesh must ask."""
    return local(x.detach().full_tensor() if is_dtensor(x) else x.detach())


def plain(y: Any) -> Any:
    """Like `whole`, but autograd follows it. Anything that is not distributed stays as it is."""
    y = y.full_tensor() if is_dtensor(y) else y
    return y.clone() if is_distributed(y) else y


def like(x: torch.Tensor, original: Any) -> Any:
    """A whole tensor as a stand-in for another, which may be a DTensor."""
    return laid_out(x, original.device_mesh, original.placements) if is_dtensor(original) else x


def block_of(x: Any) -> tuple[slice, ...] | None:
    """The part of a DTensor that this rank holds."""
    if not is_dtensor(x):
        return None
    return tuple(slice(start, start + length) for length, start in zip(*private.shard_place(x), strict=True))


def laid_out(x: torch.Tensor, mesh: Any, placements: Iterable[Any]) -> Any:
    """A DTensor of a tensor that every rank has whole."""
    tensor = sys.modules["torch.distributed.tensor"]
    return tensor.DTensor.from_local(x, mesh, [tensor.Replicate()] * mesh.ndim).redistribute(mesh, list(placements))


def as_cotangent_of(y: Any, x: torch.Tensor) -> Any:
    """Each share of a sum has the whole sum's cotangent."""
    if not is_dtensor(y):
        return x
    replicate = sys.modules["torch.distributed.tensor"].Replicate()
    return laid_out(x, y.device_mesh, [replicate if one.is_partial() else one for one in y.placements])


def reshard(modules: Iterable[torch.nn.Module]) -> None:
    """After a forward pass, FSDP leaves whole parameters in some modules. Gradients arrive at the sharded ones."""
    for module in filter(is_fsdp, modules):
        module.reshard()  # type: ignore[operator]


def bypass(engine: Any) -> None:
    """Makes a module of DDP or FSDP a plain one, until its attributes are put back. Tensor parallelism stays."""
    vars(engine)[_BYPASSED] = True
    if isinstance(engine, DistributedDataParallel):
        vars(engine)["forward"] = engine.module.__call__
        return
    unsharded = {id(x): _without_axes(x, count) for x, count in private.detach_from_fsdp(engine)}
    for table, key, x in state.places_in([engine]):
        table[key] = unsharded.get(id(x), x)


def _without_axes(parameter: Any, count: int) -> torch.nn.Parameter:
    """No longer sharded along the first axes of its mesh."""
    mesh, x = parameter.device_mesh, whole(parameter)
    if mesh.ndim > count:
        x = laid_out(x, mesh[mesh.mesh_dim_names[count:]], parameter.placements[count:])
    return torch.nn.Parameter(x, parameter.requires_grad)


@contextlib.contextmanager
def engines_kept(engines: list[torch.nn.Module], kept: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    """Leaves DDP and FSDP ready for their next step, even if a run ends in the middle of one. `kept` does the rest."""
    with contextlib.ExitStack() as afterwards:
        for engine in engines:
            if getattr(engine, "gradient_as_bucket_view", False):  # each backward pass overwrites the user's gradients
                for gradient in (x.grad for x in engine.parameters() if x.grad is not None):
                    afterwards.callback(gradient.copy_, gradient.clone())
        with kept:
            try:
                yield
            finally:
                for engine in engines:
                    private.abandon_step(engine)
                    afterwards.callback(vars(engine).update, private.flags_of_a_reducer(engine))
                reshard(engines)
