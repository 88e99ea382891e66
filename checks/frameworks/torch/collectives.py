"""The table of the ops through which ranks talk, and the dispatch mode that sees each before it is entered."""

import collections
import contextlib
import enum
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from checks.core.patching import intercepted
from checks.frameworks.torch import private
from checks.frameworks.torch.ranks import Ranks
from checks.frameworks.torch.tensors import tensors_in


class Kind(enum.StrEnum):
    ALL_REDUCE = enum.auto()
    REDUCE = enum.auto()
    REDUCE_SCATTER = enum.auto()
    ALL_GATHER = enum.auto()
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    SCATTER = enum.auto()
    ALL_TO_ALL = enum.auto()
    SEND = enum.auto()
    RECV = enum.auto()
    BARRIER = enum.auto()


class Entry(NamedTuple):
    kind: Kind
    read: int | None  # the position of the argument that it sends
    written: int | None  # and of the one that it fills, unless it only returns what it has received


_FILLING = {
    "allreduce_": Entry(Kind.ALL_REDUCE, 0, 0),
    "allreduce_coalesced_": Entry(Kind.ALL_REDUCE, 0, 0),
    "reduce_": Entry(Kind.REDUCE, 0, 0),
    "reduce_scatter_": Entry(Kind.REDUCE_SCATTER, 1, 0),
    "_reduce_scatter_base_": Entry(Kind.REDUCE_SCATTER, 1, 0),
    "reduce_scatter_tensor_coalesced_": Entry(Kind.REDUCE_SCATTER, 1, 0),
    "allgather_": Entry(Kind.ALL_GATHER, 1, 0),
    "_allgather_base_": Entry(Kind.ALL_GATHER, 1, 0),
    "allgather_coalesced_": Entry(Kind.ALL_GATHER, 1, 0),
    "allgather_into_tensor_coalesced_": Entry(Kind.ALL_GATHER, 1, 0),
    "broadcast_": Entry(Kind.BROADCAST, 0, 0),
    "gather_": Entry(Kind.GATHER, 1, 0),
    "scatter_": Entry(Kind.SCATTER, 1, 0),
    "alltoall_": Entry(Kind.ALL_TO_ALL, 1, 0),
    "alltoall_base_": Entry(Kind.ALL_TO_ALL, 1, 0),
    "send": Entry(Kind.SEND, 0, None),
    "recv_": Entry(Kind.RECV, None, 0),
    "barrier": Entry(Kind.BARRIER, None, None),
    "monitored_barrier_": Entry(Kind.BARRIER, None, None),
}
_FUNCTIONAL = {
    Kind.ALL_REDUCE: "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_",
    Kind.REDUCE_SCATTER: "reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced",
    Kind.ALL_GATHER: "all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced",
    Kind.BROADCAST: "broadcast broadcast_",
    Kind.ALL_TO_ALL: "all_to_all_single shard_dim_alltoall",
}
_FUNCTIONAL_NAMESPACES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
_HANDING_ON = ("wait_tensor", "_wrap_tensor_autograd")  # their results are their operands
# All members must send as many elements. If they do not, gloo ends the process, and NCCL never returns.
_OF_ONE_SIZE = (Kind.ALL_REDUCE, Kind.REDUCE, Kind.REDUCE_SCATTER, Kind.BROADCAST)
_EVEN_GATHERS = ("_allgather_base_", "all_gather_into_tensor", "all_gather_into_tensor_out")
_TAGS = 2**30  # that gloo has for messages
_PEER, _TAG = 2, 3  # among the arguments of a send or a receive


def is_functional(func: Any) -> bool:
    """Whether it is one of PyTorch's functional collectives, or of their plumbing."""
    return getattr(func, "namespace", "") in _FUNCTIONAL_NAMESPACES


def only_hands_on(func: Any) -> bool:
    return is_functional(func) and func.overloadpacket.__name__ in _HANDING_ON


@functools.cache
def entry_of(func: Any) -> Entry | None:
    """None for an op that is no collective."""
    if getattr(func, "namespace", "") == "c10d":
        return _FILLING.get(func.overloadpacket.__name__)
    for kind, names in _FUNCTIONAL.items():
        if is_functional(func) and func.overloadpacket.__name__ in names.split():
            return Entry(kind, 0, None)
    return None


