"""The law of batching: `vmap` of a function gives what a loop over it gives."""

import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import Case, Operands
from checks.core.errors import Unsupported
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.frameworks.transforms import Pending
from checks.laws.trial import ITEMS, Claim, Trial, Way

Index = tuple[int, ...]  # of one item in a batch, or in nested ones
_LEAST_SIZE = 4  # of a batch whose size is free. Its second item is then in no place that reversing it would keep.
_MOST_OTHER_SIZES = 2  # for each array that is batched alone
_LARGEST_SIZE = 256  # of a batch that is as long as a dimension
_MOST_ELEMENTS, _MOST_IN_A_LONG_BATCH = 2**24, 2**19  # in all the arrays of a short batch, and of such a one
_NESTED_SIZES = 2, 3


def _compared(size: int) -> tuple[int, int]:
    """The items of a batch that are held to a loop. A rule that is wrong is seldom so for the first one."""
    return 1, size - 1 if size > 2 else 0


class Axis(enum.StrEnum):
    """Where the arrays have their batch."""

    FIRST = "on the first axis"
    LAST = "on the last axis"
    MIXED = "on different axes"

    def of(self, position: int, x: Any) -> int:
        if self is Axis.MIXED:
            return (position + 1) % (x.ndim + 1)
        return x.ndim if self is Axis.LAST else 0


class Level(NamedTuple):
    """One `vmap`."""

    positions: Sequence[int]  # of the arrays that it batches
    axis: Axis
    size: int


class Order(enum.Enum):
    """How `vmap` is composed with the derivative. A function that lacks one may have the next."""

    VMAP_OUTSIDE = enum.auto()
    VMAP_INSIDE = enum.auto()
    VALUE_ALONE = enum.auto()


@dataclasses.dataclass(frozen=True)
class _Batch:
    trial: Trial
    levels: Sequence[Level]  # the outermost comes first. Only the innermost may have another axis than the first.

    def _item(self, index: Index, position: int | None = None) -> int:
        """The case from which an array comes at this index. Cotangents and tangents differ at every index."""
        pairs = enumerate(zip(index, self.levels, strict=True), 1)
        return sum(step * i for step, (i, level) in pairs if position is None or position in level.positions) % ITEMS

    def case_at(self, index: Index) -> Case:
        positions = range(len(self.trial.case.arrays))
        return self.trial.mixed(tuple(self._item(index, i) for i in positions), self._item(index))

    @property
    def compared(self) -> list[Index]:
        return list(itertools.product(*(_compared(level.size) for level in self.levels)))

    def _stacked(self, item: Callable[[Index], Any], levels: Sequence[bool]) -> Any:
        """With a leading axis for each of the levels that is True."""
        sizes = [level.size if has_it else 1 for level, has_it in zip(self.levels, levels, strict=True)]
        items = np.stack(list(map(item, np.ndindex(*sizes))))
        return items.reshape((*itertools.compress(sizes, levels), *items.shape[1:]))

    def arrays(self) -> list[Any]:
        def stacked(position: int) -> Any:
            levels = [position in level.positions for level in self.levels]
            return self._stacked(lambda at: self.trial.cases[self._item(at, position)].arrays[position], levels)

        return list(map(stacked, range(len(self.trial.case.arrays))))

    def directions(self, items: Callable[[Index], Sequence[Any]]) -> list[Any]:
        """Cotangents or tangents, which every level batches."""
        items = functools.cache(items)

        def stacked(position: int) -> Any:
            return self._stacked(lambda at: items(at)[position], [True] * len(self.levels))

        return list(map(stacked, range(len(items(self.compared[0])))))

    def vmapped(self, function: Callable[..., Any], more: tuple[Any, ...] = ()) -> Callable[..., Any]:
        """It takes the list of the arrays, and then whatever has the axes `more`.

        A batch comes on the first axis and is moved to its own, so that each item lies in memory as it does alone.
        """
        for level in reversed(self.levels):
            function = self._under(level, function, more)
        return function

    def _under(self, level: Level, function: Callable[..., Any], more: tuple[Any, ...]) -> Callable[..., Any]:
        arrays, moveaxis = self.trial.case.arrays, self.trial.transforms.moveaxis
        axes = [level.axis.of(i, x) if i in level.positions else None for i, x in enumerate(arrays)]
        mapped = self.trial.transforms.vmap(function, (axes, *more))

        def moved(own: list[Any], *others: Any) -> Any:
            return mapped([moveaxis(x, 0, axis) if axis else x for x, axis in zip(own, axes, strict=True)], *others)

        return moved

    def flat(self, *arrays: Any) -> list[Any]:
        return self.vmapped(lambda own: self.trial.transforms.flat(*own))(list(arrays))

    def __str__(self) -> str:
        return ", around ".join(
            f"vmap of {self.trial.listed(level.positions)} ({level.size} items {level.axis})" for level in self.levels
        )


