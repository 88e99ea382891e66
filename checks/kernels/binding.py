"""From the arguments as a user gives them to the flat arrays of a job, and the calls that are rebuilt from these."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import refops
from checks.core.arguments import as_arrays
from checks.core.call import Call, Leaf, Role, Slot, argument_names, name_of, the_reference
from checks.core.domains import Domain
from checks.core.errors import UsageError
from checks.core.formats import is_floating, only_stores
from checks.core.layouts import AnyLayout, Layout, Strides
from checks.core.markers import Described
from checks.core.shelf import NOWHERE, Shelf, Shelved
from checks.frameworks.bound import Stored
from checks.frameworks.jax import shards
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import judging_device
from checks.frameworks.matching import matched, without_a_partner
from checks.frameworks.registry import adapter, framework_of, place_of
from checks.truth.reading import holds_torch_modules, reading_of
from checks.truth.reference import JaxReference, Reference, op_of, reference_for
from refops.toolkit import declaration_of, is_array, is_key, to_numpy

Pair = tuple[Stored, Stored]  # the reference's, and the kernel's
HOST_LIMIT = 2**20  # up to this many elements, a copy to the host is quicker than compiling


@dataclasses.dataclass(frozen=True, kw_only=True)
class Given:
    """A call as the user wrote it, with one value chosen for each `one_of`."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    canonical: Callable[[Any], Any] | None = None
    shares_parameters: bool = True
    layouts: Sequence[AnyLayout] | None = None  # those that the user's arrays had, if these are copies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Binding(Shelved):
    """Positions count the arrays: those among the arguments, and then those that two modules share."""

    reference: Reference
    call: Call  # the kernel's
    examples: tuple[Any, ...]  # in NumPy; large floating ones in JAX, on their device
    layouts: tuple[AnyLayout, ...] = ()
    dims: Mapping[int, Sequence[str]] = dataclasses.field(default_factory=dict)
    domains: Mapping[int, Domain] = dataclasses.field(default_factory=dict)
    wanted: tuple[int, ...] = ()  # the arguments that ask for a gradient
    constants: tuple[str, ...] = ()  # the names of those by which the reference refuses to be differentiated
    frozen: tuple[str, ...] = ()  # parameters that the reference trains and the kernel does not
    is_plain: bool = True  # it is made of positional arrays and nothing else


def is_number(x: Any) -> bool:
    return isinstance(x, int | float | complex) and not is_array(x)


def example_of(x: Any) -> Any:
    return x.example if isinstance(x, Described) else x


def _is_an_example(x: Any) -> bool:
    """A random key is passed on as it is."""
    return is_array(example_of(x)) and not (isinstance(x, jax.Array) and is_key(x))


def shared(x: Any, backend: Device) -> Any:
    """Any framework's array as one of the backend's, without a copy if it is there already."""
    framework = framework_of(x)
    with backend.scope():
        is_there = framework is not None and place_of(x) == backend.name
        return backend.put(adapter(str(framework)).to_jax(x) if is_there else to_numpy(x))


def _role_of(x: Any) -> Role:
    return Role.DATA if _is_an_example(x) else Role.SETTING


def _layout_of(x: Any) -> AnyLayout:
    framework = framework_of(x)
    return adapter(framework).layout_of(x) if framework else Layout.DENSE


def _layouts(arrays: Sequence[Any], given: Given) -> tuple[AnyLayout, ...]:
    if given.layouts is None:
        return tuple(map(_layout_of, arrays))
    originals = iter(given.layouts)
    return tuple(next(originals) if is_array(x) else Layout.DENSE for x in arrays)


def with_copies(given: Given) -> Given:
    """With arrays of its own, so that nothing which later happens to the user's can change it."""

    def copied(x: Any) -> Any:
        if isinstance(x, Described):
            return dataclasses.replace(x, example=copied(x.example))
        return adapter(framework_of(x) or "numpy").copy_of_an_example(x)

    call = Call.of([""] * len(given.args), given.args, given.kwargs, _role_of)
    args, kwargs = call.rebuild([copied(leaf.value) for leaf in call.arrays])
    layouts = [_layout_of(example_of(leaf.value)) for leaf in call.arrays]
    return dataclasses.replace(given, args=args, kwargs=kwargs, layouts=layouts)


def kept(x: Any, device: str) -> Any:
    """A large one stays on its device. Integers are read by the host, which infers their meaning."""
    if str(x.dtype).endswith("_x2"):
        raise UsageError(
            f"An array of {x.dtype} has two numbers in each element. Pass them one to an element, as float8_e4m3fn "
            "holds them, and pack them in a function around the kernel."
        )
    if math.prod(x.shape) > HOST_LIMIT and is_floating(x):
        return shared(x, Device(judging_device(device)))
    return to_numpy(x).copy()


