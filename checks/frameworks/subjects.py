"""Finds out whose code a model is, and makes it a subject."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from checks.core import trees
from checks.core.closures import reachable
from checks.core.errors import UsageError
from checks.frameworks.jax.devices import start_jax_frugally
from checks.frameworks.registry import checked_kwargs, framework_of, part_of
from checks.frameworks.watching import Subject
from refops.toolkit import is_array

_PACKAGES = {"torch": "torch", **dict.fromkeys(("jax", "jaxlib", "flax", "equinox", "refops"), "jax")}
_CLASSES = {"torch": "TorchSubject", "jax": "JaxSubject"}


def _framework_in(thing: Any) -> str | None:
    if inspect.ismodule(thing):
        names = [thing.__name__]
    elif inspect.isroutine(thing) and not inspect.ismethod(thing):
        names = [getattr(thing, "__module__", None) or getattr(thing, "__objclass__", type).__module__]
    else:
        names = [kind.__module__ for kind in type(thing).__mro__]
    return next(filter(None, (_PACKAGES.get(name.partition(".")[0]) for name in names)), None)


def _written_in(fn: Any) -> str | None:
    """The framework of the first module that it is or refers to, or else the only one that its code uses."""
    things = [thing for _, thing in reachable({"": fn})]
    if found := _framework_in(fn.func if isinstance(fn, functools.partial) else getattr(fn, "__self__", None) or fn):
        return found
    layers = [x for x in things if callable(x) and not inspect.isroutine(x) and not inspect.isclass(x)]
    used = set(filter(None, map(_framework_in, things)))
    return used.pop() if len(used) == 1 else next(filter(None, map(_framework_in, layers)), None)


def subjects_of(
    functions: Mapping[str, Callable[..., Any]], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> list[Subject]:
    """`functions` are under the names that a message gives them. Each gets the arrays in its own framework."""
    for name, fn in functions.items():
        if not callable(fn):
            raise UsageError(f"{name} must be a function or a module, not {type(fn).__name__}.")
    arguments = tuple(args), checked_kwargs(kwargs)
    start_jax_frugally()
    given = [framework_of(x) for _, x in trees.leaves(arguments)]
    of_arguments = next((one for one in given if one in _CLASSES), None)
    own = [_written_in(fn) for fn in functions.values()]
    if len(own) == 1 and of_arguments:  # its code may well use both
        own = [of_arguments]
    frameworks = [one or of_arguments or next(filter(None, own), "jax") for one in own]
    found = []
    for fn, framework in zip(functions.values(), frameworks, strict=True):
        kind = getattr(part_of(framework, "subject"), _CLASSES[framework])
        takes_numpy = len(set(frameworks)) == 1 and of_arguments == framework

        def converted(path: Any, x: Any, kind: Any = kind, takes_numpy: bool = takes_numpy) -> Any:
            is_foreign = is_array(x) and framework_of(x) != kind.framework and getattr(x, "ndim", 0) > 0
            return kind.array_from(x) if is_foreign and not takes_numpy else x

        found.append(kind(fn, *trees.mapped(arguments, converted)))
    return found
