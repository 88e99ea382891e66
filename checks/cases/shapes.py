"""The shapes that an op is tried at."""

import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.dtypes import is_floating
from checks.errors import UsageError
from refops._inputs import Arg, Inputs

Shapes = tuple[tuple[int, ...], ...]
_TALL = 4099
_BUDGET = 2**16  # elements in the largest array of a generated shape
# (along, batch, others): just over and under the sizes of vectors, warps and blocks, and one size that fits them all.
_RAGGED = [(33, 5, 3), (7, 3, 5), (127, 7, 33), (257, 33, 7), (1024, 2, 4)]


def resolve(inputs: Inputs, changes: Mapping[str, int], settings: Mapping[str, Any]) -> Shapes:
    sizes = {**inputs.sizes, **changes}
    sizes |= inputs.fit(sizes, settings) if inputs.fit else {}
    return tuple(tuple(sizes[name] for name in arg.dims.split()) for arg in inputs.args.values())


def variations(inputs: Inputs, settings: Mapping[str, Any], brief: bool) -> Iterator[tuple[str, str, Shapes]]:
    """Family, variant and shapes. `brief` keeps one shape of each family."""
    batch, along, others = inputs.batch.split(), inputs.along.split(), inputs.others.split()

    def shapes(**roles: int) -> Shapes:
        groups = {"others": others, "batch": batch, "along": along}
        changes = {name: roles[role] for role, names in groups.items() if role in roles for name in names}
        # Whatever is not the point of this shape gives way until the arrays are small enough.
        yielding = [n for n in (*batch, *others, *along) if changes.get(n) != max(roles.values())]
        while max(map(math.prod, resolve(inputs, changes, settings))) > max(_BUDGET, 2 * inputs.longest):
            widest = max(yielding, key=lambda n: changes.get(n, inputs.sizes[n]), default=None)
            if widest is None or changes.get(widest, inputs.sizes[widest]) <= 2:
                break
            changes[widest] = changes.get(widest, inputs.sizes[widest]) // 2
        return resolve(inputs, changes, settings)

    if batch:
        yield "empty", "batch", resolve(inputs, dict.fromkeys(batch, 0), settings)
    if inputs.hollow and not brief:
        yield "empty", "rows", resolve(inputs, dict.fromkeys(along, 0), settings)
    yield "single", "all", shapes(batch=1, along=1, others=1)
    if not brief:
        yield "single", "batch", shapes(batch=1)
        yield "single", "along", shapes(along=1)
    for length, count, other in _RAGGED[: 1 if brief else None]:
        yield "ragged", str(length), shapes(along=length, batch=count, others=other)
    for length in sorted({min(inputs.longest, 8195), inputs.longest})[: 1 if brief else None]:
        yield "long", str(length), shapes(along=length, batch=2, others=2)
    if batch != along:
        rows = min(_TALL, inputs.longest)
        yield "tall", str(rows), shapes(batch=rows, along=8, others=2)


def sizes_of(inputs: Inputs, shapes: Sequence[tuple[int, ...]]) -> dict[str, int] | None:
    """The sizes of the declared dimensions, if the shapes have the declared form."""
    sizes: dict[str, int] = {}
    for arg, shape in zip(inputs.args.values(), shapes, strict=True):
        names = arg.dims.split()
        if len(names) != len(shape) or any(sizes.setdefault(n, s) != s for n, s in zip(names, shape, strict=True)):
            return None
    return sizes


