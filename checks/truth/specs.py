"""A Spec from an op's declaration. The references' own parameter names are known here alone."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.core.spec import Convention, Spec, sizes_by_axis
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
