"""`digits`."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.arguments import checked_seed
from checks.core.call import Role, name_of
from checks.core.case import GIVEN, Case
from checks.core.devices import parse_device
from checks.core.domains import Domain
from checks.core.errors import NoExactForm, UsageError, first_line
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.function import Function
from checks.frameworks.jax.devices import start_jax_frugally
from checks.frameworks.jax.function import NEEDS_VALUES, JaxFunction
from checks.frameworks.jax.traced import TracedFunction
from checks.frameworks.registry import adapter, parse_framework
from checks.kernels.binding import Binding, Given, binding_of, example_of
from checks.kernels.request import usual_device, usual_framework
from checks.searches.conclusion import concluded
from checks.searches.outcome import Digits
from checks.searches.search import search
from checks.searches.space import Space, Variable
from checks.searches.subject import Subject
from checks.searches.vectors import takes_vectors
from checks.truth.boxes.box import BlackBox
from checks.truth.eager import EagerReference
from checks.truth.reference import JaxReference, Reference
from refops.toolkit import is_array, to_numpy


def digits(
    fn: Callable[..., Any],
    *args: Any,
    reference: Callable[..., Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    order: int = 1,
    framework: str | None = None,
    device: Any = None,
    seed: int = 0,
) -> Digits:
    """Search for the input at which `fn` has the fewest right digits, and name the line that loses them.

    The search runs in the dtype of the examples `args`, over all finite numbers or between the bounds that `arg` gives.
    It raises nothing for a bad result: look at `stable`, or print what it returns.

    Args:
      fn: a JAX or PyTorch function of numbers, or of small arrays. With a `reference`, it may be any kernel.
      reference: what `fn` is meant to compute, in JAX, PyTorch, NumPy, SciPy or mpmath. Without one, the truth is `fn`
        itself in exact arithmetic, in which a series stays that series.
      order: 0 leaves out the gradient.

    The other arguments are those of `verify`.
    """
    if not callable(fn) or order not in (0, 1):
        raise UsageError("`digits` takes a function, its examples, and an order of 0 (values) or 1 (gradients too).")
    start_jax_frugally()
    rng, given = np.random.default_rng(checked_seed(seed)), _given(args, kwargs or {})
    named = None if framework is None else parse_framework(framework)
    framework = named or usual_framework(fn, given)
    device = usual_device(fn, given, framework) if device is None else parse_device(device)
    with np.errstate(all="ignore"):
        own = _own_steps(fn, given, framework, device, is_needed=reference is None)
        if own and not named and framework == "numpy":  # examples of NumPy do not say whose function it is
            framework = "jax" if own.reference.is_traced else "torch"
        binding = own if own and reference is None else binding_of(fn, reference, given, framework, device)
        with adapter(framework)(fn, binding.call, device) as function:
            return _searched(function, binding, own.reference if own else None, order, rng)


def _given(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Given:
    """Python's floats are float64 examples, unless there are arrays beside them."""
    if not any(is_array(example_of(x)) for x in jax.tree.leaves((args, kwargs))):
        args = [np.asarray(x) if isinstance(x, float | complex) else x for x in args]
    if not any(is_array(x) and is_floating(x) for x in map(example_of, jax.tree.leaves((args, kwargs)))):
        raise UsageError("`digits` needs a floating-point example after the function, as in digits(f, 1.0).")
    return Given(args=args, kwargs=kwargs)


def _own_steps(fn: Any, given: Given, framework: str, device: str, is_needed: bool) -> Binding | None:
    """The function as its own reference. None if its steps cannot be seen."""
    try:
        found = binding_of(None, fn, given, framework, device)
        if isinstance(found.reference, JaxReference | EagerReference):
            return found
        reason = "It is no JAX or PyTorch function."
    except UsageError as error:
        reason = first_line(error.__cause__ or error)
    if is_needed:
        raise UsageError(f"{name_of(fn)} cannot be run in exact arithmetic, so give `digits` a `reference=`.\n{reason}")
    return None


def _searched(
    function: Function, binding: Binding, own: Reference | None, order: int, rng: np.random.Generator
) -> Digits:
    examples = list(map(to_numpy, binding.examples))
    _require_floats(function, examples)
    numbers = _space_of(binding, [x.ravel()[:1].reshape([1] * min(x.ndim, 1)) for x in examples])
    is_elementwise = takes_vectors(function, binding.reference, own, examples, numbers)
    space = numbers if is_elementwise else _space_of(binding, examples)
    walked = None if own is None else _in_its_own_steps(function)
    title = " · ".join([function.name, function.device, space.variables[0].example.dtype.name])

    def against(truth: Reference, quantity: Quantity) -> Digits:
        subject = Subject(function, quantity, space, truth, own, is_elementwise)
        return concluded(subject, search(subject, rng), walked, title)

    truth, remarks, gradient = binding.reference, [], None
    try:
        value = against(truth, Quantity.VALUE)
    except NoExactForm as error:
        raise UsageError(f"{error} Give `digits` a `reference=` without it, such as one in mpmath.") from None
    if isinstance(truth, BlackBox) and not truth.is_sharper_than(space.variables[0].format, Quantity.VALUE):
        remarks.append("The reference computes in float64 too, and has its own errors. One in mpmath would be sharper.")
        with contextlib.suppress(NoExactForm):  # the two may lose the same digits
            if own and value.stable and not (by_itself := against(own, Quantity.VALUE)).stable:
                truth, value = own, by_itself
    name = "its own steps in exact arithmetic" if truth is own else truth.name
    ranges = ", ".join("{} from {:.3g} to {:.3g}".format(one.name, *one.bounds) for one in space.variables)
    if order and own and isinstance(truth, BlackBox):
        remarks.append("The gradient is held to its own steps in exact arithmetic, as the reference has none.")
        truth = own
    try:
        gradient = against(truth, Quantity.GRAD) if order else None
    except Exception as error:  # it has none, or none in exact arithmetic. What was found for the value stands.
        remarks.append(f"The gradient was not searched: {first_line(error)}")
    scope = f"Tried {value.count:,} inputs against {name}: {ranges}."
    return dataclasses.replace(value, grad=gradient, _scope=(scope, *remarks))


def _require_floats(function: Function, examples: Sequence[np.ndarray]) -> None:
    """Whatever else it raises for its examples is the user's to see."""
    try:
        results = function.run(Case(GIVEN, tuple(examples)), Quantity.VALUE).values
    except NEEDS_VALUES as error:
        raise UsageError(
            f"{function.name} looks at its values in Python, and so cannot be jitted. Write that with `jnp.where` or "
            '`lax.cond`, or pass framework="jax.eager".'
        ) from error
    if not any(is_floating(y) and y.size for y in results):
        raise UsageError(f"{function.name} returns no floating-point number, so it has no digits to lose.")


def _space_of(binding: Binding, examples: Sequence[np.ndarray]) -> Space:
    variables = []
    for i, (leaf, x) in enumerate(zip(binding.call.arrays, examples, strict=True)):
        domain = binding.domains.get(i, Domain())
        if is_floating(x) and x.size and leaf.role is Role.DATA and not domain.fixed:
            variables.append(Variable(i, leaf.name, x, domain))
    if not variables:
        raise UsageError("No argument is left to vary. Give a floating-point example that is neither empty nor fixed.")
    return Space(examples, variables)


def _in_its_own_steps(function: Function) -> Function:
    if isinstance(function, JaxFunction):
        return TracedFunction(function.fn, function.call, function.device, jax.enable_x64.value)
    return function
