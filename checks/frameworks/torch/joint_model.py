"""A function with collectives as one `Model` of all its ranks' arrays. Rank 0 holds it, and each runs its part."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

import numpy as np
import torch

from checks.core.call import Call, Leaf, Role
from checks.core.case import Case
from checks.core.errors import Unsupported
from checks.core.formats import coarsest, is_floating
from checks.core.words import Quantity
from checks.frameworks.function import Function, Outcome
from checks.frameworks.model import Rule
from checks.frameworks.torch import autograd, dynamo, hooks, private, sharded, state
from checks.frameworks.torch.collectives import Gates
from checks.frameworks.torch.meeting import calls_a_collective, digest_of, is_sharded, things_in
from checks.frameworks.torch.model import TorchModel
from checks.frameworks.torch.ranks import Ranks
from checks.frameworks.torch.rules import is_written_by_hand, rule_of
from checks.frameworks.torch.tensors import is_floating_tensor
from checks.program.survey import Survey

T = TypeVar("T")
Copies = Sequence[tuple[int, int]]  # the arrays that count as one: the rank of each, and its position there

_VARIANT = ("_wide", "_through_casts", "_true_slopes", "_borrows")  # what says in which way a `TorchModel` is run


class _Request(NamedTuple):
    variant: dict[str, bool]
    case: Case
    quantity: Quantity | None  # None asks for the survey
    inference: bool = False


@contextlib.contextmanager
def without_engines(ranks: Ranks, *things: Any) -> Iterator[bool]:
    """Says whether there are any. DDP and FSDP cannot run on stand-ins, and their mean is no derivative."""
    found = things_in(*things)
    engines = list(filter(sharded.averages, state.parts_of(found)))
    sharded.reshard(engines)
    with state.attributes_kept(found):
        with_gates(ranks, lambda: list(map(sharded.bypass, engines)))
        yield bool(engines)


def needs_ranks(fn: Any, args: Sequence[Any], kwargs: Any) -> bool:
    """Whether it does without its engines too."""
    return is_sharded(fn, args, kwargs) or calls_a_collective(fn, args, kwargs, 1)


def with_gates(ranks: Ranks, work: Callable[[], T]) -> T:
    """One round in which the user's code is run. Compiled code is run as plain ops, which can be watched."""

    def watched() -> T:
        with dynamo.eagerly(), Gates(ranks).watching():
            return work()

    return ranks.each(watched)


def connected(ranks: Ranks, work: Callable[[], object]) -> list[int]:
    """For each rank, the first of those with which this work connects it, by any chain of collectives."""

    def joined() -> set[tuple[int, ...]]:
        with dynamo.eagerly(), (gates := Gates(ranks)).watching():
            work()
        return gates.joined

    firsts = list(range(ranks.size))
    for members in (one for own in ranks.exchange(ranks.each(joined)) for one in own):
        merged = {firsts[rank] for rank in members}
        firsts = [min(merged) if first in merged else first for first in firsts]
    return firsts


