"""The Spec of a reference about which nothing is declared but its examples."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from checks.core.call import Role
from checks.core.case import GIVEN, Case, Like
from checks.core.domains import Domain
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.core.spec import Cost, Shapes, Sizes, Spec
from checks.program.step import StepKind
from checks.program.survey import Survey
from checks.truth.dimensions import ANY_SIZE, PAST_A_CHUNK, Axis, Dimensions, Finder, Group, following
from checks.truth.eager import TOO_COSTLY, EagerReference
from checks.truth.expected import Expected
from checks.truth.integers import Integers, are_choices, integers_of
from checks.truth.modest import SMALL, with_modest_dimensions, without_unread_entries
from checks.truth.parts import Count, count_of, even_parts
from checks.truth.reference import Reference
from refops.toolkit import Arg

# Equal and unequal lengths that end inside a tile, and a power of two.
_TILED_LENGTHS = ((264,), (136, 312), (512,))
_FILTER = 16  # the data have at least this many times its elements
_HEAD_SIZES = ((128,), (64, 32), (80,))  # the usual largest; unequal, if the reference allows; no power of two
_UNEQUAL_HEADS = (128, 512)  # beside the unequal lengths. Values this wide take several tiles.


def inferred(
    reference: Reference,
    examples: Sequence[Any],
    dims: Mapping[int, Sequence[str]],
    domains: Mapping[int, Domain],
    targets: Collection[int],
) -> Spec:
    """`dims` and `domains` are what the user has said of some arguments. The `targets` want no gradient."""
    call, survey = reference.call, reference.survey(examples)
    names, shapes = reference.argument_names(len(examples)), tuple(tuple(x.shape) for x in examples)
    stored = tuple(call.slots) if call else ()
    plain = [leaf.value for leaf in call.leaves if leaf.role is Role.SETTING] if call else []
    integers = integers_of(examples, domains, stored, plain, survey, bool(call and call.written))
    domains = {**dict.fromkeys(integers.floats, Domain(fixed=True, declared=True)), **domains}
    if isinstance(reference, EagerReference) and integers.partitions:
        reference.stand_in = functools.partial(even_parts, reference.stand_in, examples, integers)
    cost = _cost_at(reference, examples)
    count = count_of(shapes, stored, integers, cost)
    found = _dimensions(reference, examples, dims, domains, stored, integers, cost, count)
    sizes = {found.names[i, axis]: n for i, shape in enumerate(shapes) for axis, n in enumerate(shape)}
    args, maskable = {}, survey.logits or _masked_pair(reference, examples, survey)
    for i, (name, x) in enumerate(zip(names, examples, strict=True)):
        role = _role(x, i in stored, i in targets)
        args[name] = Arg(" ".join(found.names[i, axis] for axis in range(x.ndim)), role, maskable=i in maskable)
    first = _dimensions_of_the_data(args, sizes)
    if stored:  # a module may get integers alone
        first = next(iter(args.values())).dims.split()
    partitions = _partitions(integers, sizes, found)
    least = {name: n for name, n in sizes.items() if n in integers.growing}
    for i in _choosers(examples):  # any of the dimensions of that size may be the table
        tables = [name for name in sizes if sizes[name] in integers.pointers.get(i, ())]
        least |= {name: max(least.get(name, 1), shapes[i][-1]) for name in tables}
    marks = {i: mark for i, mark in survey.marks if _may_be_marked(examples[i], i, integers, domains)}
    spec = Spec(
        args=args,
        sizes=sizes,
        batch=tuple(name for name in first[:1] if name in found.varying),
        along=tuple(name for name in first[-1:] if name in found.varying),
        others=tuple(sorted(set(found.varying) - {*first[:1], *first[-1:]}, key=lambda name: (sizes[name], name))),
        pointers={i: tuple(name for name in sizes if sizes[name] in own) for i, own in integers.pointers.items()},
        fit=functools.partial(_fit, least, found.follows) if least or found.follows else None,
        allowed=found.allowed,
        shared=found.shared,
        partitions=partitions,
        domains=domains,
        stored=stored,
        maskable=bool(maskable),
        marks=marks,
        meanings={i: own for i, own in integers.meanings.items() if i in partitions or i not in integers.partitions},
        gates=survey.gates,
        recurrent=survey.scans,
        has_slots=not partitions and survey.reads_a_cache([x for i, x in enumerate(examples) if i not in stored]),
    )
    if _mixes_a_sequence(spec, survey, reference.outputs(examples)):
        spec = _along_a_sequence(spec)
    spec = with_modest_dimensions(spec, survey, reference.outputs(examples))
    spec = without_unread_entries(spec, reference, examples)
    return count.varied_in(spec) if partitions else spec


def _dimensions_of_the_data(args: Mapping[str, Arg], sizes: Sizes) -> list[str]:
    """Those of the first floating argument, unless that is a small one which shares none, as a filter is."""
    floating = [arg.dims.split() for arg in args.values() if arg.floating and arg.dims]
    if len(floating) < 2:
        return next(iter(floating), [])
    first, second = floating[:2]
    is_shared = any(name in arg.dims.split() for name in first for arg in args.values() if arg.dims.split() != first)
    is_small = _FILTER * math.prod(sizes[name] for name in first) <= math.prod(sizes[name] for name in second)
    return second if is_small and not is_shared else first


def _masked_pair(reference: Reference, examples: Sequence[Any], survey: Survey) -> Collection[int]:
    """Both arguments of an elementwise function, if -inf in either gives the other, as in `logaddexp`."""
    if survey.mixes or len(examples) != 2 or any(not is_floating(x) or x.dtype.kind == "c" for x in examples):
        return ()
    pair = tuple(np.array(row, x.dtype) for row, x in zip(([-np.inf, 1], [2, -np.inf]), examples, strict=True))
    try:
        truth = Expected(reference, Case(GIVEN, pair)).truth
    except UsageError:  # it takes no such arrays
        return ()
    return (0, 1) if np.array_equal(truth[0], [2, 1]) else ()


def _may_be_marked(example: Any, position: int, integers: Integers, domains: Mapping[int, Domain]) -> bool:
    return position in integers.pointers and example.dtype.kind == "i" and position not in domains


def _mixes_a_sequence(spec: Spec, survey: Survey, outputs: Sequence[Any]) -> bool:
    """As attention and linear recurrences do, with queries, keys and values."""
    ranks = [len(arg.dims.split()) for i, arg in enumerate(spec.arg_list) if arg.floating and i not in spec.stored]
    has_three = sum(rank >= 3 for rank in ranks) >= 3 and ranks[0] >= 3
    attends = {StepKind.PRODUCT, StepKind.SUM} <= survey.kinds and not _has_a_filter(spec, outputs)
    return has_three and bool(spec.others) and (survey.scans or attends)


def _has_a_filter(spec: Spec, outputs: Sequence[Any]) -> bool:
    """Its width is short, and no other argument or result has it. A head's size is that of two arrays."""
    names = [name for arg in spec.arg_list for name in arg.dims.split()]
    lasts = [dims[-1] for arg in spec.arg_list if arg.floating and len(dims := arg.dims.split()) >= 3]
    widths = [spec.sizes[name] for name in lasts if names.count(name) == 1]
    return any(1 < n <= SMALL and all(y.shape[-1:] != (n,) for y in outputs) for n in widths)


