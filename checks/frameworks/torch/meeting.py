"""Finds out whether a call is one that all ranks make together. One that a rank makes alone must not hang."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from checks.core import trees
from checks.core.closures import reachable
from checks.core.errors import UsageError
from checks.frameworks.torch import sharded, state
from checks.frameworks.torch.bound import stored_in
from checks.frameworks.torch.collectives import Collective, EachCollective
from checks.frameworks.torch.ranks import Ranks, Stuck, meet, patience
from checks.frameworks.torch.subject import TorchSubject
from checks.frameworks.torch.tensors import is_plain
from checks.frameworks.watching import Plan

# Seconds for which a rank waits for others that may not be making this call at all.
_IF_LIKELY = 30  # it holds DDP, or parameters that look like shards
_IF_IN_DOUBT = 5  # it has only failed by itself


def digest_of(x: torch.Tensor) -> bytes:
    """The same for tensors of one shape and dtype with the same bits, wherever they are."""
    flat = x.detach().resolve_conj().resolve_neg().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    found = hashlib.sha256(f"{x.shape} {x.dtype}".encode())
    found.update(flat.view(torch.uint8).numpy().data)
    return found.digest()


def fingerprint(thing: Any) -> Any:
    """What two ranks can compare of an argument. An object such as a process group counts as the same on all."""
    if is_plain(thing):
        return digest_of(thing)
    return repr(thing) if isinstance(thing, int | float | str | None) else type(thing).__name__


def things_in(*things: Any) -> list[Any]:
    """These, and all that they refer to."""
    return [thing for _, thing in reachable({str(i): thing for i, thing in enumerate(things)})]


def is_sharded(*things: Any) -> bool:
    """Whether these refer to a DTensor, or to a module of FSDP."""
    found = things_in(*things)
    tensors = [*found, *(x for *_, x in state.places_in(found))]
    return any(map(sharded.is_dtensor, tensors)) or any(map(sharded.is_fsdp, state.parts_of(found)))


def holds_an_engine(*things: Any) -> bool:
    """Whether these refer to a module of DDP or FSDP."""
    return any(map(sharded.averages, state.parts_of(things_in(*things))))


def calls_a_collective(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, order: int | None) -> bool:
    """It is run up to its first, which is not entered. Raises whatever the function raises before that."""
    seen = []

    def stop(call: Collective) -> Any:
        if len(call.members) == 1:
            return call.run()
        seen.append(call.entry)
        raise Stuck

    try:
        with EachCollective(stop):
            subject = TorchSubject(fn, args, kwargs or {})
            run = subject.run(Plan(int(subject.wants_gradients()) if order is None else order, runs_hooks=True))
    except (Exception, Stuck):
        if not seen:
            raise
    if not seen and run.failure:
        raise run.failure
    return bool(seen)


def _parameters_of(fn: Any) -> dict[str, torch.Tensor]:
    modules = [thing for thing in things_in(fn) if isinstance(thing, torch.nn.Module)]
    return {one.name: one.value for module in modules for one in stored_in({"": module}) if is_plain(one.value)}


def _holds_shards(candidate: Any, reference: Any) -> bool:
    """Whether a parameter is named as one of the reference's, and is as large as one rank's part of that."""
    theirs = _parameters_of(reference)
    for name, x in _parameters_of(candidate).items():
        if name in theirs and not torch.nn.parameter.is_lazy(x) and x.ndim == theirs[name].ndim:
            parts, rest = divmod(theirs[name].numel(), max(x.numel(), 1))
            if parts > 1 and not rest and dist.get_world_size() % parts == 0:
                return True
    return False


class Meeting:
    """One rank's call of an entry point, whose name is the `topic`. Its arguments may be bad ones."""

    def __init__(self, topic: str, fn: Any, args: Sequence[Any], kwargs: Any, reference: Any = None) -> None:
        self._topic, self._fn, self._args, self._kwargs, self._reference = topic, fn, args, kwargs, reference
        self._has_waited = False

    def at_once(self, order: int | None = 1) -> Ranks | None:
        """The ranks, if the function is seen to need them. With no `order`, it is 1 if anything wants a gradient."""
        given = self._fn, self._args, self._kwargs
        if is_sharded(*given):
            return self._for_certain()
        if dist.get_world_size() == 1:
            return None
        if holds_an_engine(*given):  # only a comparison is about what DDP does. One rank may look for its own NaN.
            return self._for_certain() if self._reference is not None else self._meet(_IF_LIKELY, is_sure=True)
        try:
            needs_them, has_failed = calls_a_collective(*given, order), False
        except Exception:  # the other ranks may have got further, and be waiting
            needs_them, has_failed = False, True
        if needs_them:
            return self._for_certain()
        if _holds_shards(self._fn, self._reference):
            return self._meet(_IF_LIKELY, is_sure=True)
        return self.after_a_failure() if has_failed else None

    def _for_certain(self) -> Ranks:
        if ranks := self._meet(patience(), is_sure=True):
            return ranks
        raise UsageError(
            f"This call of {self._topic} needs every rank, as the function is sharded or uses collectives, but not all "
            f"have made it within {patience():g} s. Make the same call on every rank."
        )

    def after_a_failure(self, may_lack_a_collective: bool = False) -> Ranks | None:
        """The ranks, if another needs them. Or if its only collective may be missing, and all have made this call."""
        if self._has_waited or dist.get_world_size() == 1:
            return None
        return self._meet(_IF_IN_DOUBT, is_sure=False, digests=self._digests() if may_lack_a_collective else None)

    def _meet(self, seconds: float, is_sure: bool, digests: Any = None) -> Ranks | None:
        ranks, self._has_waited = meet(self._topic, seconds), True
        if ranks is None or any(ranks.exchange(is_sure)):
            return ranks
        return ranks if len(set(ranks.exchange(digests))) == 1 and digests else None

    def _digests(self) -> tuple[Any, ...]:
        """Ranks that each compare something of their own differ in them."""
        arguments = [x for _, x in trees.leaves((self._args, self._kwargs))]
        return tuple(map(fingerprint, [*arguments, *_parameters_of(self._reference).values()]))
