"""The candidate of `compare` as all its ranks run it. Rank 0 sees it as one `Watchable`, and the others follow."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from checks.core import trees
from checks.core.errors import UsageError
from checks.frameworks.backend import Backend
from checks.frameworks.layers import Crossing, OnRanks, Port, Side, by_rank
from checks.frameworks.torch import meeting, private, sharded
from checks.frameworks.torch.arrays import TorchArrays
from checks.frameworks.torch.collectives import Gates
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.ranks import Ranks
from checks.frameworks.torch.subject import TorchSubject
from checks.frameworks.torch.tensors import is_plain
from checks.frameworks.watching import Plan, Run, Seeds, Watchable, every_result
from checks.program.step import Step

T = TypeVar("T")

# Of their norm. Results that are nearer get one cotangent: a device may round two copies in different ways.
_COPIES = 0.05


class _Held(NamedTuple):
    """What a rank has in the place of one array."""

    digest: bytes
    block: tuple[slice, ...] | None
    is_on_the_host: bool


class _Arrays:
    """This rank's arrays of one run, on their way to rank 0. Equal ones are kept and sent once."""

    def __init__(self, ranks: Ranks, gates: Gates, device: torch.device) -> None:
        self._ranks, self._gates, self._device = ranks, gates, device
        self._by_digest: dict[bytes, torch.Tensor] = {}
        self._held: dict[Hashable, _Held] = {}

    def keep(self, key: Hashable, x: torch.Tensor) -> None:
        with self._gates.watching():
            whole = sharded.whole(x)
        digest = meeting.digest_of(whole)
        if digest not in self._by_digest:
            self._by_digest[digest] = whole.to("cpu" if self._ranks.rank else whole.device, copy=True)
        self._held[key] = _Held(digest, sharded.block_of(x), whole.is_cpu)

    def gathered(self) -> dict[Any, Any]:
        """On rank 0, all that has been kept since the last call. Each is one array or an `OnRanks`."""
        tables, self._held = self._ranks.gather(self._held), {}
        if self._ranks.rank:
            for digest in self._ranks.receive(0):
                self._ranks.send(self._by_digest[digest], 0)
        for rank, table in enumerate(tables[1:], 1):
            lacking = {one.digest: one for one in table.values() if one.digest not in self._by_digest}
            self._ranks.send(list(lacking), rank)
            for digest, one in lacking.items():
                self._by_digest[digest] = self._ranks.receive(rank).to("cpu" if one.is_on_the_host else self._device)
        keys = dict.fromkeys(key for table in tables for key in table)
        return {key: self._joined([table.get(key) for table in tables]) for key in keys}

    def _joined(self, held: Sequence[_Held | None]) -> Any:
        arrays = [self._by_digest[one.digest] if one else None for one in held]
        if all(one == held[0] for one in held):
            return arrays[0]
        blocks = [one.block for one in held if one and one.block is not None]
        return OnRanks(arrays, blocks if len(blocks) == len(held) else ())


def _are_copies(a: torch.Tensor | None, b: torch.Tensor) -> bool:
    if a is None or a.shape != b.shape:
        return False
    gap, size = ((x.nan_to_num(0, 0, 0)).norm() for x in (TORCH.wide(a) - TORCH.wide(b), TORCH.wide(b)))
    return a is b or bool(gap <= _COPIES * size)


def _cotangents(seeds: Seeds, results: Mapping[Port, Any], size: int) -> list[dict[Port, torch.Tensor]]:
    """For each rank. They are the same for results that are copies, and differ for others."""
    found: list[dict[Port, torch.Tensor]] = [{} for _ in range(size)]
    for number, port in enumerate(port for port in results if port in seeds):
        ys = by_rank(results[port], size)
        for rank, y in enumerate(ys):
            if y is not None and (y.is_floating_point() or y.is_complex()):
                first = next(other for other in range(size) if _are_copies(ys[other], y))
                seed = by_rank(seeds[port], size)[rank]
                found[rank][port] = TORCH.cotangent(y, number + first * len(results), seed).cpu()
    return found