def _along_a_sequence(spec: Spec) -> Spec:
    """Its kernels are compiled for a few head sizes, which are the last axes. It is the sequence that they tile."""
    rank = len(spec.arg_list[0].dims.split())
    heads = [arg.dims.split() for arg in spec.arg_list if arg.floating and not arg.maskable]  # a mask ends in a length
    last = {dims[-1] for dims in heads if len(dims) >= rank}
    widths = tuple(name for name in (*spec.along, *spec.others) if name in last)
    middle = [name for name in spec.others if name not in last]
    looped = [name for name in middle if name in spec.allowed and spec.allowed[name].stop <= ANY_SIZE]  # type: ignore[attr-defined]
    packed = [name for name in (*spec.batch, *middle) if name in spec.partitions.values()]
    along = packed or looped or [name for name in middle if spec.sizes[name] == max(spec.sizes[own] for own in middle)]
    if not along:
        return spec
    tiles = [dict(zip(along, itertools.cycle(lengths))) for lengths in _TILED_LENGTHS]
    tiles[1] |= dict(zip(widths, itertools.cycle(_UNEQUAL_HEADS)))
    tiles += [dict.fromkeys(along, PAST_A_CHUNK) | dict(zip(widths, itertools.cycle(own))) for own in _HEAD_SIZES]
    others = tuple(name for name in middle if name not in along)
    return dataclasses.replace(spec, along=tuple(along), others=others, widths=widths, tiles=tiles)


def _role(example: Any, is_stored: bool, is_a_target: bool) -> Any:
    if not is_floating(example):
        return "mask" if example.dtype == bool else "index"
    if is_a_target:
        return "target"
    return "weight" if is_stored else "data"


def _cost_at(reference: Reference, examples: Sequence[Any]) -> Callable[[Shapes], Cost | None]:
    """A function of shapes, which is None for those that the reference refuses."""
    choosers = _choosers(examples)

    @functools.cache
    def cost(shapes: Shapes) -> Cost | None:
        try:
            likes = [Like(shape, x.dtype) for shape, x in zip(shapes, examples, strict=True)]
            found = reference.cost(likes)
            if found is TOO_COSTLY:  # it was not tried to its end
                return None
            is_valid = _keeps_its_blocks(reference, examples, likes) and _has_enough(reference, choosers, likes)
            return found if is_valid else None
        except Exception:
            return None

    return cost


