"""What can be read off a program without running it."""

import collections
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from checks.core.formats import FLOAT32, Format, coarsest, is_floating
from checks.program.program import Node, Program, Recording, Source
from checks.program.step import Step, StepKind, Tag

_PRODUCTS_PER_ELEMENT = 256  # multiply-adds that a matrix product does while another step makes one element
_FACTORED_PER_ELEMENT = 2  # multiply-adds of a factorisation, which is far slower than a product
_SORT_COST = 30  # elements of another step: the comparisons, and the probes at its many ties
_FUSED_STEPS = 4  # that a fused op is taken apart into, about
_FILLED_PER_ELEMENT = 4  # zeros that the backward pass of a slice writes while another step makes one element
_LEAST_TURNS = 8  # a step that is taken this often at one site is in a loop
_PYTHON_TURN_COST = 4  # a step in a Python loop costs as much as this many in a rolled one


class Stretch(NamedTuple):
    """An axis that is indexed by positions which no argument gives: fixed ones, or those that a sort has found."""

    positions: int
    length: int
    is_sorted: bool

    @property
    def block(self) -> int:
        """The positions for each entry, as 64 for `arange(n) // 64`. It is 0 where the table may as well be longer."""
        if self.length < 2 or self.positions % self.length:
            return 0
        return self.positions // self.length if self.is_sorted or self.positions > self.length else 0


@dataclasses.dataclass(frozen=True)
class Survey:
    """What the steps of a function's value are like."""

    kinds: frozenset[StepKind]
    tags: frozenset[Tag] = frozenset()
    computed: Format | None = None  # the coarsest format in which it does arithmetic on its arguments
    stored: Format | None = None  # the coarsest that they pass through at all
    largest: int = 0  # elements in one array
    work: int = 0  # elements that its steps compute in all, with products and sorts weighted by their cost
    turns: int = 0  # steps inside loops, counted at each turn
    squares: int = 0  # if it is a norm, the terms of its longest sum
    scans: bool = False  # it is a recurrence, which kernels compute in a parallel form
    loops_in_half: bool = False  # it has a loop that computes in a half type
    mixes: bool = True  # an element of its result may depend on several positions of an argument
    reads_values: bool = False  # Python code looks at its floating values, so no part of a batch stands for itself
    may_return_constants: bool = False  # some elements of a result may be picked or filled in, and not computed
    cuts_factors: bool = False  # the library's settings let one of its products run in TF32
    logits: frozenset[int] = frozenset()  # the arguments that are added into the scores of a softmax
    gates: frozenset[int] = frozenset()  # the arguments that are only made into gates
    marks: frozenset[tuple[int, int]] = frozenset()  # arguments, each with a negative integer that is looked for in it
    indices: frozenset[tuple[int, int]] = frozenset()  # arguments, each with the length of an axis that it indexes
    looked_up: frozenset[int] = frozenset()  # the lengths of the axes that anything made from integer arguments indexes
    stretches: tuple[Stretch, ...] = ()

    def reads_a_cache(self, arrays: Sequence[Any]) -> bool:
        """Such a function masks, and gets queries, keys, values, and integers that say where its tokens are."""
        has_integers = any(x.dtype.kind in "iu" for x in arrays) and not self.marks
        has_three_arrays = sum(is_floating(x) and len(x.shape) > 1 for x in arrays) >= 3
        return Tag.SELECTS in self.tags and has_integers and has_three_arrays


