"""Which framework a reference is written in. Nothing but calling it can tell."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

import refops
from checks.core.call import Call, Role, the_reference
from checks.core.case import Like
from checks.core.errors import NoFloat64, UsageError
from checks.core.spec import Shapes
from checks.frameworks import registry
from checks.frameworks.jax import shards
from checks.truth.boxes.reading import NoTruth, black_box_of
from checks.truth.eager import EagerReference
from checks.truth.reference import JaxReference, Reference
from checks.truth.stand_ins import stand_in_for

_FRAMEWORKS = {"jax", "refops", "torch"}  # a function that names one of these is never a black box
_LIBRARIES = {"numpy", "scipy", "mpmath", "math"}  # if one that names these fails, its error as a black box says most


def holds_torch_modules(function: Any, call: Call) -> bool:
    things = [getattr(function, "__self__", function), *(x.value for x in call.leaves if x.role is Role.SETTING)]
    return any(hasattr(thing, "named_parameters") and registry.framework_of(thing) == "torch" for thing in things)


def as_an_op(reference: Any, params: Any) -> tuple[Any, Any]:
    """A library's dropout has no one true result, so the op that stands for all of them takes its place."""
    if "torch" not in sys.modules or not isinstance(params, Mapping | None):
        return reference, params
    found = registry.part_of("torch", "reference").dropout_settings(reference)
    return (reference, params) if found is None else (refops.dropout, {**found, **(params or {})})


def reading_of(
    function: Any,
    params: Mapping[str, Any],
    call: Call,
    examples: Sequence[Any],
    home: str,
    prefers_torch: bool,
    elementwise: bool = False,
) -> Reference:
    """The function as a reference. One that both frameworks can run is PyTorch's if its examples are.

    One that neither can follow is a BlackBox, unless it is written for one of them. `elementwise` vouches that it is.
    """

    def as_jax() -> Reference:
        """It gets the kernel's mesh and shardings only if it needs them. Plain code may refuse explicit axes."""
        if shards.meshes_of(call):
            with contextlib.suppress(UsageError):
                return traced(shards.without_shardings(call))
        return traced(call)

    def traced(own: Call) -> Reference:
        found = JaxReference(function, params, elementwise, own)
        found.outputs(examples)
        return found

    def as_torch() -> Reference:
        return _eager(function, params, call, examples, home, elementwise)

    def in_a_framework() -> Reference:
        if "torch" not in sys.modules:
            return as_jax()
        first, second = (as_torch, as_jax) if prefers_torch and not mentions_jax(function) else (as_jax, as_torch)
        try:
            return first()
        except NoFloat64:
            raise
        except UsageError as error:
            with contextlib.suppress(UsageError):
                return second()
            raise error from None

    def hands_its_arguments_to_numpy() -> bool:
        try:
            as_jax()
        except UsageError as error:
            return isinstance(error.__cause__, jax.errors.TracerArrayConversionError)
        return False

    if holds_torch_modules(function, call):
        return as_torch()
    packages = _packages_named_in(function)
    if packages & _FRAMEWORKS or call.slots:
        return in_a_framework()
    as_a_black_box = functools.partial(black_box_of, function, params, call, examples, elementwise)
    try:
        found = in_a_framework()
    except UsageError as error:
        try:
            return as_a_black_box()
        except UsageError as its_error:
            if isinstance(its_error, NoTruth) or (packages & _LIBRARIES and not isinstance(error, NoFloat64)):
                raise its_error from its_error.__cause__
        raise
    # NumPy takes a tensor too. What it makes of one would be a constant to PyTorch, and be in the tensor's own dtype.
    if isinstance(found, EagerReference) and found.reads_its_arguments and hands_its_arguments_to_numpy():
        with contextlib.suppress(UsageError):
            return as_a_black_box()
    return found


def _packages_named_in(function: Any) -> set[str]:
    """Its own, and those of the global names that its code uses."""
    function = function.func if isinstance(function, functools.partial) else function
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    used = [function, *(getattr(function, "__globals__", {}).get(name) for name in names)]
    modules = [getattr(thing, "__module__", None) or getattr(thing, "__name__", "") for thing in used]
    return {str(module).partition(".")[0] for module in (*modules, type(function).__module__)}


def mentions_jax(function: Any) -> bool:
    """Whether its own code names JAX or refops. Such a function may take tensors, and is still JAX's."""
    return bool(_packages_named_in(function) & {"jax", "refops"})


def _eager(
    function: Callable[..., Any], params: Mapping[str, Any], call: Call, examples: Sequence[Any], home: str, each: bool
) -> EagerReference:
    """A first look shows which arguments it writes. These are further outputs from then on."""

    def stand_in(position: int, shapes: Shapes) -> Any:
        return None if isinstance(examples[position], Like) else stand_in_for(examples[position], shapes[position])

    found = EagerReference(function, params, call.but(projected={}), home, each)
    found.stand_in = stand_in
    seen = found.probed(examples)
    written = tuple(sorted(set(seen.written) - {i for i, slot in call.slots.items() if not slot.is_compared}))
    if not seen.outputs and not written:
        raise UsageError(f"{the_reference(found.name)} returns no array, and writes to none of its arguments.")
    if written or call.projected:
        projected = {i: structure for i, structure in call.projected.items() if i not in written}
        call = call.but(written=written, returns=len(seen.outputs), projected=projected)
        found = EagerReference(function, params, call, home, each)
        found.stand_in = stand_in
    return found