def require_usable(reference: Any, given: Given) -> None:
    """Raises UsageError for what is wrong whatever the kernel is."""
    for name, keywords in (("kwargs", given.kwargs), ("params", given.params)):
        if not isinstance(keywords, Mapping):
            raise UsageError(f"`{name}` must be a dict of keywords, not {type(keywords).__name__}.")
    if not op_of(reference) and not callable(reference):
        raise UsageError(f"The reference must be a refops op, a function or a module, not {name_of(reference)}.")


def binding_of(
    kernel: Any, reference: Any, given: Given, framework: str, device: str, shelf: Shelf = NOWHERE
) -> Binding:
    """`kernel` is None if there is only a result. Kernels that ask the same of the reference share it on `shelf`."""
    require_usable(reference, given)
    op = op_of(reference)
    call = _flattened(reference, op, given)
    marks = {i: leaf.value for i, leaf in enumerate(call.arrays) if isinstance(leaf.value, Described)}
    arrays = [example_of(leaf.value) for leaf in call.arrays]
    domains = {i: mark.domain for i, mark in marks.items() if mark.domain}
    projected = {i: own.structure for i, own in domains.items() if own.structure and own.structure.is_of_a_matrix}
    layouts = _layouts(arrays, given)
    call = call.but(
        leaves=tuple(map(_without_its_array, call.leaves)),
        canonical=given.canonical,
        column_major=tuple(i for i, x in enumerate(arrays) if _is_for_tensor_cores(x, layouts[i])),
    )
    call = shards.with_shardings(call, arrays)
    own_call, stored = call, list[Pair]()
    if kernel is not None and not op and given.shares_parameters:
        call, own_call, stored = _with_modules(kernel, reference, call, framework, arrays, given, device)
    named = [*enumerate(arrays), *((own.name, own.value) for own, _ in stored)]
    copies = (shelf.get((device, name), functools.partial(kept, x, device)) if is_array(x) else x for name, x in named)
    examples = as_arrays(copies, may_be_integers=kernel is not None and not op)
    examples = _in_the_kernels_dtypes(examples, stored)
    wanted, constants = tuple(i for i, x in enumerate(arrays) if adapter(framework).wants_gradient(x)), list[int]()
    if op:
        own = _op_for(kernel, reference, op, given, call, projected)
        shelf = shelf.part(framework, device, kernel is None, repr(own.params))
        found = shelf.get("reference", lambda: own)
    elif examples:
        own_call, prefers_torch = own_call.but(projected=projected), any(framework_of(x) == "torch" for x in arrays)
        forms = [(leaf.name, leaf.role, x.dtype) for leaf, x in zip(own_call.arrays, examples, strict=True)]
        shelf = shelf.part(framework, device, kernel is None, *forms)

        def read() -> Reference:
            return reading_of(reference, given.params, own_call, examples, device, prefers_torch)

        found = shelf.get("reference", read)
        if kernel is not None:
            constants = [i for i in shelf.get("constants", lambda: found.constants(examples)) if i not in wanted]
        if constants:
            call, own_call = (one.with_role(Role.FIXED, constants) for one in (call, own_call))
            found = shelf.get("reference with constants", read)
    else:
        raise UsageError(
            f"{the_reference(name_of(reference))} is not a refops op, so its arguments are unknown. "
            "Pass example arrays after it."
        )
    return Binding(
        reference=found,
        call=call.but(on_the_host=_on_the_host(arrays)),
        examples=examples,
        layouts=layouts + (Layout.DENSE,) * len(stored) if set(layouts) - {Layout.DENSE} else (),
        dims={i: mark.dims for i, mark in marks.items() if mark.dims is not None},
        domains=domains,
        wanted=wanted,
        constants=tuple(call.names[i] for i in constants),
        frozen=tuple(a.name for a, b in stored if a.is_parameter and a.is_trained and not b.is_trained),
        is_plain=not (marks or stored) and len(arrays) == len(given.args) and all(map(_is_flat, given.args)),
    ).on(shelf)


def _on_the_host(arrays: Sequence[Any]) -> tuple[int, ...]:
    """The integers and scalars that the user keeps on the CPU, beside examples that are on a GPU."""
    tensors = {i: x for i, x in enumerate(arrays) if framework_of(x) == "torch"}
    if all(place_of(x) == "cpu" for x in tensors.values()):
        return ()
    return tuple(i for i, x in tensors.items() if place_of(x) == "cpu" and not (x.ndim and is_floating(x)))


def _is_for_tensor_cores(x: Any, layout: AnyLayout) -> bool:
    """They take the right factor of a float8 product in column-major order, and in no other."""
    return isinstance(layout, Strides) and layout.strides == (1, x.shape[0]) and only_stores(x.dtype)


def _is_flat(x: Any) -> bool:
    return is_array(x) or is_number(x)


def _without_its_array(leaf: Leaf) -> Leaf:
    return leaf if leaf.role is Role.SETTING else dataclasses.replace(leaf, value=None)


def names_of(function: Any, count: int) -> list[str]:
    """A module's are those of its `forward`."""
    kind = adapter(framework_of(function) or "jax").bound_class
    return argument_names(kind.forward_of(function), count, "arg{}")


