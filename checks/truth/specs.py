"""A Spec from an op's declaration, or from examples. The references' own parameter names are known here alone."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.formats import is_floating
from checks.core.spec import Convention, Spec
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
    return _by_size(spec, shapes, batch=first[:1], along=along, others=(), kept={1})


def inferred(
    names: Sequence[str], examples: Sequence[np.ndarray], logits: Collection[int], fixed: Collection[int]
) -> Spec:
    """`logits` are the arguments in which -inf is a mask, and `fixed` those that want no gradient."""
    args = {}
    for i, (name, example) in enumerate(zip(names, examples, strict=True)):
        arg = dataclasses.replace(_guess(example), maskable=i in logits)
        args[name] = dataclasses.replace(arg, role="target") if i in fixed and arg.floating else arg
    shapes, first = [x.shape for x in examples], _first_shape(examples)
    discrete = [x for x in examples if not is_floating(x)]
    # Masks and integers of unknown meaning keep their shape, and so do dimensions of size 1, which broadcast.
    kept = {1, *(n for x in discrete if not _is_repeatable(x) for n in x.shape)}
    others = sorted({n for shape in shapes for n in shape} - {*first[:1], *first[-1:]})
    spec = _by_size(Spec(args=args, maskable=bool(logits)), shapes, first[:1], first[-1:], others, kept)
    if all(x.dtype == bool for x in discrete):
        return spec
    # An integer may index any dimension, so none shrinks.
    return dataclasses.replace(spec, fit=lambda sizes: {name: max(n, spec.sizes[name]) for name, n in sizes.items()})


def _first_shape(examples: Sequence[np.ndarray]) -> tuple[int, ...]:
    return next((x.shape for x in examples if is_floating(x) and x.ndim), ())


def _by_size(
    spec: Spec,
    shapes: Sequence[tuple[int, ...]],
    batch: Sequence[int],
    along: Sequence[int],
    others: Sequence[int],
    kept: Collection[int],
) -> Spec:
    """Dimensions of equal size are one dimension. Those of the sizes `kept` do not vary."""

    def varying(sizes: Sequence[int]) -> tuple[str, ...]:
        return tuple(f"d{n}" for n in sizes if n not in kept)

    dims = [" ".join(f"d{n}" for n in shape) for shape in shapes]
    return dataclasses.replace(
        spec,
        args={name: arg.over(own) for (name, arg), own in zip(spec.args.items(), dims, strict=True)},
        sizes={f"d{n}": n for shape in shapes for n in shape},
        batch=varying(batch),
        along=varying(along),
        others=varying(others),
        hollow=False,
        fit=None,
    )


def _is_repeatable(x: np.ndarray) -> bool:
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