class Collective(NamedTuple):
    """One call of such an op."""

    entry: Entry
    func: Any
    args: Any
    kwargs: Any

    def setting(self, *names: str) -> Any:
        """The first argument that has one of these names, or None."""
        pairs = zip(private.schema_of(self.func).arguments, self.args, strict=False)
        return next((x for parameter, x in pairs if parameter.name in names), None)

    @property
    def group(self) -> Any:
        return private.process_group(self.setting("process_group", "group_name"))

    @property
    def is_between_two(self) -> bool:
        return self.entry.kind in (Kind.SEND, Kind.RECV)

    @property
    def members(self) -> list[int]:
        """Their ranks in the world, in the group's order. Of two, the sender comes first."""
        ranks = dist.get_process_group_ranks(self.group)
        if not self.is_between_two:
            return ranks
        pair = [dist.get_rank(), ranks[self.args[_PEER]]]
        return pair if self.entry.kind is Kind.SEND else pair[::-1]

    @property
    def sent(self) -> list[torch.Tensor]:
        return [] if self.entry.read is None else tensors_in(self.args[self.entry.read])

    def described(self) -> str:
        """In words that are the same on all members, if their calls belong together."""
        if self.is_between_two:
            return "a message from rank {} to rank {}".format(*self.members) + f" with tag {self.args[_TAG]}"
        if self.entry.kind not in _OF_ONE_SIZE and self.func.overloadpacket.__name__ not in _EVEN_GATHERS:
            return str(self.entry.kind)
        dtypes = ", ".join(sorted({str(x.dtype).removeprefix("torch.") for x in self.sent}))
        return f"{self.entry.kind} of {sum(x.numel() for x in self.sent)} {dtypes}"

    def run(self) -> Any:
        """To its end, so that whoever watches sees its result, and a failure leaves nothing under way."""
        result = self.func(*self.args, **self.kwargs)
        private.wait_for(result, is_functional(self.func))
        return result


class EachCollective(private.DispatchMode):
    """Has `handle` run each collective. It lies below any other mode of refops."""

    def __init__(self, handle: Callable[[Collective], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(private.is_a_wrapper, types)) and not private.only_shapes_are_computed():
            return NotImplemented
        if entry := entry_of(func):
            return self._handle(Collective(entry, func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


class Gates:
    """Lets this rank enter a collective only when all its members have come to it. It serves for one round."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._calls: collections.Counter[str] = collections.Counter()
        self._messages: dict[Any, tuple[str, str]] = {}  # the gate of each that is under way, and its name, by its work
        self._gate = ""  # the latest
        self._posted: list[Any] = []
        self._afterwards: dict[str, Callable[[], None]] = {}  # what is to be done when a message has arrived
        self.joined: set[tuple[int, ...]] = set()  # the members of each collective so far

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Autograd's own threads would not be watched."""
        with EachCollective(self._enter), intercepted(dist.Work, "wait", self._wait):
            with torch.autograd.set_multithreading_enabled(False):
                yield

    def _enter(self, call: Collective) -> Any:
        """A message is posted at once, since two ranks may each post one before either waits."""
        members, what = call.members, call.described()
        line = f"{call.group.group_name} {members} {what if call.is_between_two else ''}"
        self._calls[line] += 1
        self.joined.add(tuple(members))
        gate = self._gate = f"{line} {self._calls[line]} {what}"
        self._ranks.come_to(gate, len(members))
        if not call.is_between_two:
            self._ranks.wait_at(gate, len(members), what)
            return call.run()
        result = call.func(*call.args, **call.kwargs)
        self._messages[private.work_in(result)] = gate, what
        return result

    def _wait(self, wait: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        if work not in self._messages:
            return wait(work, *args, **kwargs)
        gate, name = self._messages.pop(work)
        self._ranks.wait_at(gate, 2, name)
        is_done = wait(work, *args, **kwargs)
        if gate in self._afterwards:
            with private.no_dispatch_modes(), torch.no_grad():
                self._afterwards.pop(gate)()
        return is_done

    def share(self, call: Collective, own: Any, take: Callable[[list[Any]], None]) -> None:
        """For the latest collective. Once that has ended, `take` gets what each member that sends has shared."""
        tag, rank = 1 + zlib.crc32(self._gate.encode()) % _TAGS, self._ranks.rank
        if call.entry.kind is Kind.SEND:
            self._posted += self._ranks.post(own, call.members[1], tag)
        elif call.entry.kind is Kind.RECV:
            self._afterwards[self._gate] = lambda: take([self._ranks.receive(call.members[0], tag)])
        else:
            with private.no_dispatch_modes():
                posted = [work for other in call.members if other != rank for work in self._ranks.post(own, other, tag)]
                shared = [own if other == rank else self._ranks.receive(other, tag) for other in call.members]
                for work in posted:
                    work.wait()
                take(shared)
