"""A Spec from an op's declaration. The references' own parameter names are known here alone."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.domains import Domain, Structure
from checks.core.formats import is_floating
from checks.core.spec import Convention, Spec, sizes_by_axis
from refops.toolkit import Arg, Declaration, block_size


def declared(declaration: Declaration, settings: Mapping[str, Any]) -> Spec:
    """`settings` are the op's parameters, with their defaults."""
    inputs, outputs = declaration.inputs, declaration.outputs
    axis, reduction = settings.get("axis", inputs.rows), settings.get("reduction", "none")
    edges = [x for point in declaration.points for x in point.arrays]
    ignored = [settings[arg.ignored] for arg in inputs.args.values() if arg.ignored]
    rates = [settings[arg.drawn] for arg in inputs.args.values() if arg.drawn]
    if outputs.no_derivative:
        outputs = dataclasses.replace(outputs, no_derivative=functools.partial(_with, outputs.no_derivative, settings))
    return Spec(
        declared=True,
        args={name: _with_axis(arg, axis) for name, arg in inputs.args.items()},
        sizes=inputs.sizes,
        batch=tuple(inputs.batch.split()),
        along=tuple(inputs.along.split()),
        others=tuple(inputs.others.split()),
        widths=tuple(inputs.widths.split()),
        shared=inputs.shared,
        blocks=_blocks(inputs.blocks, inputs.sizes),
        tiles=inputs.tiles(settings),
        hollow=inputs.hollow,
        longest=inputs.longest,
        fit=inputs.fit and functools.partial(inputs.fit, params=settings),  # type: ignore[call-arg]
        row_axes=None if axis is None else tuple(np.atleast_1d(axis).tolist()),
        domains=_domains(list(inputs.args.values()), settings),
        pointwise=inputs.elementwise,
        complex=inputs.complex,
        c99=inputs.c99,
        maskable=inputs.maskable,
        landmarks=tuple(x for x in (*settings.values(), *edges) if isinstance(x, int | float)),
        ignored_label=ignored[0] if ignored else None,
        recurrent=inputs.recurrent,
        implicit_mask=bool(inputs.implicit_mask(settings)),
        has_slots=inputs.has_slots,
        arrange=inputs.arrange and functools.partial(inputs.arrange, params=settings),  # type: ignore[call-arg]
        recipes=inputs.recipes,
        whole=tuple(inputs.whole.split()),
        elementwise=inputs.elementwise and reduction == "none",
        reducible=inputs.elementwise and "reduction" in settings,
        averaged=reduction == "mean",
        absolute=declaration.absolute,
        tails=declaration.tails,
        outputs=outputs,
        conventions=[
            Convention(own.text, functools.partial(_accepts, own, settings)) for own in declaration.conventions
        ],
        drop_rate=rates[0] if rates else None,
        power=inputs.power,
        epsilon=settings.get("eps"),
    )


def _with(function: Any, settings: Mapping[str, Any], *arrays: Any, eps: float) -> Any:
    return function(*arrays, **{**settings, "eps": eps})


def _accepts(convention: Any, settings: Mapping[str, Any], outputs: list[Any], arrays: Any, eps: float) -> list[Any]:
    if convention.joint:
        return _with(convention.accepts, settings, outputs, *arrays, eps=eps)
    return [convention.accepts(y, *arrays, **settings) for y in outputs]


def _blocks(counted: Mapping[str, str], sizes: Mapping[str, int]) -> dict[str, tuple[str, int | None]]:
    return {
        own: (name, block_size(sizes[name], sizes[own]) if sizes[own] > 1 else None) for own, name in counted.items()
    }


def _domains(args: Sequence[Arg], settings: Mapping[str, Any]) -> dict[int, Domain]:
    found = {}
    for i, arg in enumerate(args):
        structure = arg.structure(settings) if callable(arg.structure) else arg.structure
        if structure or arg.finite:
            found[i] = Domain(structure=Structure(structure) if structure else None, declared=True)
    return found


def _with_axis(arg: Arg, axis: Any) -> Arg:
    if arg.bound and arg.bound[1] is None:
        return dataclasses.replace(arg, bound=(arg.bound[0], axis))
    return arg


def with_first_arguments(spec: Spec, count: int) -> Spec:
    """For a kernel that does not take the last, optional arrays."""
    return dataclasses.replace(spec, args=dict(list(spec.args.items())[:count]))


def without_unused_dimensions(spec: Spec) -> Spec:
    """Some belong to a form of an argument that is not the one at hand."""
    used = {name for arg in spec.arg_list for name in arg.dims.split()}
    return dataclasses.replace(spec, others=tuple(name for name in spec.others if name in used))


def like_examples(spec: Spec, examples: Sequence[np.ndarray]) -> Spec:
    """A declared Spec for arguments of the examples' form."""
    for position, example in enumerate(examples):
        spec = _like_example(spec, position, example)
    shapes = tuple(x.shape for x in examples)
    named = spec.sizes_of(shapes)
    if named is not None:
        sizes, counted = {**spec.sizes, **named}, {own: name for own, (name, _) in spec.blocks.items()}
        return dataclasses.replace(spec, sizes=sizes, blocks=_blocks(counted, sizes))
    first = _first_shape(examples)
    along = first[-1:]
    for arg, shape in zip(spec.arg_list, shapes, strict=True):
        own = dict(zip(reversed(arg.dims.split()), reversed(shape), strict=False))
        if len(spec.along) == 1 and spec.along[0] in own:
            along = (own[spec.along[0]],)
    return _by_size(spec, shapes, first[:1], along, _other_sizes(shapes, {*first[:1], *along}))


def _like_example(spec: Spec, position: int, example: Any) -> Spec:
    """With the form of one argument that fits the example's axes and dtype."""
    name, arg = list(spec.args.items())[position]
    arg = arg.over(next((dims for dims in arg.also if len(dims.split()) == example.ndim), arg.dims))
    if arg.additive and is_floating(example):
        arg, spec = dataclasses.replace(arg, role="target"), dataclasses.replace(spec, maskable=True)
    elif arg.floating and arg.dtype and example.dtype.kind in "iu":  # quantised to whole numbers
        ends = np.iinfo(example.dtype)
        domain = Domain(max(ends.min, -ends.max), ends.max, declared=True)
        arg = dataclasses.replace(arg, role="index")
        spec = dataclasses.replace(spec, domains={**spec.domains, position: domain})
    return dataclasses.replace(spec, args={**spec.args, name: arg})


def _first_shape(examples: Sequence[Any]) -> tuple[int, ...]:
    return next((x.shape for x in examples if is_floating(x) and x.ndim), ())


def _other_sizes(shapes: Sequence[tuple[int, ...]], known: set[int]) -> list[int]:
    return sorted({n for shape in shapes for n in shape} - known)


def _names(arguments: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> dict[int, str]:
    """Dimensions of equal size are one dimension, which is called after the first axis that has it."""
    return {n: name for name, n in reversed(sizes_by_axis(arguments, tuple(shapes)).items())}


def _by_size(
    spec: Spec, shapes: Sequence[tuple[int, ...]], batch: Sequence[int], along: Sequence[int], others: Sequence[int]
) -> Spec:
    """For examples that lack the declared form. Dimensions go by their sizes, and those of size 1 do not vary."""
    named = _names(list(spec.args), shapes)

    def varying(sizes: Sequence[int]) -> tuple[str, ...]:
        return tuple(named[n] for n in sizes if n != 1)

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
        blocks={},
        whole=tuple(named.values()) if spec.whole else (),
        tiles=(),
        hollow=False,
        fit=None,
    )