def _flattened(reference: Any, op: refops.Op | None, given: Given) -> Call:
    """A Python number is an array where an op takes one, or where there is no other."""
    names = names_of(op or reference, len(given.args))
    call = Call.of(names, given.args, given.kwargs, _role_of)
    if op:
        names = [name for name in names if name in declaration_of(op).inputs.args]
    elif call.arrays:
        return call
    leaves = [
        dataclasses.replace(leaf, role=Role.DATA) if leaf.name in names and is_number(leaf.value) else leaf
        for leaf in call.leaves
    ]
    return call.but(leaves=tuple(leaves))


def _with_modules(
    kernel: Any, reference: Any, call: Call, framework: str, arrays: Sequence[Any], given: Given, device: str
) -> tuple[Call, Call, list[Pair]]:
    """The kernel's call and the reference's, if both have parameters. A module beside a function keeps its own."""
    of_reference = adapter("torch" if holds_torch_modules(reference, call) else "jax")
    theirs = of_reference.bound_class(reference, call.settings).stored()
    own = adapter(framework).bound_class(kernel, call.settings).stored()
    if not own or not theirs:
        return call, call, []
    pairs = matched(theirs, own)
    lacking = [(a, dataclasses.replace(a, name="")) for a in without_a_partner(theirs, own, pairs)]
    if lacking and adapter(framework).keeps_state:  # those that the reference updates are results, which are due
        examples = as_arrays(
            kept(x, device) if is_array(x) else x for x in (*arrays, *(a.value for a, _ in (*pairs, *lacking)))
        )
        own_call = _with_slots(call, [*pairs, *lacking], framework)[1]
        found = reading_of(reference, given.params, own_call, examples, device, prefers_torch=True).call
        pairs += [pair for i, pair in enumerate(lacking, len(arrays) + len(pairs)) if found and i in found.written]
    return *_with_slots(call, pairs, framework), pairs


def _with_slots(call: Call, pairs: Sequence[Pair], framework: str) -> tuple[Call, Call]:
    for_kernel, for_reference = list(call.leaves), list(call.leaves)
    for a, b in pairs:
        role = Role.PARAMETER if a.is_trained and b.is_trained else Role.FIXED
        is_compared = is_floating(a.value) and adapter(framework).keeps_state
        slot, its_slot = Slot(b.name, b.axes_from(a)), Slot(a.name, is_compared=is_compared)
        for_kernel.append(Leaf(a.name, role, slot=slot, sharding=shards.before_transposing(b.value, slot.axes)))
        for_reference.append(Leaf(a.name, role, slot=its_slot, sharding=shards.sharding_of(a.value)))
    return call.but(leaves=tuple(for_kernel)), call.but(leaves=tuple(for_reference))


def _in_the_kernels_dtypes(examples: Sequence[Any], stored: Sequence[Pair]) -> tuple[Any, ...]:
    found = list(examples)
    for i, (_, own) in enumerate(stored, len(examples) - len(stored)):
        dtype = np.dtype(str(own.value.dtype).rpartition(".")[2])
        if is_floating(own.value) and is_floating(found[i]) and found[i].dtype != dtype:
            found[i] = found[i].astype(dtype)
    return tuple(found)


def _op_for(
    kernel: Any, reference: Any, op: refops.Op, given: Given, call: Call, projected: Mapping[int, Any]
) -> Reference:
    """An op takes its settings as keywords, so the call's plain values become its parameters."""
    arrays, count = declaration_of(op).inputs.args, len(given.args)
    for name, due in zip(call.names, arrays, strict=False):
        if name in given.kwargs and name != due:
            raise UsageError(f"The reference is {op!r}, so the array {name} must come later, or have another name.")
    params = {name: x for name, x in given.kwargs.items() if name not in arrays} | dict(given.params)
    for name, own_name, x in zip(names_of(op, count), names_of(kernel, count), given.args, strict=True):
        if x is not None and name not in call.names and not any(map(_is_an_example, jax.tree.leaves(x))):
            params.setdefault(_parameter_for(op, own_name, x, params), x)
    if not given.canonical and not projected:
        return reference_for(reference, params)
    return JaxReference(reference, params, changes={"canonical": given.canonical, "projected": projected})


def _parameter_for(op: refops.Op, name: str, value: Any, given: Mapping[str, Any]) -> str:
    """The one that the kernel calls so, or else the only one that takes such a value."""
    defaults = declaration_of(op).defaults
    if name in defaults:
        return name
    alike = [own for own, usual in defaults.items() if type(usual) is type(value) or given.get(own, ...) == value]
    alike = [own for own in alike if own in name.split("_")] or alike  # as in is_causal
    if len(alike) != 1:
        raise UsageError(
            f"The reference is {op!r}, and nothing says which of its parameters {value!r} is. Pass it in `kwargs`, "
            "or bind it with a lambda and tell the reference about it with `params`."
        )
    return alike[0]