def survey_of(recording: Recording, arguments: Sequence[Source], outputs: Sequence[Source]) -> Survey:
    program = Program([*outputs, *recording.reads, *recording.carried])
    steps = {node: node.step for node in program.nodes if node.step}
    real = {node: step for node, step in steps.items() if Tag.VIEW not in step.tags}
    varying = _downstream(steps, [x.node for x in arguments if is_floating(x.like)])
    moved = [step for node, step in real.items() if node in varying]
    # Positions that a comparison or a sort has found always lie inside their axis.
    counting = {
        node: step
        for node, step in steps.items()
        if step.kind is not StepKind.COMPARISON and Tag.SORTS not in step.tags
    }
    counted = _downstream(counting, [x.node for x in arguments if not is_floating(x.like)])
    repeats = _repeats(steps)
    looped = {node: step for node, step in steps.items() if repeats[node] * node.turns > 1}
    readers = _readers(steps, arguments)
    kinds = {step.kind for step in steps.values()}
    if any(step.formula and Tag.MIXES in step.tags for step in real.values()):
        kinds.add(StepKind.SUM)
    return Survey(
        kinds=frozenset(kinds),
        tags=program.tags,
        computed=coarsest(step.format for step in moved if step.kind.computes and Tag.BRANCHES not in step.tags),
        stored=coarsest(step.format for step in moved),
        # The backward pass keeps what a loop computes at every turn.
        largest=max((step.size * node.turns * repeats[node] for node, step in real.items()), default=0),
        work=sum(node.turns * _work(node, step, repeats[node] > 1) for node, step in steps.items()),
        turns=sum(node.turns if node.turns > 1 else _PYTHON_TURN_COST for node in looped if node in real),
        squares=squares_in(moved),
        scans=_is_a_recurrence([step for node, step in steps.items() if node in looped or node.is_in_a_scan]),
        loops_in_half=any(step.kind.computes and _is_half(step.format) for step in looped.values()),
        mixes=any(Tag.MIXES in step.tags for step in moved),
        reads_values=any(x.node in varying for x in recording.reads),
        may_return_constants=not _are_all_computed(outputs),
        cuts_factors=any(step.factors for step in real.values()),
        logits=frozenset(i for i, own in enumerate(readers) if _make_a_softmax([steps[node] for node in own])),
        gates=frozenset(i for i, own in enumerate(readers) if _make_only_gates([steps[node] for node in own])),
        marks=frozenset((i, mark) for i, own in enumerate(readers) for node in own for mark in _marks_in(node)),
        indices=frozenset(_indices(steps, arguments)),
        stretches=tuple(_stretches(steps, arguments)),
        looked_up=frozenset(
            n for node, step in steps.items() for i, n in step.indexes if node.inputs[i].node in counted
        ),
    )


def _are_all_computed(outputs: Sequence[Source]) -> bool:
    """Whether the last step of each element rounds, casts and views aside."""
    waiting, seen = [source.node for source in outputs], set[Node]()
    while waiting:
        node = waiting.pop()
        step = node.step
        if step is None or Tag.BRANCHES in step.tags:
            return False
        if step.kind.computes or node in seen:
            continue
        if step.kind is not StepKind.CAST and Tag.VIEW not in step.tags:
            return False
        seen.add(node)
        waiting += [source.node for source in node.inputs]
    return True


def squares_in(steps: Collection[Step]) -> int:
    """The terms of their longest sum, if they make a norm: a sum of squares, with quotients and roots at most."""
    computing = [step for step in steps if step.kind.computes]
    is_plain = all(step.kind in (StepKind.ARITHMETIC, StepKind.SUM) or Tag.ALGEBRAIC in step.tags for step in computing)
    longest = max((step.terms for step in computing), default=1)
    return longest if is_plain and longest > 1 and any(Tag.SQUARES in step.tags for step in computing) else 0


def _is_half(format: Format | None) -> bool:
    return format is not None and format.eps > FLOAT32.eps


def _downstream(steps: dict[Node, Step], starts: Collection[Node]) -> set[Node]:
    """These, and the nodes that depend on them."""
    reached = set(starts)
    for node in steps:
        if any(x.node in reached for x in node.inputs):
            reached.add(node)
    return reached


def _arguments_in(
    steps: dict[Node, Step], arguments: Sequence[Source], passes_on: Callable[[Step, int], bool]
) -> dict[Node, set[int]]:
    """The arguments that reach each node. `passes_on` says whether a step lets its operand at a position through."""
    held = collections.defaultdict(set)
    for i, x in enumerate(arguments):
        held[x.node].add(i)
    for node, step in steps.items():
        for position, x in enumerate(node.inputs):
            if passes_on(step, position):
                held[node] |= held[x.node]
    return held


def _readers(steps: dict[Node, Step], arguments: Sequence[Source]) -> list[list[Node]]:
    """For each argument, the steps that get it, or what keeps its masks."""
    held = _arguments_in(steps, arguments, lambda step, _: Tag.KEEPS_MASKS in step.tags)
    readers: list[list[Node]] = [[] for _ in arguments]
    for node in steps:
        for i in {i for x in node.inputs for i in held[x.node]}:
            readers[i].append(node)
    return readers