def _at(results: Sequence[Any], index: Index) -> list[Any]:
    """A result that has no such item is given whole, and so has a wrong shape."""
    return [np.asarray(y[index]) if all(map(operator.lt, index, y.shape)) else y for y in results]


def _value_alone(batch: _Batch) -> Way:
    def claims(found: Evaluation) -> list[Claim]:
        return [Claim(batch.case_at(index), _at(found.values, index)) for index in batch.compared]

    run = batch.trial.transforms.prepared(
        batch.trial.computing(batch.flat, Quantity.VALUE, ()), Operands(batch.arrays())
    )
    return Way(f"Under {batch}", Quantity.VALUE, run, claims)


def _vmap_outside(batch: _Batch) -> Way:
    """Each item has a derivative of its own, as gradients for each example of a batch are taken."""
    trial, quantity, moved = batch.trial, batch.trial.quantity, batch.trial.differentiated

    def of_one_item(arrays: list[Any], directions: list[Any]) -> tuple[Any, ...]:
        tangents = list(map(dict(zip(moved, directions, strict=False)).get, range(len(arrays))))
        operands = Operands(arrays, directions) if quantity is Quantity.GRAD else Operands(arrays, (), tangents)
        return tuple(trial.transforms.derive(trial.transforms.flat, quantity, operands, moved))

    def compute(operands: Operands) -> Evaluation:
        directions = list(operands.cotangents or operands.tangents)
        return Evaluation(*batch.vmapped(of_one_item, (0,))(list(operands.arrays), directions))

    def claims(found: Evaluation) -> Iterator[Claim]:
        for index in batch.compared:
            derivatives = trial.placed(_at(found.derivatives, index), quantity, moved)
            yield Claim(batch.case_at(index), _at(found.values, index), derivatives)

    if quantity is Quantity.GRAD:
        operands = Operands(batch.arrays(), batch.directions(lambda at: batch.case_at(at).cotangents))
    else:
        operands = Operands(
            batch.arrays(), (), batch.directions(lambda at: [batch.case_at(at).tangents[i] for i in moved])
        )
    return Way(f"Under {batch}, around the derivative", quantity, trial.transforms.prepared(compute, operands), claims)


def _vmap_inside(batch: _Batch) -> Way:
    """Only one item has a cotangent. So an array that all share has that item's gradient, and other items have none."""
    trial, moved = batch.trial, batch.trial.differentiated
    chosen = batch.compared[0]
    zeros = tuple(map(np.zeros_like, trial.case.cotangents))

    def gradient_at(index: Index, position: int, gradient: Any) -> Any:
        levels = [position in level.positions for level in batch.levels]
        own, of_the_chosen = (tuple(itertools.compress(one, levels)) for one in (index, chosen))
        return np.asarray(gradient[own]) if index == chosen or own != of_the_chosen else None

    def claims(found: Evaluation) -> Iterator[Claim]:
        for index in batch.compared:
            case = batch.case_at(index)
            gradients = [gradient_at(index, i, g) for i, g in zip(moved, found.derivatives, strict=True)]
            case = case if index == chosen else dataclasses.replace(case, cotangents=zeros)
            yield Claim(case, _at(found.values, index), trial.placed(gradients, Quantity.GRAD, moved))

    cotangents = batch.directions(lambda at: batch.case_at(at).cotangents if at == chosen else zeros)
    compute = trial.computing(batch.flat, Quantity.GRAD, moved)
    run = trial.transforms.prepared(compute, Operands(batch.arrays(), cotangents))
    return Way(f"Under {batch}, inside the gradient", Quantity.GRAD, run, claims)


