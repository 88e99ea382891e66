"""What a rank has received in a collective, as a plain op on what all the members have sent.

An observer is shown that op, and so needs to know nothing of collectives.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from checks.frameworks.torch import private
from checks.frameworks.torch.collectives import Collective, Kind
from checks.frameworks.torch.tensors import each_changed, mapped, tensors_in

aten = torch.ops.aten
_REDUCTIONS = {"sum": aten.sum.dim_IntList, "avg": aten.mean.dim, "max": aten.amax.default, "min": aten.amin.default}


class Received(NamedTuple):
    """One tensor. It is the `reduction` over axis 0 of `pool[positions]`, where the pool is all that was sent, flat."""

    array: torch.Tensor
    positions: torch.Tensor
    reduction: Any  # an ATen op. None for a collective whose arithmetic is not known.


def _results(call: Collective, result: Any) -> list[torch.Tensor]:
    return tensors_in(result if call.entry.written is None else call.args[call.entry.written])


def _numbered(tensors: Sequence[torch.Tensor], start: int) -> Iterator[torch.Tensor]:
    for x in tensors:
        yield torch.arange(start, start + x.numel(), device=x.device).view(x.shape)
        start += x.numel()


def _routed(call: Collective, start: int) -> list[torch.Tensor]:
    """One that only moves numbers is run again, on their positions."""
    read = call.entry.read
    assert read is not None
    numbers = _numbered(call.sent, start)
    args, kwargs = mapped(
        call.args, call.kwargs, lambda x: torch.zeros_like(x, dtype=torch.int64) if torch.is_tensor(x) else x
    )
    args[read] = each_changed(args[read], lambda x: next(numbers))
    again = call._replace(args=args, kwargs=kwargs)
    return _results(again, again.run())


def _reduced(call: Collective, results: Sequence[torch.Tensor], place: int, count: int) -> list[torch.Tensor]:
    """The positions among what any one member has sent. This rank has that `place` among `count` members."""
    if call.entry.kind is Kind.REDUCE and call.setting("root_rank") != place:
        return []
    numbers = list(_numbered(call.sent, 0))
    if call.entry.kind is not Kind.REDUCE_SCATTER:
        return numbers
    if len(numbers) > len(results):  # each member's part is a tensor of its own
        return [numbers[place].view(results[0].shape)]
    return [x.view(count, *y.shape)[place] for x, y in zip(numbers, results, strict=True)]


def received(call: Collective, result: Any, sizes: Sequence[int]) -> list[Received]:
    """`sizes` are the numbers of elements that the members have sent. All of them must ask."""
    results, place = _results(call, result), call.members.index(dist.get_rank())
    reduce_op = call.setting("reduce_op")
    if reduce_op is None:
        moved = _numbered(results, 0) if call.is_between_two else _routed(call, sum(sizes[:place]))
        return [Received(y, x[None], _REDUCTIONS["max"]) for y, x in zip(results, moved, strict=True)]
    reduction = _REDUCTIONS.get(private.name_of_a_reduction(reduce_op))
    return [
        Received(y, torch.stack([x + sum(sizes[:i]) for i in range(len(sizes))]), reduction)
        for y, x in zip(results, _reduced(call, results, place, len(sizes)), strict=False)
    ]