def _run_through(gates: Gates, subject: Watchable, plan: Plan) -> Run:
    """A failure in the backward pass is raised too. Compiled code can run under no mode, and so passes no gate."""
    with contextlib.nullcontext() if plan.compiled else gates.watching():
        run = subject.run(dataclasses.replace(plan, runs_hooks=True))
    if run.failure:
        raise run.failure
    return run


class _JointRun:
    """One rank's part in one run. On rank 0 the `plan` is the judge's, and elsewhere it has no callbacks."""

    def __init__(self, ranks: Ranks, subject: TorchSubject, plan: Plan) -> None:
        self._ranks, self._subject, self._plan, self._gates = ranks, subject, plan, Gates(ranks)
        self._arrays = _Arrays(ranks, self._gates, TorchArrays.find_device(subject.device))
        self._results: dict[Port, Any] = {}

    def finish(self) -> Run:
        plan = dataclasses.replace(self._plan, seeds=self._seeds, cross=self._cross)
        own = self._ranks.each(lambda: _run_through(self._gates, self._subject, plan))
        self._show(self._arrays.gathered())
        self._run_of_all.passes, self._run_of_all.has_cleared_gradients = own.passes, own.has_cleared_gradients
        return self._run_of_all

    def _cross(self, crossing: Crossing, x: torch.Tensor, source: Any) -> None:
        self._arrays.keep(crossing, x)

    def _seeds(self, run: Run) -> Seeds:
        with private.no_dispatch_modes():
            return self._between_the_passes(run)

    def _between_the_passes(self, run: Run) -> Seeds:
        """Rank 0 is shown the forward pass, and gives each rank the cotangents for its backward pass."""
        for one in (*run.leaves, *run.buffers):
            self._arrays.keep(one.name, one.value)
        self._ranks.wait_for_all("the end of the forward pass")
        arrays, cotangents = self._arrays.gathered(), []
        self._run_of_all = dataclasses.replace(run, ranks=self._ranks.size, averages=self._subject.averages())
        if self._ranks.rank == 0:
            self._take_stored({name: x for name, x in arrays.items() if isinstance(name, str)})
            self._show({crossing: x for crossing, x in arrays.items() if isinstance(crossing, Crossing)})
            cotangents = _cotangents(self._plan.seeds(self._run_of_all), self._results, self._ranks.size)
        self._ranks.wait_for_all("the start of the backward pass")
        return self._ranks.scatter(cotangents)

    def _take_stored(self, arrays: Mapping[str, Any]) -> None:
        run, first = self._run_of_all, {name: by_rank(x, 1)[0] for name, x in arrays.items()}
        run.leaves = [dataclasses.replace(one, value=first[one.name]) for one in run.leaves]
        run.buffers = [dataclasses.replace(one, value=first[one.name]) for one in run.buffers]
        run.shards = {one.name: arrays[one.name] for one in run.leaves if isinstance(arrays[one.name], OnRanks)}

    def _show(self, arrays: Mapping[Crossing, Any]) -> None:
        """A layer that rank 0 does not call is judged as part of its caller."""
        run = self._run_of_all
        ports = {port for visit in run.visits.by_key.values() for port in visit.ports}
        stored = {one.name for one in (*run.leaves, *run.buffers)}
        for crossing, x in arrays.items():
            port = crossing.port
            is_known = port.name in stored if port.side in (Side.LEAF, Side.BUFFER) else port in ports
            if is_known and crossing.is_a_result:
                self._results[port] = x
            if is_known and self._plan.cross:
                self._plan.cross(crossing, x, None)