def like_examples(declared: Inputs | None, names: Sequence[str], examples: Sequence[np.ndarray]) -> Inputs:
    """Inputs of the examples' form. Unless an op declares otherwise, dimensions of equal size are one dimension."""
    shapes = [x.shape for x in examples]
    if declared and (found := sizes_of(declared, shapes)) is not None:
        return dataclasses.replace(declared, sizes={**declared.sizes, **found})
    args = declared.args if declared else dict(zip(names, map(_guess, examples), strict=True))
    # Masks and integers of unknown meaning keep their shape, and so do dimensions of size 1, which broadcast.
    unknown = [x for x in examples if not declared and not is_floating(x)]
    kept = {1, *(n for x in unknown if not _repeatable(x) for n in x.shape)}
    sizes = {f"d{n}": n for shape in shapes for n in shape}

    def no_smaller(wanted: dict[str, int], params: Mapping[str, Any]) -> dict[str, int]:
        """An integer may index any dimension."""
        return {name: max(size, sizes[name]) for name, size in wanted.items()}

    first = next((x.shape for x in examples if is_floating(x) and x.ndim), ())
    along = first[-1:]
    for arg, shape in zip(declared.args.values(), shapes, strict=True) if declared else ():
        named = dict(zip(reversed(arg.dims.split()), reversed(shape), strict=False))
        along = (named[declared.along],) if declared and declared.along in named else along
    batch = first[:1]
    others = set() if declared else {n for shape in shapes for n in shape} - {*along, *batch}

    def dims(sizes: Any) -> str:
        return " ".join(f"d{n}" for n in sizes if n not in kept)

    return dataclasses.replace(
        declared or Inputs({}, {}, longest=1031, declared=False),
        args={
            name: args[name].over(" ".join(f"d{n}" for n in shape)) for name, shape in zip(args, shapes, strict=True)
        },
        sizes=sizes,
        batch=dims(batch),
        along=dims(along),
        others=dims(sorted(others)),
        hollow=False,
        fit=no_smaller if any(x.dtype != bool for x in unknown) else None,
    )


def _repeatable(x: np.ndarray) -> bool:
    """Labels and indices can be repeated. Offsets, which rise, and permutations cannot."""
    return x.dtype != bool and len(np.unique(x)) < x.size and bool((np.diff(x.ravel().astype(int)) < 0).any())


def _guess(example: np.ndarray) -> Arg:
    """An example that is clearly positive, or clearly a probability, is taken to say so about the domain."""
    if not is_floating(example):
        return Arg(role="mask" if example.dtype == bool else "index")
    if example.dtype.kind == "c" or example.size == 0:
        return Arg()
    values = example.astype(float)
    if values.min() < 0 or (values.size > 1 and values.min() == values.max()):
        return Arg()
    return Arg(low=0, high=1 if values.max() <= 1 else math.inf)


def _as_shape(given: Any) -> tuple[int, ...] | None:
    try:
        shape = tuple(map(operator.index, given))
    except TypeError:
        return None
    return shape if all(n >= 0 for n in shape) else None


def pinned_candidates(given: Any, inputs: Inputs, settings: Mapping[str, Any]) -> list[list[Shapes]]:
    """For each set of shapes that the user pinned, the ways to read it.

    `given` is the first argument's shape, one shape per argument, a mapping from names to shapes, or a list of these.
    """
    names = list(inputs.args)
    if isinstance(given, Mapping) and set(given) <= set(names) and given:
        named = {names.index(name): _as_shape(shape) for name, shape in given.items()}
        if None not in named.values():
            return [_completed(named, inputs, settings)]
    elif (shape := _as_shape(given)) is not None:
        return [_completed({0: shape}, inputs, settings)]
    elif isinstance(given, list | tuple):
        each = [_as_shape(one) for one in given]
        if len(each) == len(names) and None not in each:
            return [_completed(dict(enumerate(each)), inputs, settings)]
        return [readings for one in given for readings in pinned_candidates(one, inputs, settings)]
    raise UsageError(
        f"Cannot read shapes={given!r}. Give the shape of {names[0]}, one shape for each of {', '.join(names)}, "
        "or a list of such sets."
    )


def _completed(known: Mapping[int, Any], inputs: Inputs, settings: Mapping[str, Any]) -> list[Shapes]:
    """The remaining shapes follow from the dimension names, counted from the right or else from the left."""
    dims, readings = [arg.dims.split() for arg in inputs.args.values()], []
    for step in (-1, 1):
        sizes = {n: s for i, shape in known.items() for n, s in zip(dims[i][::step], shape[::step], strict=False)}
        alike = {tuple(dims[i]): shape for i, shape in known.items()}
        derived = resolve(inputs, sizes, settings)
        readings.append(tuple(known.get(i, alike.get(tuple(names), derived[i])) for i, names in enumerate(dims)))
    return readings
