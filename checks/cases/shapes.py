"""The shapes that a reference is tried at."""

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from checks.core.errors import UsageError
from checks.core.spec import Shapes, Spec

TALL = 4099  # rows: a prime just above 2^12, where a half-type sum over the batch has long since stalled
LONG = 8195  # just above the largest usual block
_RACING_ROWS = 64
_DRAWN_ROWS, _DRAWN_COLUMNS = 128, 1024  # whole tiles, and more than 2^16 elements, after which a counter may wrap
_ODD_ROWS = 43  # a prime, which leaves a remainder however a kernel divides its batch
_MOST_LISTED = 8
_BUDGET = 2**16  # elements in the largest array of a generated shape
# (along, batch, others): just over and under the sizes of vectors, warps and blocks, and one size that fits them all.
_RAGGED = [(33, 5, 3), (7, 3, 5), (127, 7, 33), (257, 33, 7), (1024, 2, 4)]


def _largest(spec: Spec, changes: Mapping[str, int]) -> int:
    return max(math.prod(shape) for i, shape in enumerate(spec.shapes(changes)) if i not in spec.stored)


def _shapes(spec: Spec, **roles: int) -> Shapes:
    """With each of the groups batch, along and others at the size given for it."""
    groups = {"others": spec.others, "batch": spec.batch, "along": spec.along}
    changes = {name: roles[role] for role, names in groups.items() if role in roles for name in names}
    # Whatever is not the point of this shape gives way until the arrays are small enough.
    yielding = [name for name in (*spec.batch, *spec.others, *spec.along) if changes.get(name) != max(roles.values())]
    while yielding and _largest(spec, changes) > max(_BUDGET, 2 * spec.longest):
        sizes = {**spec.sizes, **changes}
        widest = max(yielding, key=sizes.__getitem__)
        if sizes[widest] <= 2:
            break
        changes[widest] = sizes[widest] // 2
    return spec.shapes(changes)


def variations(spec: Spec, brief: bool) -> Iterator[tuple[str, str, Shapes]]:
    """Family, variant and shapes. `brief` keeps one shape of each family."""
    kept = slice(1 if brief else None)
    if spec.batch and not all(spec.all_sizes(dict.fromkeys(spec.batch, 0)).values()):
        yield "empty", "batch", spec.shapes(dict.fromkeys(spec.batch, 0))
    if spec.hollow and not brief:
        yield "empty", "rows", spec.shapes(dict.fromkeys(spec.along, 0))
    yield "single", "all", _shapes(spec, batch=1, along=1, others=1)
    if not brief:
        yield "single", "batch", _shapes(spec, batch=1)
        yield "single", "along", _shapes(spec, along=1)
    for length, count, other in _RAGGED[kept]:
        yield "ragged", str(length), _shapes(spec, along=length, batch=count, others=other)
    for length in sorted({min(spec.longest, LONG), spec.longest})[kept]:
        yield "long", str(length), _shapes(spec, along=length, batch=2, others=2)
    if spec.batch != spec.along:
        yield tall(spec, min(TALL, spec.longest))


def listed(spec: Spec) -> Iterator[tuple[str, int]]:
    """Each size that the user has allowed a dimension. Of many, the first two: other families find the rest."""
    for name in spec.listed:
        allowed = spec.allowed[name]
        yield from ((name, n) for n in (allowed if len(allowed) <= _MOST_LISTED else allowed[:2]) if n)


def odd_batch(spec: Spec) -> Shapes:
    """The other dimensions keep their proportions, from which a kernel may work out how to divide its batch."""
    return spec.shapes(dict.fromkeys(spec.batch, _ODD_ROWS))


def tall(spec: Spec, rows: int = TALL) -> tuple[str, str, Shapes]:
    return "tall", str(rows), _shapes(spec, batch=rows, along=8, others=2)


def wide(spec: Spec) -> Shapes:
    """Several warps in a row, and many blocks: where races are."""
    if spec.others:  # which of them is a row is not known
        return spec.shapes(dict.fromkeys(spec.batch, _RACING_ROWS))
    return _shapes(spec, along=_RAGGED[-1][0], batch=_RACING_ROWS)


def drawn_rows(spec: Spec) -> Shapes:
    if spec.batch == spec.along:
        is_a_vector = len(spec.arg_list[0].dims.split()) == 1
        return spec.shapes(dict.fromkeys(spec.along, _DRAWN_ROWS * _DRAWN_COLUMNS if is_a_vector else _DRAWN_ROWS))
    return spec.shapes(dict.fromkeys(spec.batch, _DRAWN_ROWS) | dict.fromkeys(spec.along, _DRAWN_COLUMNS))


def _as_shape(given: Any) -> tuple[int, ...] | None:
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        return None
    return shape if all(n >= 0 for n in shape) else None


def pinned_candidates(given: Any, spec: Spec) -> list[list[Shapes]]:
    """For each set of shapes that the user pinned, the ways to read it.

    `given` is the first argument's shape, one shape per argument, a mapping from names to shapes, or a list of these.
    """
    names = [name for i, name in enumerate(spec.args) if i not in spec.stored]
    if isinstance(given, Mapping) and set(given) <= set(names) and given:
        named = {names.index(name): _as_shape(shape) for name, shape in given.items()}
        if None not in named.values():
            return [_completed(named, spec)]
    elif (shape := _as_shape(given)) is not None:
        return [_completed({0: shape}, spec)]
    elif isinstance(given, list | tuple):
        each = [_as_shape(one) for one in given]
        if len(each) == len(names) and None not in each:
            return [_completed(dict(enumerate(each)), spec)]
        return [readings for one in given for readings in pinned_candidates(one, spec)]
    raise UsageError(
        f"Cannot read shapes={given!r}. Give the shape of {names[0]}, one shape for each of {', '.join(names)}, "
        "or a list of such sets."
    )


def _completed(known: Mapping[int, Any], spec: Spec) -> list[Shapes]:
    """The remaining shapes follow from the dimension names, counted from the right or else from the left."""
    dims, readings = [arg.dims.split() for arg in spec.arg_list], []
    alike = {tuple(dims[i]): shape for i, shape in known.items()}
    for step in (-1, 1):
        sizes = {n: s for i, shape in known.items() for n, s in zip(dims[i][::step], shape[::step], strict=False)}
        derived = spec.shapes(sizes)
        readings.append(tuple(known.get(i, alike.get(tuple(names), derived[i])) for i, names in enumerate(dims)))
    return readings