def _choosers(examples: Sequence[Any]) -> list[int]:
    """The arguments whose rows each pick a few distinct things."""
    return [i for i, x in enumerate(examples) if x.dtype.kind in "iu" and are_choices(np.asarray(x))]


def _has_enough(reference: Reference, choosers: Collection[int], arrays: Sequence[Like]) -> bool:
    """Whether each row of these arguments can still choose distinct things."""
    indices = reference.survey(arrays).indices if choosers else ()
    return all(length >= arrays[i].shape[-1] for i, length in indices if i in choosers)


def _keeps_its_blocks(reference: Reference, examples: Sequence[Any], others: Sequence[Like]) -> bool:
    """A table with an entry for each position, or each block of them, must stay so. A trial would not show that."""
    blocks = [own.block for own in reference.survey(examples).stretches]
    found = reference.survey(others).stretches if any(blocks) else ()
    if len(found) != len(blocks):
        return True
    return all(own.positions == block * own.length for own, block in zip(found, blocks, strict=True) if block)


def _dimensions(
    reference: Reference,
    examples: Sequence[Any],
    dims: Mapping[int, Sequence[str]],
    domains: Mapping[int, Domain],
    stored: Collection[int],
    integers: Integers,
    cost: Callable[[Shapes], Cost | None],
    count: Count,
) -> Dimensions:
    shapes = tuple(tuple(x.shape) for x in examples)
    named = {(i, axis): name for i, own in dims.items() for axis, name in enumerate(own)}
    fixed = {
        (i, axis)
        for i, shape in enumerate(shapes)
        for axis, n in enumerate(shape)
        if i in stored or n in integers.kept and ((i, axis) not in named or not is_floating(examples[i]))
    }
    fixed |= set(count.axes)
    fixed |= {(i, len(shapes[i]) - 1) for i, own in domains.items() if own.fixed and _has_equal_halves(examples[i])}
    fixed |= {(i, len(shapes[i]) - 1) for i in integers.floats if len(shapes[i]) > 1}
    choices = [shapes[i] for i in _choosers(examples) if i in integers.arguments]
    fixed |= {(i, len(shape) - 1) for i, shape in enumerate(shapes) if shape in choices} - named.keys()
    squares = [i for i, domain in domains.items() if domain.structure and domain.structure.is_square]
    tied: list[Group] = [((i, len(shapes[i]) - 2), (i, len(shapes[i]) - 1)) for i in squares]
    if isinstance(reference, EagerReference) and reference.reads_its_arguments:
        tied += _rows_with_integers(shapes, integers, {*named, *fixed})
    finder = Finder(reference.argument_names(len(examples)), shapes, cost, loops=not reference.is_traced)
    return finder.find(named, fixed, tied, [] if integers.partitions else _batches_of_one(examples, {*named, *fixed}))


def _rows_with_integers(shapes: Shapes, integers: Integers, settled: Collection[Axis]) -> list[Group]:
    """The first axes that are as long as an integer argument's, as those of tokens and of their experts are.

    A reference that picks its rows by values may take unequal ones in a trial, and fail on other values.
    """
    leading = [i for i, shape in enumerate(shapes) if shape and (i, 0) not in settled]
    lengths = {shapes[i][0] for i in leading if i in integers.arguments}
    return [tuple((i, 0) for i in leading if shapes[i][0] == length) for length in lengths]


def _has_equal_halves(example: Any) -> bool:
    """As the rows of a rotary table have. Cut to another width, they would not."""
    half = example.shape[-1] // 2 if example.ndim else 0
    return half > 0 and np.array_equal(example[..., :half], example[..., half:])


def _batches_of_one(examples: Sequence[Any], settled: Collection[Axis]) -> list[Group]:
    """Guesses at the axes that make a batch, if the first argument begins with one of size 1.

    An argument that only broadcasts in the reference may be read row by row in a kernel, so the first guess has all.
    """
    leading = [i for i, x in enumerate(examples) if x.shape[:1] == (1,) and (i, 0) not in settled]
    leading = [i for i in leading if examples[i].ndim > 1 or not is_floating(examples[i])]
    if 0 not in leading:
        return []
    alike = [i for i in leading if examples[i].ndim == examples[0].ndim or not is_floating(examples[i])]
    return [tuple((i, 0) for i in chosen) for chosen in (leading, alike)]


def _partitions(integers: Integers, sizes: Sizes, found: Dimensions) -> dict[int, str]:
    """Offsets divide the one dimension that ends where they do. If there are several, none of them varies."""
    partitions = {}
    for position, total in integers.partitions.items():
        alike = [name for name in found.varying if sizes[name] == total]
        if len(alike) == 1:
            partitions[position] = alike[0]
        else:
            found.varying = [name for name in found.varying if name not in alike]
    return partitions


def _fit(least: Sizes, follows: Mapping[str, tuple[str, Fraction]], sizes: dict[str, int]) -> dict[str, int]:
    raised = {name: max(n, sizes[name]) for name, n in least.items()}
    return raised | following(follows, sizes | raised)
