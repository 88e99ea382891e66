"""A Spec from an op's declaration, or from examples. The references' own parameter names are known here alone."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.core.spec import Convention, Sizes, Spec, sizes_by_axis
from checks.frameworks.steps import Survey
from refops.toolkit import Arg, Declaration


def declared(declaration: Declaration, settings: Mapping[str, Any]) -> Spec:
    """`settings` are the op's parameters, with their defaults."""
    inputs, convention = declaration.inputs, declaration.convention
    axis, reduction = settings.get("axis", inputs.rows), settings.get("reduction", "none")
    edges = [x for point in declaration.points for x in point.arrays]
    ignored = [settings[arg.ignored] for arg in inputs.args.values() if arg.ignored]
    return Spec(
        declared=True,
        args={name: _with_axis(arg, axis) for name, arg in inputs.args.items()},
        sizes=inputs.sizes,
        batch=tuple(inputs.batch.split()),
        along=tuple(inputs.along.split()),
        others=tuple(inputs.others.split()),
        widths=tuple(inputs.widths.split()),
        shared=inputs.shared,
        tiles=inputs.tiles,
        hollow=inputs.hollow,
        longest=inputs.longest,
        fit=inputs.fit and functools.partial(inputs.fit, params=settings),  # type: ignore[call-arg]
        row_axes=None if axis is None else tuple(np.atleast_1d(axis).tolist()),
        pointwise=inputs.elementwise,
        complex=inputs.complex,
        c99=inputs.c99,
        maskable=inputs.maskable,
        landmarks=tuple(x for x in (*settings.values(), *edges) if isinstance(x, int | float)),
        ignored_label=ignored[0] if ignored else None,
        implicit_mask=bool(settings.get(inputs.implicit_mask)),
        elementwise=inputs.elementwise and reduction == "none",
        reducible=inputs.elementwise and "reduction" in settings,
        averaged=reduction == "mean",
        absolute=declaration.absolute,
        optional_outputs=inputs.optional_outputs,
        convention=Convention(convention.text, functools.partial(convention.accepts, **settings))
        if convention
        else None,
        power=inputs.power,
        epsilon=settings.get("eps"),
    )


def _with_axis(arg: Arg, axis: Any) -> Arg:
    if arg.bound and arg.bound[1] is None:
        return dataclasses.replace(arg, bound=(arg.bound[0], axis))
    return arg


def with_first_arguments(spec: Spec, count: int) -> Spec:
    """For a kernel that does not take the last, optional arrays."""
    return dataclasses.replace(spec, args=dict(list(spec.args.items())[:count]))


def like_examples(spec: Spec, examples: Sequence[np.ndarray]) -> Spec:
    """A declared Spec for arguments of the examples' form."""
    shapes = tuple(x.shape for x in examples)
    sizes = spec.sizes_of(shapes)
    if sizes is not None:
        return dataclasses.replace(spec, sizes={**spec.sizes, **sizes})
    first = _first_shape(examples)
    along = first[-1:]
    for arg, shape in zip(spec.arg_list, shapes, strict=True):
        named = dict(zip(reversed(arg.dims.split()), reversed(shape), strict=False))
        if len(spec.along) == 1 and spec.along[0] in named:
            along = (named[spec.along[0]],)
    return _by_size(spec, shapes, first[:1], along, _other_sizes(shapes, {*first[:1], *along}), kept={1})


def inferred(names: Sequence[str], examples: Sequence[Any], survey: Survey, fixed: Collection[int]) -> Spec:
    """`fixed` are the arguments that want no gradient."""
    args = {}
    for i, (name, example) in enumerate(zip(names, examples, strict=True)):
        arg = dataclasses.replace(_guess(example), maskable=i in survey.logits)
        args[name] = dataclasses.replace(arg, role="target") if i in fixed and arg.floating else arg
    shapes, first = [x.shape for x in examples], _first_shape(examples)
    sizes, named = {n for shape in shapes for n in shape}, _names(list(args), shapes)
    kept, growing, pointers = {1}, set[int](), {}  # dimensions of size 1 broadcast
    for i, x in enumerate(examples):
        if x.dtype == bool:  # a cut mask might hide a whole row
            growing.update(x.shape)
        elif not is_floating(x):
            indexed = {n for n in sizes if n > x.max(initial=0)}
            if _is_repeatable(x, survey.scatters):
                pointers[i] = tuple(named[n] for n in sorted(indexed))
            else:
                kept.update(x.shape, {x.max(initial=0)})
                growing.update(indexed)
    others = _other_sizes(shapes, {*first[:1], *first[-1:]})
    spec = Spec(args=args, maskable=bool(survey.logits), pointers=pointers, recurrent=survey.scans)
    least = {named[n]: n for n in growing}
    fit = functools.partial(_at_least, least) if least else None
    return dataclasses.replace(_by_size(spec, shapes, first[:1], first[-1:], others, kept), fit=fit)


def _at_least(least: Sizes, sizes: Sizes) -> dict[str, int]:
    return {name: max(n, sizes[name]) for name, n in least.items()}


def _first_shape(examples: Sequence[Any]) -> tuple[int, ...]:
    return next((x.shape for x in examples if is_floating(x) and x.ndim), ())


def _other_sizes(shapes: Sequence[tuple[int, ...]], known: set[int]) -> list[int]:
    return sorted({n for shape in shapes for n in shape} - known)


def _names(arguments: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[int, str]:
    """Dimensions of equal size are one dimension, which is called after the first axis that has it."""
    return {n: name for name, n in reversed(sizes_by_axis(arguments, tuple(shapes)).items())}


def _by_size(
    spec: Spec,
    shapes: Sequence[tuple[int, ...]],
    batch: Sequence[int],
    along: Sequence[int],
    others: Sequence[int],
    kept: Collection[int],
) -> Spec:
    """Those of the sizes `kept` do not vary."""
    named = _names(list(spec.args), shapes)

    def varying(sizes: Sequence[int]) -> tuple[str, ...]:
        return tuple(named[n] for n in sizes if n not in kept)

    dims = [" ".join(named[n] for n in shape) for shape in shapes]
    return dataclasses.replace(
        spec,
        args={name: arg.over(own) for (name, arg), own in zip(spec.args.items(), dims, strict=True)},
        sizes={named[n]: n for shape in shapes for n in shape},
        batch=varying(batch),
        along=varying(along),
        others=varying(others),
        widths=(),
        shared={},
        tiles=(),
        hollow=False,
        fit=None,
    )


def _is_repeatable(x: np.ndarray, scatters: bool) -> bool:
    """Labels and indices can be repeated. Offsets, which rise, cannot; nor can distinct places that are written to."""
    falls = bool((np.diff(x.ravel().astype(int)) < 0).any())
    is_distinct = len(np.unique(x)) == x.size
    is_a_permutation = is_distinct and x.size > 0 and x.max() == x.size - 1
    return falls and not (is_distinct and scatters) and not is_a_permutation


def _guess(example: Any) -> Arg:
    """An example that is clearly positive, or clearly a probability, is taken to say so about the domain."""
    if not is_floating(example):
        return Arg(role="mask" if example.dtype == bool else "index")
    if example.dtype.kind == "c" or example.size == 0:
        return Arg()
    least, most = float(example.min()), float(example.max())
    if least < 0 or (example.size > 1 and least == most):
        return Arg()
    return Arg(low=0, high=1 if most <= 1 else math.inf)