def _unless_a_loop_raises(batch: _Batch, run: Pending) -> Evaluation:
    """Arrays of different cases need not go together. If they do not, the error is not that of `vmap`."""
    try:
        return run()
    except Exception:
        for index in np.ndindex(*(min(level.size, ITEMS) for level in batch.levels)):
            batch.trial.plain(batch.case_at(index), batch.trial.quantity)
        raise


def _way(trial: Trial, levels: Sequence[Level], order: Order) -> Way:
    """If that is not supported, the same is tried on the first axis, and then in the next order."""
    if trial.quantity is Quantity.VALUE or (order is Order.VMAP_INSIDE and trial.quantity is Quantity.JVP):
        order = Order.VALUE_ALONE
    make = {Order.VMAP_OUTSIDE: _vmap_outside, Order.VMAP_INSIDE: _vmap_inside, Order.VALUE_ALONE: _value_alone}
    batch = _Batch(trial, levels)
    way = make[order](batch)
    way = dataclasses.replace(way, run=functools.partial(_unless_a_loop_raises, batch, way.run))
    if order is not Order.VALUE_ALONE:
        return dataclasses.replace(way, simpler=functools.partial(_way, trial, levels, Order(order.value + 1)))
    in_front = [level._replace(axis=Axis.FIRST) for level in levels]
    simpler = functools.partial(_way, trial, in_front, Order.VMAP_OUTSIDE)
    return way if in_front == list(levels) else dataclasses.replace(way, simpler=simpler)


def _many_directions(trial: Trial, quantity: Quantity, axis: Axis, size: int) -> Way:
    """The arrays stay as they are, and only cotangents or tangents are batched. That is how a Jacobian is taken."""
    transforms, moved = trial.transforms, trial.differentiated
    cases = [trial.mixed((0,) * len(trial.case.arrays), i % ITEMS) for i in range(size)]
    each = [case.cotangents if quantity is Quantity.GRAD else [case.tangents[i] for i in moved] for case in cases]
    axes = [axis.of(i, x) for i, x in enumerate(each[0])]
    stacks = list(map(np.stack, zip(*each, strict=True)))

    def compute(operands: Operands) -> Evaluation:
        batches = [
            transforms.moveaxis(x, 0, at) for x, at in zip(operands.cotangents or operands.tangents, axes, strict=True)
        ]
        if quantity is Quantity.GRAD:
            return Evaluation([], transforms.for_each_cotangent(Operands(operands.arrays, batches), axes, moved))

        def pushed(given: list[Any]) -> Sequence[Any]:
            tangents = list(map(dict(zip(moved, given, strict=True)).get, range(len(operands.arrays))))
            return transforms.derive(transforms.flat, quantity, Operands(operands.arrays, (), tangents), ()).derivatives

        return Evaluation([], transforms.vmap(pushed, (axes,))(batches))

    def claims(found: Evaluation) -> Iterator[Claim]:
        for i in _compared(size):
            yield Claim(cases[i], [], trial.placed(_at(found.derivatives, (i,)), quantity, moved))

    arrays, what = trial.case.arrays, "cotangents" if quantity is Quantity.GRAD else "tangents"
    operands = Operands(arrays, stacks) if quantity is Quantity.GRAD else Operands(arrays, (), stacks)
    how = f"Under vmap of the {what} alone ({size} items {axis})"
    simpler = None if axis is Axis.FIRST else functools.partial(_many_directions, trial, quantity, Axis.FIRST, size)
    return Way(how, quantity, transforms.prepared(compute, operands), claims, simpler)