def _indices(steps: dict[Node, Step], arguments: Sequence[Source]) -> Iterator[tuple[int, int]]:
    """Arguments, each with the length of an axis that its own numbers point into, however they are arranged or cast."""
    held = _arguments_in(steps, arguments, _keeps_the_numbers)
    for node, step in steps.items():
        for position, length in step.indexes:
            yield from ((i, length) for i in held[node.inputs[position].node])


def _stretches(steps: dict[Node, Step], arguments: Sequence[Source]) -> Iterator[Stretch]:
    unsorted = {node: step for node, step in steps.items() if Tag.SORTS not in step.tags}
    given, of_numbers = (_downstream(own, [x.node for x in arguments]) for own in (steps, unsorted))
    for node, step in steps.items():
        for position, length in step.indexes:
            index = node.inputs[position]
            count, is_sorted = math.prod(index.like.shape), index.node in given
            is_a_line = count in index.like.shape  # and no table of distances
            if node in given and index.node not in of_numbers and (is_a_line or is_sorted):
                yield Stretch(count, length, is_sorted)


def _keeps_the_numbers(step: Step, position: int) -> bool:
    """Whether the step's result is made of this operand's own numbers. An index only chooses among another's."""
    if position in dict(step.indexes):
        return False
    only_picks = step.kind is StepKind.EXACT and Tag.MIXES not in step.tags
    return only_picks or Tag.VIEW in step.tags or Tag.ARRANGES in step.tags


def _repeats(steps: dict[Node, Step]) -> dict[Node, int]:
    """How often a Python loop takes each step, and 1 outside loops. Finding a site takes time, so few are asked."""
    alike = collections.defaultdict(list)
    for node, step in steps.items():
        alike[step.name, step.size].append(node)
    found = dict.fromkeys(steps, 1)
    for nodes in alike.values():
        sites = {node: steps[node].place.site for node in nodes} if len(nodes) >= _LEAST_TURNS else {}
        counts = collections.Counter(filter(None, sites.values()))
        found |= {node: counts[site] for node, site in sites.items() if counts[site] >= _LEAST_TURNS}
    return found


def _work(node: Node, step: Step, is_repeated: bool) -> int:
    first = node.inputs[0].like.shape if node.inputs else ()
    if Tag.SLICES in step.tags and is_repeated:
        return math.prod(first) // _FILLED_PER_ELEMENT
    if Tag.VIEW in step.tags:
        return 0
    if Tag.SORTS in step.tags:
        return _SORT_COST * math.prod(first)
    work = step.size * (_FUSED_STEPS if step.formula else 1)
    if step.kind is StepKind.PRODUCT:
        return work + step.size * step.terms // _PRODUCTS_PER_ELEMENT
    if Tag.FACTORISES in step.tags and first:
        return work + step.size * first[-1] // _FACTORED_PER_ELEMENT
    return work


def _is_a_recurrence(looped: Collection[Step]) -> bool:
    """Each turn of one adds to a state. It also reads a smaller result from that, or multiplies it by its own item."""
    tags = frozenset[Tag]().union(*(step.tags for step in looped))
    sizes = {step.size for step in looped if Tag.VIEW not in step.tags and Tag.SLICES not in step.tags}
    return Tag.ADDS in tags and (len(sizes) > 1 or {Tag.MULTIPLIES, Tag.SLICES} <= tags)


def _make_a_softmax(readers: Sequence[Step]) -> bool:
    return all(any(tag in step.tags for step in readers) for tag in (Tag.MAXIMUM, Tag.EXPONENTIAL))


def _make_only_gates(readers: Sequence[Step]) -> bool:
    users = [step for step in readers if Tag.KEEPS_MASKS not in step.tags and Tag.VIEW not in step.tags]
    return bool(users) and all(Tag.MAKES_A_GATE in step.tags for step in users)


def _marks_in(node: Node) -> Iterator[int]:
    """The negative integers that a step looks for, such as a loss's `ignore_index`."""
    assert node.step
    if node.step.looks_for is not None:
        yield node.step.looks_for
    if Tag.TESTS in node.step.tags:
        constants = [x.node.contents for x in node.inputs if x.node.is_constant]
        yield from (int(x) for x in constants if not x.shape and str(x.dtype).startswith("int") and x < 0)
