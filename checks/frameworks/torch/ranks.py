"""The processes of `torch.distributed` that make one call of refops together, and how they talk.

They meet and wait through the store of the user's process group, and send their arrays through a gloo group of their
own. So nothing here depends on the user's backend, or on the state in which a failure has left it.
"""

import datetime
import io
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from checks.core.errors import UsageError, describe
from checks.frameworks.torch import private
from checks.frameworks.torch.tensors import to_torch
from checks.program.origin import origin_in
from refops.toolkit import to_numpy

T = TypeVar("T")

_WHILE_RANK_0_JUDGES = datetime.timedelta(days=1)  # the others wait for it. Gloo notices at once if it has died.
_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 0.02  # seconds between two looks at the store
_A_WAITER = 2**20  # a gate's counter has the ranks that have come below this, and those that wait in multiples of it


class RankFailed(RuntimeError):
    """The user's code has failed on some ranks. Every rank raises this, with the same message."""


class Stuck(BaseException):
    """This rank waits for others that will never come. It is no `Exception`, so that no model catches it."""


class _Failure(NamedTuple):
    text: str
    is_misuse: bool = False
    is_stuck: bool = False  # which is the cause only if no rank has raised


class _Pickler(pickle.Pickler):
    """A tensor arrives on the host, with its own elements alone. PyTorch would pickle its whole storage."""

    def reducer_override(self, thing: Any) -> Any:
        return (to_torch, (to_numpy(thing), "cpu")) if torch.is_tensor(thing) else NotImplemented


def _naps() -> Iterator[None]:
    nap = _SHORTEST_NAP
    while True:
        yield
        time.sleep(nap)
        nap = min(1.5 * nap, _LONGEST_NAP)


def named(ranks: Sequence[int]) -> str:
    """As a sentence has them."""
    *first, last = map(str, ranks)
    return f"ranks {', '.join(first)} and {last}" if first else f"rank {last}"


def meet(topic: str, seconds: float) -> "Ranks | None":
    """None unless all ranks come within this time. One write decides it, so no rank is left behind in a meeting."""
    store, deadline = dist.PrefixStore(f"refops/{topic}", private.default_store()), time.monotonic() + seconds
    while time.monotonic() < deadline:
        meeting = dist.PrefixStore(str(store.add("meetings", 0)), store)
        is_the_last = meeting.add("came", 1) == dist.get_world_size()
        for _ in _naps():
            if is_the_last or meeting.check(["outcome"]) or time.monotonic() > deadline:
                break
        own = f"{'met' if is_the_last else 'left'} {dist.get_rank()}"
        is_decided = meeting.check(["outcome"])
        outcome = meeting.compare_set("outcome", "", own).decode()
        if outcome == own and not is_decided:
            store.add("meetings", 1)
        if outcome.startswith("met"):
            return Ranks(meeting)
    return None


