"""The ways to make one array of the reference from the candidate's pieces and ranks, and which of them is meant.

Ranks that have the same tokens may hold copies of an array, shards of it, or shares of a sum. Nothing says which, so
each is tried, and the reference's own array decides.
"""

import enum
import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.formats import is_floating
from checks.frameworks.numbers import Numbers
from checks.models.closeness import as_rows, both_mask
from checks.models.gathering.pieces import Pieces
from checks.models.gathering.rows import Form, forms_like, forms_of, rows_for
from checks.models.gathering.sequences import NONE

CLOSE = 0.05  # a relative distance that is more than rounding makes, and less than a wrong layout does
_NEAR = 0.5  # shares whose sum is further from the reference are not taken for shares
_TINY = 1e-150  # it keeps a quotient finite, where all that is due is zero


class Held(enum.Enum):
    """How ranks hold an array."""

    COPIES = enum.auto()
    SHARDS = enum.auto()
    SHARES = enum.auto()  # of a sum


class Layout(NamedTuple):
    """What a gradient has in common with its value."""

    pieces: Pieces
    form: Form | None = None  # of the reference's array, if the pieces have tokens
    axis: int | None = None  # along which it is sharded
    is_interleaved: bool = False  # as the rows of a fused weight are, of which each rank has some of each part
    is_shared: bool = False  # by the rows of a batch, on either side. Its gradient is then a sum over those.


class Option(NamedTuple):
    array: Any
    layout: Layout
    held: Held
    distance: float  # from the reference's, relative to that
    source: np.ndarray | None = None  # the candidate's token for each row of the layout's form
    peer: int = 0  # whose copy it is, by its place in a group


class Sums(NamedTuple):
    """Over the rows of a table and of the one that is due, or over some of those rows together."""

    errors: Any  # the squares of their difference
    sizes: Any  # the squares of what is due
    products: Any  # the difference times what is due

    @property
    def distance(self) -> Any:
        """The relative error."""
        return np.sqrt(self.errors / (self.sizes + _TINY))

    @property
    def slope(self) -> Any:
        """The regression of the table on what is due."""
        return 1 + self.products / (self.sizes + _TINY)

    @property
    def rest(self) -> Any:
        """The relative error that the slope leaves."""
        left = np.maximum(self.errors - self.products * (self.slope - 1), 0)
        return np.sqrt(left / (self.slope**2 * self.sizes + _TINY))

    @property
    def is_a_multiple(self) -> bool:
        return bool(self.sizes > 0 and self.rest <= CLOSE)

    def grouped(self, groups: np.ndarray, count: int) -> "Sums":
        """`groups` has a number for each row. Rows with a negative one are left out."""
        return Sums(*(np.bincount(groups[groups >= 0], x[groups >= 0], count) for x in self))


def _sums(numbers: Numbers, x: Any, due: Any) -> Any:
    xp, x, due = numbers.xp, numbers.wide(x), numbers.wide(due)
    is_left_out = (xp.isinf(x) & (x == due)) | (xp.isnan(x) & xp.isnan(due)) | both_mask(xp, x, due)
    error, due = xp.where(is_left_out, 0, x - due), xp.where(is_left_out, 0, due)
    return xp.stack([(abs(error) ** 2).sum(-1), (abs(due) ** 2).sum(-1), (error * due.conj()).real.sum(-1)])


