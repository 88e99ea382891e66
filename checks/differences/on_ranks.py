"""Holds a function with collectives to its own values, as one function of the arrays of all its ranks.

There are two conventions for its gradients. In one, each rank's arrays are variables of their own, and the ranks'
results add up: the backward of an all-reduce is an all-reduce. In the other, that of Megatron and DTensor, the copies
of an array are one variable, and the copies of a result count once. A function is right if it keeps to either.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.call import Leaf, Role
from checks.core.case import Case, Like
from checks.core.errors import UsageError
from checks.core.formats import Format, is_floating
from checks.core.result import Observation
from checks.core.words import Kind, Quantity, Verdict
from checks.differences import rules
from checks.differences.orders import Checked, Maps
from checks.differences.real_map import RealMap, are_alike, to_real
from checks.differences.runs import case_for
from checks.frameworks.function import zeros_for_missing
from checks.frameworks.model import Model, Rule
from checks.frameworks.registry import part_of

Copies = list[tuple[int, int]]  # the arrays that count as one: the rank of each, and its position there
Check = Callable[[Model], list[Checked]]

_STEP = 1e-7  # of the one difference that makes a glance
# Of a gradient's norm. At a glance, a slope is right if it is nearer than the first, and wrong if beyond the second.
_NEAR, _FAR = 1e-5, 0.05
_ROUNDINGS = 64  # by which copies may differ, since a GPU need not add up in the same order twice


class Convention(NamedTuple):
    joins_arrays: bool
    joins_results: bool


REPLICATED, SUMMED = Convention(True, True), Convention(False, False)
EVERY_CONVENTION = (REPLICATED, SUMMED, Convention(True, False), Convention(False, True))


def _are_copies(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype != b.dtype or not is_floating(a):
        return np.array_equal(a, b)
    eps = Format.of(a.dtype).eps
    return are_alike([to_real(a)], [to_real(b)], min(_ROUNDINGS * eps, math.sqrt(eps)))


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def _grouped(
    arrays: Sequence[Sequence[np.ndarray]], key: Callable[[int, int], Hashable], are_one: Callable[[Any, Any], bool]
) -> list[Copies]:
    """The arrays of all ranks. Those with one `key`, which gets a rank and a position, may count as one."""
    groups: dict[Hashable, list[Copies]] = {}
    for rank, own in enumerate(arrays):
        for i, x in enumerate(own):
            known = groups.setdefault(key(rank, i), [])
            alike = next((one for one in known if are_one(x, arrays[one[0][0]][one[0][1]])), None)
            if alike:
                alike.append((rank, i))
            else:
                known.append([(rank, i)])
    return [copies for known in groups.values() for copies in known]


def _apart(arrays: Sequence[Sequence[Any]]) -> list[Copies]:
    return [[(rank, i)] for rank, own in enumerate(arrays) for i in range(len(own))]


class _Glance(NamedTuple):
    """If it is neither right nor has a fault, it is unclear."""

    is_right: bool = False
    fault: Observation | None = None


class _Way(NamedTuple):
    """The function under one convention."""

    model: Model
    unequal: Observation | None  # the fault, if copies have got different gradients

    def glance(self) -> _Glance:
        """What one difference in float64 shows, along a random line."""
        if self.unequal:
            return _Glance(fault=self.unequal)
        try:
            claimed, norm, ahead, behind = self._slopes()
        except Exception:  # it has no float64 form
            return _Glance()
        slope = (ahead + behind) / 2
        gap, size = abs(claimed - slope), max(norm, abs(slope))
        if gap > _FAR * size and abs(ahead - behind) < _FAR * gap:  # or it is at a kink
            message = f"Along a random line its gradient gives the slope {claimed:.4g}, and its values {slope:.4g}."
            return _Glance(fault=Observation(Verdict.FAIL, Kind.INACCURATE, message))
        return _Glance(is_right=gap <= _NEAR * size)

    def _slopes(self) -> tuple[float, float, float, float]:
        """The slope by its gradient, the norm of that, and the slopes by a step to either side."""
        rng, xs = np.random.default_rng(0), list(map(to_real, self.model.given_arrays()))
        wide = RealMap(self.model.through_casts().with_true_slopes(), xs, [Like(x.shape, x.dtype) for x in xs])
        line, cotangents = ([rng.normal(size=x.shape) for x in group] for group in (xs, wide.outputs))

        def slope(step: float) -> float:
            moved = wide.values([x + step * v for x, v in zip(xs, line, strict=True)])
            return sum(np.vdot(g, y - z) for g, y, z in zip(cotangents, moved, wide.centre, strict=True)) / step

        gradients = wide.pull(xs, cotangents)
        norm = math.sqrt(sum(map(np.vdot, gradients, gradients)))
        return sum(map(np.vdot, gradients, line)), norm, slope(_STEP), slope(-_STEP)


class Joint:
    """Every rank makes one of its `own` model, and makes the same calls of it. All get the same answers."""

    def __init__(self, ranks: Any, own: Model) -> None:
        self._torch = part_of("torch", "joint_model")
        self._ranks, self._own, self._model = ranks, own, self._torch.JointModel(ranks, own)
        arrays = own.given_arrays()
        outputs = self._torch.with_gates(ranks, lambda: own.outputs(arrays))
        self.firsts = self._torch.connected(ranks, lambda: own.run(case_for(arrays, outputs, 0), Quantity.GRAD))
        # These are filled on rank 0 alone.
        self._arrays, self._outputs = ranks.gather(arrays), ranks.gather(outputs)
        self._leaves = ranks.gather([(leaf.name, leaf.domain) for leaf in own.call.arrays])

    def checked(self, check: Check, conventions: Sequence[Convention] = (), is_thorough: bool = True) -> list[Checked]:
        """What is found under the first convention that it keeps to. Or else, under the likeliest.

        Unless it `is_thorough`, a glance decides where it can.
        """
        return self._model.led(lambda: self._under_any(conventions or self._usual(), check, is_thorough))

    def _usual(self) -> Sequence[Convention]:
        """If the ranks are given nothing but copies, that says nothing about what is meant to be one variable."""
        variables = self._variables(REPLICATED)
        if all(len(copies) == self.firsts.count(self.firsts[copies[0][0]]) for copies in variables):
            return EVERY_CONVENTION
        has_copies = any(len(copies) > 1 for copies in self._results(REPLICATED))
        return (REPLICATED, SUMMED) if has_copies else (SUMMED, REPLICATED)

    def _variables(self, convention: Convention) -> list[Copies]:
        if not convention.joins_arrays:
            return _apart(self._arrays)
        return _grouped(self._arrays, lambda rank, i: (self.firsts[rank], self._leaves[rank][i][0]), _are_equal)

    def _results(self, convention: Convention) -> list[Copies]:
        if not convention.joins_results:
            return _apart(self._outputs)
        return _grouped(self._outputs, lambda rank, i: (self.firsts[rank], i), _are_copies)

    def _under_any(self, conventions: Sequence[Convention], check: Check, is_thorough: bool) -> list[Checked]:
        """The search for a wrong element takes long, so a glance at each comes first."""
        layouts = [(self._variables(one), self._results(one)) for one in conventions]
        wrong: list[tuple[_Way, Observation]] = []
        searched: list[Checked] = []
        for way in (self._way(*layout) for i, layout in enumerate(layouts) if layout not in layouts[:i]):
            glance = way.glance()
            if glance.fault:
                wrong.append((way, glance.fault))
                continue
            found = [] if glance.is_right and not is_thorough else check(way.model)
            if not any(one.seen.verdict.is_fault for one in found):
                return found
            searched = searched or found
        if searched:  # it is nearly right in that way
            return searched
        way, fault = wrong[0]
        return check(way.model) if is_thorough and not way.unequal else [Checked(Quantity.GRAD, 1, fault)]

    def _laid_out(self, variables: Sequence[Copies], results: Sequence[Copies]) -> Any:
        leaves = []
        for copies in variables:
            rank, i = copies[0]
            name, domain = self._leaves[rank][i]
            name = f"{name} on {_named(copies)}" if self._ranks.size > 1 else name
            leaves.append((Leaf(name, Role.DATA, self._arrays[rank][i], domain=domain), copies))
        return self._model.with_copies(leaves, results, self._outputs)

    def _case(self, model: Model, results: Sequence[Copies]) -> Case:
        return case_for(model.given_arrays(), [self._outputs[rank][i] for (rank, i), *_ in results], 0)

    def _way(self, variables: Sequence[Copies], results: Sequence[Copies]) -> _Way:
        """Copies must have one gradient. But shards are equal too, if they all start as zeros or as ones."""
        model, kept, fault = self._laid_out(variables, results), [], None
        outcomes = model.on_each(self._case(model, results), Quantity.GRAD)
        gradients = [zeros_for_missing(one.derivatives, own) for one, own in zip(outcomes, self._arrays, strict=True)]
        for copies, leaf in zip(variables, model.call.arrays, strict=True):
            (first, i), *others = copies
            odd = [rank for rank, j in others if not _are_copies(gradients[rank][j], gradients[first][i])]
            if odd and leaf.value.size > 1 and (leaf.value == leaf.value.flat[0]).all():
                kept += [[one] for one in copies]
                continue
            kept.append(copies)
            if odd:
                fault = _unequal(leaf.name, first, odd[0])  # the last is nearest to the cause
        return _Way(self._laid_out(kept, results), fault)

    def hands_on_copies(self) -> bool:
        """Whether all ranks are given the same arrays, and return them."""
        rows = [*self._arrays, *self._outputs]
        return self._ranks.exchange(
            all(len(row) == len(rows[0]) and all(map(_are_equal, row, rows[0])) for row in rows)
        )[0]

    def rule_calls(self) -> list[Any]:
        """This rank's hand-written rules, in a backward pass that gives the copies of a result one cotangent."""
        own: list[dict[int, Any]] = [{} for _ in self._outputs]
        for number, copies in enumerate(self._results(REPLICATED)):
            for rank, i in copies:
                own[rank][i] = case_for((), [self._outputs[rank][i]], number).cotangents
        cotangents = self._ranks.scatter([[g for i in sorted(one) for g in one[i]] for one in own])
        return self._torch.with_gates(self._ranks, lambda: self._torch.rule_calls(self._own, cotangents))