class Ranks:
    """All the ranks, as one of them sees them. Each must call the same methods in the same order."""

    def __init__(self, store: Any) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._meeting, self._rounds = store, 0
        self._store, self._stuck_in = store, ""  # these two are those of one round
        self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, _WHILE_RANK_0_JUDGES)

    # Messages. They must not be sent under a dispatch mode.

    def post(self, thing: Any, rank: int, tag: int) -> list[Any]:
        """Begins to send it. What is returned must be kept until it has arrived."""
        _Pickler(stored := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(thing)
        payload = torch.frombuffer(stored.getbuffer(), dtype=torch.uint8)
        return [self._gloo.send([x], rank, tag) for x in (torch.tensor([len(payload)], device="cpu"), payload)]

    def send(self, thing: Any, rank: int) -> None:
        for work in self.post(thing, rank, 0):
            work.wait()

    def receive(self, rank: int, tag: int = 0) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._gloo.recv([length], rank, tag).wait()
        payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._gloo.recv([payload], rank, tag).wait()
        return pickle.loads(payload.numpy().data)

    def gather(self, thing: T) -> list[T]:
        """Rank 0 gets that of each rank. The others get an empty list."""
        if self.rank:
            self.send(thing, 0)
            return []
        return [thing, *map(self.receive, range(1, self.size))]

    def scatter(self, things: Sequence[T]) -> T:
        """Each rank gets its own of rank 0's."""
        if self.rank:
            return self.receive(0)
        for rank in range(1, self.size):
            self.send(things[rank], rank)
        return things[0]

    def exchange(self, thing: T) -> list[T]:
        """Every rank gets that of each."""
        return self.scatter([self.gather(thing)] * self.size)

    # A round, in which each rank runs the user's code. It enters a collective only through a *gate*, which opens when
    # all members have come. A rank is *idle* while it waits at a gate, and once it has ended. If all are, none comes.

    def each(self, work: Callable[[], T]) -> T:
        """One round. If the work fails on any rank, all raise the same error."""
        self._rounds += 1
        self._store, self._stuck_in = dist.PrefixStore(str(self._rounds), self._meeting), ""
        failure, cause, answer = None, None, None
        try:
            answer = work()
        except (Exception, Stuck) as error:
            is_misuse = isinstance(error, UsageError)
            failure, cause = _Failure(str(error) if is_misuse else describe(error), is_misuse), error
        if self._stuck_in:
            failure = _Failure(self._stuck_in, is_stuck=True)
        self._store.add("idle", 1)
        failures = self.exchange(failure)
        if any(failures):
            raise _error_for(failures) from cause
        return answer  # type: ignore[return-value]

    def come_to(self, gate: str, members: int) -> None:
        """Those who wait stop counting as idle before they can go on, or they could be counted twice."""
        waiting, came = divmod(self._store.add(gate, 1), _A_WAITER)
        if came == members and waiting:
            self._store.add("idle", -waiting)
            self._store.set(f"{gate} is open", "yes")

    def wait_at(self, gate: str, members: int, what: str) -> None:
        """For the other members of a gate to which this rank has come. `what` is its name in a message."""
        if self._stuck_in:
            raise Stuck
        if self._store.add(gate, _A_WAITER) % _A_WAITER == members:
            return
        self._store.add("idle", 1)
        deadline = time.monotonic() + patience()
        for _ in _naps():
            is_hopeless = self._store.add("idle", 0) >= self.size or time.monotonic() > deadline
            if self._store.check([f"{gate} is open"]):
                return
            if is_hopeless:
                self._stuck_in = what + _place()
                raise Stuck

    def wait_for_all(self, what: str) -> None:
        """Inside a round, this must come before each message."""
        self.come_to(what, self.size)
        self.wait_at(what, self.size, what)

    # Rank 0 judges alone, and has the others run what it needs.

    def led(self, lead: Callable[[], T], serve: Callable[[Any], object]) -> T:
        """Rank 0 runs `lead`, whose answer all return. Meanwhile the others `serve` each request that it asks."""
        answer, cause = None, None
        if self.rank:
            while (request := self.receive(0)) is not None:
                try:
                    serve(request)
                except (RankFailed, UsageError):  # rank 0 has raised it too, and decides what follows
                    continue
        else:
            try:
                answer = lead()
            except Exception as error:
                cause = error
            self.ask(None)
        answer, failure = self.scatter([(answer, cause and _portable(cause))] * self.size)
        if failure:
            raise failure from cause
        return answer  # type: ignore[return-value]

    def ask(self, request: Any) -> None:
        """All the others get this request. Rank 0 must then serve it too."""
        self.scatter([request] * self.size)


def patience() -> float:
    """The seconds for which the user lets one rank wait for another: the timeout of `init_process_group`."""
    return private.default_store().timeout.total_seconds()


def _portable(error: Exception) -> Exception:
    """One that any rank can unpickle."""
    for kind in (UsageError, RankFailed):
        if isinstance(error, kind):
            return kind(str(error))
    return RankFailed(f"On rank 0: {describe(error)}")


def _error_for(failures: Sequence[_Failure | None]) -> Exception:
    def ranks_with(failure: _Failure | None) -> str:
        return named([rank for rank, one in enumerate(failures) if one == failure])

    for failure in failures:
        if failure and not failure.is_stuck:
            kind = UsageError if failure.is_misuse else RankFailed
            return kind(f"On {ranks_with(failure)}: {failure.text}")
    places = [f"{ranks_with(one)} came to {one.text if one else 'the end'}" for one in dict.fromkeys(failures)]
    return RankFailed(f"The ranks do not call the same collectives: {', but '.join(places)}.")


def _place() -> str:
    """The user's own line, as the end of a phrase."""
    frames = []
    frame: Any = sys._getframe()
    while frame and frame.f_code is not Ranks.each.__code__:
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    origin = origin_in("", frames, False, "", ("", 0))
    return f" at {origin.file}:{origin.line}" if origin.file else ""