class OnEveryRank(Watchable):
    """An observer sees the steps of rank 0 alone."""

    framework, numbers, can_compile_parts = "torch", TORCH, True

    def __init__(self, ranks: Ranks, own: TorchSubject) -> None:
        self._ranks, self._own, self.name, self.device = ranks, own, own.name, own.device

    def led(self, judge: Callable[[], T]) -> T:
        """Rank 0 runs `judge`, and every rank returns its answer."""
        return self._ranks.led(judge, lambda plan: _JointRun(self._ranks, self._own, plan).finish())

    def run(self, plan: Plan) -> Run:
        self._ranks.ask(dataclasses.replace(plan, seeds=every_result, cross=None, observer=None))
        return _JointRun(self._ranks, self._own, plan).finish()

    def snapshot(self, x: Any) -> Any:
        """What it shows are copies already."""
        return x

    @staticmethod
    def array_from(x: Any) -> Any:
        return TorchSubject.array_from(x)

    def backend_beside(self, x: Any) -> Backend:
        return self._own.backend_beside(x)

    def again(self, step: Step, arrays: Sequence[Any]) -> tuple[Step, list[Any]]:
        return self._own.again(step, arrays)

    def on(self, device: str) -> NoReturn:
        raise UsageError("A model that runs on several ranks cannot be moved to another device.")

    def wants_gradients(self) -> bool:
        return self._own.wants_gradients()

    def parameter_dtype(self) -> str | None:
        return self._own.parameter_dtype()

    def adapt_to(self, other: Watchable) -> None:
        self._own.adapt_to(other)


def run_together(ranks: Ranks, subject: Watchable, plan: Plan) -> Run:
    """Each rank runs its own subject for its own observer, which also sees what the others send."""
    gates = Gates(ranks)
    return ranks.each(lambda: _run_through(gates, subject, dataclasses.replace(plan, gates=gates)))


def arguments_of_all(ranks: Ranks, arguments: Any) -> Any:
    """For the reference: whole tensors, and the batches of all ranks as one. Ranks with one batch count once."""

    def made_whole() -> Any:
        with Gates(ranks).watching():
            return trees.mapped(arguments, lambda path, x: _whole_argument(x))

    own = ranks.each(made_whole)
    prints = ranks.exchange({path: meeting.fingerprint(x) for path, x in trees.leaves(own)})
    distinct = [rank for rank, one in enumerate(prints) if one not in prints[:rank]]
    if len(distinct) == 1:
        return own
    differing = [path for one in prints for path in one if any(other.get(path) != one[path] for other in prints)]
    tensors = ranks.exchange({path: x.detach().cpu() for path, x in trees.leaves(own) if is_plain(x) and x.ndim})
    for path in differing:
        if (
            len({(one[path].shape[1:], one[path].dtype) if path in one else rank for rank, one in enumerate(tensors)})
            > 1
        ):
            raise UsageError(
                f"The argument {trees.name_of_path(path[1:])} differs between the ranks, and is no batch that could be "
                "joined along axis 0 for the reference. Give every rank the whole, and let the candidate take its part."
            )
    sizes = [[len(one[path]) for one in tensors] for path in differing]

    def joined(path: trees.Path, x: Any) -> Any:
        """One that is as long as the batch belongs to it, even if it is the same on all ranks, as a mask may be."""
        if path not in tensors[0] or [len(one[path]) for one in tensors] not in sizes:
            return x
        return torch.cat([tensors[rank][path] for rank in distinct]).to(x.device).requires_grad_(x.requires_grad)

    return trees.mapped(own, joined)


def _whole_argument(x: Any) -> Any:
    return sharded.whole(x).requires_grad_(x.requires_grad) if sharded.is_distributed(x) else x


def require_one_process(reference: Any, args: Sequence[Any], kwargs: Mapping[str, Any], order: int) -> None:
    """Rank 0 runs the reference alone."""
    needs_ranks = meeting.is_sharded(reference) or meeting.holds_an_engine(reference)
    with contextlib.suppress(Exception):  # the comparison will raise it again
        needs_ranks = needs_ranks or meeting.calls_a_collective(reference, args, kwargs, order)
    if needs_ranks:
        raise UsageError(
            "The reference is sharded or uses collectives, but it must run in one process. "
            "Pass a copy of the model that was made before it was wrapped or sharded."
        )
