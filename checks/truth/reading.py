"""Which framework a reference is written in. Nothing but calling it can tell."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import refops
from checks.core.call import Call, Role, the_reference
from checks.core.case import Like
from checks.core.errors import NoFloat64, UsageError
from checks.core.spec import Shapes
from checks.frameworks import registry
from checks.frameworks.jax import shards
from checks.truth.eager import EagerReference
from checks.truth.reference import JaxReference, Reference

LARGEST_STAND_IN = 2**21  # elements of an array that is made up to try a shape. A larger one would take long.


def holds_torch_modules(function: Any, call: Call) -> bool:
    things = [getattr(function, "__self__", function), *(x.value for x in call.leaves if x.role is Role.SETTING)]
    return any(hasattr(thing, "named_parameters") and registry.framework_of(thing) == "torch" for thing in things)


def as_an_op(reference: Any, params: Any) -> tuple[Any, Any]:
    """A library's dropout has no one true result, so the op that stands for all of them takes its place."""
    if "torch" not in sys.modules or not isinstance(params, Mapping | None):
        return reference, params
    found = registry.part_of("torch", "reference").dropout_settings(reference)
    return (reference, params) if found is None else (refops.dropout, {**found, **(params or {})})


def cut_or_repeated(example: Any, shape: tuple[int, ...]) -> np.ndarray:
    corner = np.asarray(example[tuple(map(slice, shape))])
    return corner[np.ix_(*(np.arange(n) % m for n, m in zip(shape, corner.shape, strict=True)))]


def _stand_in(example: Any, shape: tuple[int, ...]) -> Any:
    """An example, cut or repeated to this shape. None if that would take long."""
    if tuple(example.shape) == shape:
        return example
    if np.prod(shape, dtype=float) > LARGEST_STAND_IN or not example.size:
        return None
    return cut_or_repeated(example, shape)


def reading_of(
    function: Any,
    params: Mapping[str, Any],
    call: Call,
    examples: Sequence[Any],
    home: str,
    prefers_torch: bool,
    elementwise: bool = False,
) -> Reference:
    """The function as a reference. One that both frameworks can run is PyTorch's if its examples are."""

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

    if holds_torch_modules(function, call):
        return as_torch()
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


def mentions_jax(function: Any) -> bool:
    """Whether its own code names JAX or refops. Such a function may take tensors, and is still JAX's."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    used = [function, *(getattr(function, "__globals__", {}).get(name) for name in names)]
    modules = [getattr(thing, "__module__", None) or getattr(thing, "__name__", "") for thing in used]
    return any(str(module).partition(".")[0] in ("jax", "refops") for module in modules)


def _eager(
    function: Callable[..., Any], params: Mapping[str, Any], call: Call, examples: Sequence[Any], home: str, each: bool
) -> EagerReference:
    """A first look shows which arguments it writes. These are further outputs from then on."""

    def stand_in(position: int, shapes: Shapes) -> Any:
        return None if isinstance(examples[position], Like) else _stand_in(examples[position], shapes[position])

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