class JointModel(TorchModel):
    """It has no arrays before `with_copies`. Only values and reverse mode of the first order can be had."""

    # Its steps lie in several processes.
    backend_for, walk = Function.backend_for, Function.walk

    def __init__(self, ranks: Ranks, own: TorchModel) -> None:
        vars(self).update(vars(own))
        self._ranks, self._own = ranks, own
        self._variables: Sequence[Copies] = ()
        self._outputs: Sequence[Copies] = ()
        self._floating: Sequence[Copies] = ()

    def led(self, judge: Callable[[], T]) -> T:
        """Rank 0 runs `judge`, and every rank returns its answer."""
        return self._ranks.led(judge, self._serve)

    def with_copies(
        self, variables: Sequence[tuple[Leaf, Copies]], results: Sequence[Copies], outputs: Sequence[Sequence[Any]]
    ) -> Self:
        """`outputs` are those of each rank."""
        call = Call.of_arrays({leaf.name: Role.DATA for leaf, _ in variables})
        return self._variant(
            call=call.but(leaves=tuple(leaf for leaf, _ in variables)),
            _variables=[copies for _, copies in variables],
            _outputs=results,
            _floating=[copies for copies in results if is_floating(outputs[copies[0][0]][copies[0][1]])],
        )

    def _serve(self, request: _Request) -> list[Any]:
        own = self._own._variant(**request.variant)

        def answer() -> Any:
            if request.quantity is None:
                return own.survey(request.case.arrays)
            try:
                return own.run(request.case, request.quantity, request.inference)
            except Unsupported as error:
                return error

        return self._ranks.gather(with_gates(self._ranks, answer))

    def on_each(self, case: Case, quantity: Quantity | None, inference: bool = False) -> list[Any]:
        """The answer of each rank."""
        variant, requests = {name: getattr(self, name) for name in _VARIANT}, []
        for rank in range(self._ranks.size):
            arrays, cotangents = _own(case.arrays, self._variables, rank), _own(case.cotangents, self._floating, rank)
            requests.append(_Request(variant, Case(case.name, arrays, cotangents), quantity, inference))
        answers = self._serve(self._ranks.scatter(requests))
        for answer in answers:
            if isinstance(answer, Unsupported):
                raise answer
        return answers

    def run(self, case: Case, quantity: Quantity, inference: bool = False) -> Outcome:
        """Of copies, the first one stands for all."""
        if quantity not in (Quantity.VALUE, Quantity.GRAD):
            raise Unsupported("On several ranks, only reverse mode is checked.")
        outcomes = self.on_each(case, quantity, inference)
        values = [outcomes[rank].values[i] for (rank, i), *_ in self._outputs]
        if quantity is Quantity.VALUE:
            return Outcome(values)
        return Outcome(values, [outcomes[rank].derivatives[i] for (rank, i), *_ in self._variables])

    def survey(self, arrays: Sequence[Any]) -> Survey:
        surveys = self.on_each(Case("", tuple(arrays)), None)
        return dataclasses.replace(surveys[0], stored=coarsest(one.stored for one in surveys))

    def uncompiled(self) -> None:
        return None

    def gradient(self, cotangents: Sequence[np.ndarray]) -> NoReturn:
        raise Unsupported("on several ranks, only the first derivative is checked")


def _own(arrays: Sequence[Any], copies: Sequence[Copies], rank: int) -> tuple[Any, ...]:
    """Those of one rank, in its order."""
    found = {i: x for x, places in zip(arrays, copies, strict=False) for other, i in places if other == rank}
    return tuple(found[i] for i in sorted(found))


@dataclasses.dataclass
class RuleCall:
    """A hand-written rule in one backward pass, with the digests of what it got and gave."""

    rule: Rule
    cotangents: Sequence[bytes] = ()
    gradients: Sequence[bytes] = ()

    def note(self, gradients: Sequence[Any], cotangents: Sequence[Any]) -> None:
        self.gradients, self.cotangents = (
            [digest_of(sharded.local(x)) for x in group if x is not None] for group in (gradients, cotangents)
        )


def rule_calls(own: TorchModel, cotangents: Sequence[np.ndarray]) -> list[RuleCall]:
    """Those of this rank's part that a gradient reaches, in the order of the forward pass."""
    calls: dict[int, RuleCall] = {}  # by the numbers of their nodes

    def notice(function: Any, args: Sequence[Any], frame: Any) -> None:
        if is_written_by_hand(function):
            calls[private.next_node_number() - 1] = RuleCall(rule_of(function, args, frame))

    with own.held():
        arrays = [own.put(x).requires_grad_() for x in own.given_arrays()]
        with hooks.custom_functions(notice):
            outputs = list(filter(is_floating_tensor, own.flat(*map(torch.clone, arrays))))
        for node in autograd.nodes_behind(outputs):
            if private.number_of(node) in calls:
                node.register_hook(calls[private.number_of(node)].note)
        autograd.pull(outputs, arrays, list(map(own.put, cotangents)))
    return [call for call in calls.values() if call.cotangents]