class _Sizes:
    """A rule that mistakes the batch for a dimension raises an error at one size, and is silently wrong at another."""

    def __init__(self, trial: Trial) -> None:
        self._arrays = trial.case.arrays
        every = (*self._arrays, *trial.case.cotangents)
        elements = max(sum(x.size for x in every), 1)
        self._longest = min(_MOST_IN_A_LONG_BATCH // elements, _LARGEST_SIZE)
        dimensions = {n for x in every for n in x.shape}
        self.unlike_any = next(n for n in itertools.count(_LEAST_SIZE) if n not in dimensions)
        if self.unlike_any * elements > _MOST_ELEMENTS:
            raise Unsupported("its arrays are too large for a batch of them. Check it on smaller ones too")

    def like(self, axis: Axis, positions: Sequence[int]) -> int:
        """As long as the first dimension of these arrays or else of the others, or as their last."""
        shapes = [x.shape for x in (*(self._arrays[i] for i in positions), *self._arrays)]
        lengths = [n for shape in shapes for n in (shape[::-1] if axis is Axis.LAST else shape)]
        return next((n for n in lengths if 1 < n <= self._longest), self.unlike_any)

    def like_the_others(self, positions: Sequence[int]) -> list[int]:
        """The first dimensions of the arrays that are not batched, which a rule may take for the batch."""
        found = dict.fromkeys(self.like(Axis.FIRST, [i]) for i in range(len(self._arrays)) if i not in positions)
        return [size for size in found if size != self.like(Axis.FIRST, positions)][:_MOST_OTHER_SIZES]


def ways(trial: Trial) -> Iterator[Way]:
    """Raises what the simplest `vmap` of the function raises."""
    sizes, every = _Sizes(trial), range(len(trial.case.arrays))
    floating = [i for i in trial.floating if not trial.function.call.may_write(i)] or trial.floating or list(every)
    together = [i for i in every if i in floating or trial.function.call.may_write(i)]
    simplest = [Level(together, Axis.FIRST, sizes.unlike_any)]
    batch = _Batch(trial, simplest)
    trial.transforms.rehearse(trial.computing(batch.flat, Quantity.VALUE, ()), Operands(batch.arrays()))

    def as_long_as_a_dimension(positions: Sequence[int], axis: Axis) -> list[Level]:
        return [Level(positions, axis, sizes.like(axis, positions))]

    yield _way(trial, simplest, Order.VMAP_OUTSIDE)
    yield _way(trial, as_long_as_a_dimension(together, Axis.LAST), Order.VMAP_INSIDE)
    integers = tuple(i for i in every if i not in trial.floating)  # lengths and tables are valid only together
    alone = list(filter(None, [*trial.groups(trial.floating), integers]))
    alone = alone if len(alone) > 1 else []
    has_gradients = trial.tries_every_way or bool(trial.hand_written)  # the framework's own have had their turn above
    for positions in alone:
        order = Order.VMAP_INSIDE if has_gradients else Order.VALUE_ALONE
        yield _way(trial, as_long_as_a_dimension(positions, Axis.FIRST), order)
    outer, inner = (floating[:1], floating[1:]) if len(floating) > 1 else (together, together)
    nested = list(map(Level, (outer, inner), (Axis.FIRST, Axis.LAST), _NESTED_SIZES))
    yield _way(trial, nested, Order.VMAP_OUTSIDE if has_gradients else Order.VALUE_ALONE)
    if trial.tries_every_way:
        yield _way(trial, as_long_as_a_dimension(every, Axis.MIXED if alone else Axis.FIRST), Order.VMAP_OUTSIDE)
        for positions in alone:
            yield _way(trial, [Level(positions, Axis.LAST, sizes.unlike_any)], Order.VMAP_OUTSIDE)
            for size in sizes.like_the_others(positions):
                yield _way(trial, [Level(positions, Axis.FIRST, size)], Order.VMAP_OUTSIDE)


def ways_of_a_jacobian(trial: Trial) -> Iterator[Way]:
    """These do not need the function's forward pass to support `vmap`."""
    sizes = _Sizes(trial)
    for quantity in filter(trial.has, (Quantity.GRAD, Quantity.JVP) if trial.tries_every_way else ()):
        yield _many_directions(trial, quantity, Axis.FIRST, sizes.like(Axis.FIRST, ()))
        yield _many_directions(trial, quantity, Axis.LAST, sizes.unlike_any)