def sums_by_row(x: Any, due: Any, numbers: Numbers) -> Sums:
    """Of two tables. Any two masks count as equal."""
    step = max(numbers.at_once(x) // x.shape[1], 1)
    parts = [numbers.fused(_sums)(x[i : i + step], due[i : i + step]) for i in range(0, len(x), step)]
    errors, sizes, products = np.concatenate(list(map(numbers.on_the_host, parts)), 1)
    sizes, products = (np.nan_to_num(one, posinf=0, neginf=0) for one in (sizes, products))
    return Sums(np.where(np.isnan(errors), np.inf, errors), sizes, products)


def sums_of(x: Any, due: Any, numbers: Numbers) -> Sums:
    """Of two whole arrays."""
    if not math.prod(x.shape):
        return Sums(0.0, 0.0, 0.0)
    return Sums(*(one.sum() for one in sums_by_row(as_rows(x), as_rows(due), numbers)))


def sums_by_token(option: Option, own: Any, numbers: Numbers) -> tuple[Sums, np.ndarray]:
    """With the piece of each, which counts the calls of all groups of ranks. Without tokens, it is all one piece."""
    tokens, form, source = option.layout.pieces.split.tokens, option.layout.form, option.source
    if not tokens or not form or source is None:
        sums = sums_by_row(as_rows(option.array), as_rows(own), numbers)
        return sums, np.zeros(len(sums.errors), int)
    sums = sums_by_row(form.table_of(option.array, numbers), form.table_of(own, numbers), numbers)
    return sums, np.where(source == NONE, NONE, tokens.calls_of(source))


def distance(x: Any, due: Any, numbers: Numbers) -> float:
    return 0.0 if numbers.are_equal(x, due) else float(sums_of(x, due, numbers).distance)


def total(arrays: Sequence[Any], numbers: Numbers, divisor: float = 1) -> Any:
    """Their sum, rounded once."""
    wide = functools.reduce(operator.add, map(numbers.wide, arrays))
    return numbers.cast(wide / divisor, numbers.dtype_of(arrays[0]))


def are_copies(peers: Sequence[Any], numbers: Numbers) -> bool:
    return all(x is peers[0] or (x.shape == peers[0].shape and numbers.are_equal(x, peers[0])) for x in peers[1:])


def can_be_joined(shards: Sequence[Any], axis: int) -> bool:
    others = {(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in shards}
    return axis < shards[0].ndim and len(others) == 1


def taken(x: Any, order: np.ndarray, axis: int) -> Any:
    return x[(*[slice(None)] * axis, order)]


class _Joined(NamedTuple):
    """For each piece, one array in the place of its ranks'."""

    arrays: list[Any]
    held: Held
    peer: int = 0
    axis: int | None = None
    is_interleaved: bool = False


class Chooser(NamedTuple):
    """`orders` put the shards of fused weights in the reference's order, by the length of their axis."""

    numbers: Numbers
    orders: Mapping[int, np.ndarray]

    def _joined(self, arrays: Sequence[Sequence[Any]], equal_shares: bool) -> Iterator[_Joined]:
        """`arrays` are by piece, and then by rank within its group."""
        numbers, count = self.numbers, min(map(len, arrays))
        is_one = all(are_copies(peers, numbers) for peers in arrays)
        for peer in range(1 if is_one else count):
            yield _Joined([peers[peer] for peers in arrays], Held.COPIES, peer)
        if count == 1:
            return
        for axis in range(arrays[0][0].ndim):
            if all(can_be_joined(peers, axis) for peers in arrays):
                whole = [numbers.xp.concatenate(list(peers), axis) for peers in arrays]
                yield _Joined(whole, Held.SHARDS, axis=axis)
                if (order := self.orders.get(whole[0].shape[axis])) is not None:
                    yield _Joined([taken(x, order, axis) for x in whole], Held.SHARDS, axis=axis, is_interleaved=True)
        have_one_shape = all(len({tuple(x.shape) for x in peers}) == 1 for peers in arrays)
        if have_one_shape and is_floating(arrays[0][0]) and (equal_shares or not is_one):
            yield _Joined([total(peers, numbers) for peers in arrays], Held.SHARES)

    def _laid_out(self, joined: _Joined, pieces: Pieces, own: Any, known: Layout | None) -> Iterator[Option]:
        numbers, tokens = self.numbers, pieces.split.tokens
        layout = Layout(pieces, None, joined.axis, joined.is_interleaved)
        if known and (known.axis, known.is_interleaved) != (joined.axis, joined.is_interleaved):
            return
        if tokens is None:
            if tuple(joined.arrays[0].shape) == tuple(own.shape):
                yield Option(joined.arrays[0], layout, joined.held, distance(joined.arrays[0], own, numbers))
            return
        sources = tokens.sources[pieces.call]
        for form in [known.form] if known and known.form else forms_of(own.shape, sources.shape):
            forms = forms_like(form, [x.shape for x in joined.arrays], tokens.grids)
            if forms and (found := rows_for(zip(joined.arrays, forms, strict=True), sources, form, own, numbers)):
                x, source = found
                layout = layout._replace(form=form, is_shared=any(one.copies > 1 for one in (form, *forms)))
                yield Option(x, layout, joined.held, distance(x, own, numbers), source)

    def options(
        self,
        pieces: Pieces,
        arrays: Sequence[Sequence[Any]],
        own: Any,
        known: Layout | None = None,
        equal_shares: bool = False,
    ) -> list[Option]:
        """The best for each way in which ranks may hold it. `known` is the layout of its value, if it is a gradient.

        With `equal_shares`, ranks that all hold the same may hold shares of a sum.
        """
        found = []
        for joined in self._joined(arrays, equal_shares):
            if best := min(self._laid_out(joined, pieces, own, known), key=lambda one: one.distance, default=None):
                found.append(best._replace(peer=joined.peer))
        return found


def chosen(options: Sequence[Option]) -> Option | None:
    """The nearest. If that is a copy, it is the worst of the copies, since each of them should be right."""
    options = [one for one in options if one.held is not Held.SHARES or one.distance < _NEAR]
    nearest = min(options, key=lambda one: one.distance, default=None)
    if nearest is None or nearest.held is not Held.COPIES:
        return nearest
    copies = [one for one in options if one.held is Held.COPIES and one.layout.pieces is nearest.layout.pieces]
    return max(copies, key=lambda one: one.distance)