def _named(copies: Copies) -> str:
    return part_of("torch", "ranks").named([rank for rank, _ in copies])


def _unequal(name: str, first: int, other: int) -> Observation:
    message = f"The ranks hold copies of it, but its gradient on rank {other} is not that on rank {first}."
    cause = "a reduction is missing in the backward pass, so each rank has only its own share."
    return Observation(Verdict.FAIL, Kind.INACCURATE, message, argument=name, cause=cause)


def check_rule(
    ranks: Any, rule: Rule, conventions: Sequence[Convention] = EVERY_CONVENTION, is_thorough: bool = True
) -> list[Checked]:
    """Like `rules.check`, for one that every rank has called. It may lead from one convention to the other."""

    def check(model: Model) -> list[Checked]:
        maps = Maps(model, is_one_rule=True)
        return list(maps.check(maps.given, 1, 0))

    with opened(ranks, lambda: rules.as_a_model(rule, rule.function)) as own:
        joint = Joint(ranks, own)
        if len(set(joint.firsts)) < ranks.size:
            return joint.checked(check, conventions, is_thorough)
    each = ranks.exchange(ranks.each(lambda: rules.check(rule)))  # it has no collective
    faults = [_on_rank(one, rank) for rank, found in enumerate(each) for one in found if one.seen.verdict.is_fault]
    return faults or each[0]


def check_alone(rule: Rule) -> list[Checked]:
    """For one that not every rank has called. Raises if it has a collective."""
    if part_of("torch", "meeting").calls_a_collective(rule.function, rule.args, {}, 1):
        raise UsageError("It uses a collective, and the ranks do not all call the same rules.")
    return rules.check(rule)


def _on_rank(found: Checked, rank: int) -> Checked:
    return found._replace(seen=found.seen.but(evidence=(*found.seen.evidence, f"That is on rank {rank}.")))


@contextlib.contextmanager
def opened(ranks: Any, make: Callable[[], contextlib.AbstractContextManager[Model]]) -> Iterator[Model]:
    """Making a model runs its function, which all ranks must do together."""
    with contextlib.ExitStack() as stack:
        yield part_of("torch", "joint_model").with_gates(ranks, lambda: stack.enter_context(make()))
