"""Finds out whose code a function is, and binds it to its user's arguments: as a model, or as a subject to watch."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax

from checks.core import trees
from checks.core.closures import reachable
from checks.core.errors import UsageError
from checks.frameworks.jax.devices import start_jax_frugally
from checks.frameworks.model import Model
from checks.frameworks.registry import framework_of, part_of
from checks.frameworks.watching import Plan, Run, Watchable
from refops.toolkit import is_array

T = TypeVar("T")

_PACKAGES = {"torch": "torch", **dict.fromkeys(("jax", "jaxlib", "flax", "equinox", "refops"), "jax")}
_MODELS = {"torch": "TorchModel", "jax": "JaxModel"}
_SUBJECTS = {"torch": "TorchSubject", "jax": "JaxSubject"}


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


def _checked(functions: Mapping[str, Any], kwargs: Any) -> dict[str, Any]:
    """The keywords. `functions` are under the names that a message gives them."""
    for name, fn in functions.items():
        if not callable(fn):
            raise UsageError(f"{name} must be a function or a module, not {type(fn).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"`kwargs` must be a mapping from names to arguments, not {type(kwargs).__name__}.")
    start_jax_frugally()
    return dict(kwargs or {})


def _given_in(arguments: Any) -> str | None:
    """The framework of the first array or module among them."""
    leaves = (leaf for _, x in trees.leaves(arguments) for leaf in jax.tree.leaves(x))
    return next((one for one in map(framework_of, leaves) if one in _SUBJECTS), None)


def meeting_for(topic: str, fn: Any, args: Sequence[Any], kwargs: Any, reference: Any = None) -> Any:
    """A `Meeting` of frameworks/torch, if this process is a rank of `torch.distributed`. Otherwise None."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    if callable(fn) and (_written_in(fn) or _given_in((tuple(args), kwargs))) != "torch":
        return None
    return part_of("torch", "meeting").Meeting(topic, fn, args, kwargs, reference)


def run_of(subject: Watchable, plan: Plan, ranks: Any) -> Run:
    """With `ranks`, all of them must ask. A failure on any, in either pass, is then raised on all."""
    return part_of("torch", "on_ranks").run_together(ranks, subject, plan) if ranks else subject.run(plan)


def on_each(ranks: Any, work: Callable[[], T]) -> T:
    """This rank's answer, unless the work raises on any. Without `ranks`, it is just done."""
    return ranks.each(work) if ranks else work()


def of_all(ranks: Any, own: T) -> list[T]:
    """What each rank has in the place of this, or this alone."""
    return ranks.exchange(own) if ranks else [own]


def model_of(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, closed_over: bool = False
) -> Model:
    """With `closed_over`, the parameters that the function only refers to are among its arrays too."""
    kwargs = _checked({"The first argument": fn}, kwargs)
    framework = _given_in((tuple(args), kwargs)) or _written_in(fn) or "jax"
    return getattr(part_of(framework, "model"), _MODELS[framework]).of_call(fn, args, kwargs, closed_over)


def subjects_of(
    functions: Mapping[str, Callable[..., Any]], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> list[Watchable]:
    """Each gets the arrays in its own framework."""
    arguments = tuple(args), _checked(functions, kwargs)
    of_arguments, own = _given_in(arguments), [_written_in(fn) for fn in functions.values()]
    if len(own) == 1 and of_arguments:  # its code may well use both
        own = [of_arguments]
    frameworks = [one or of_arguments or next(filter(None, own), "jax") for one in own]
    found = []
    for fn, framework in zip(functions.values(), frameworks, strict=True):
        kind = getattr(part_of(framework, "subject"), _SUBJECTS[framework])
        takes_numpy = len(set(frameworks)) == 1 and of_arguments == framework

        def converted(path: Any, x: Any, kind: Any = kind, takes_numpy: bool = takes_numpy) -> Any:
            is_foreign = is_array(x) and framework_of(x) != kind.framework and getattr(x, "ndim", 0) > 0
            return kind.array_from(x) if is_foreign and not takes_numpy else x

        found.append(kind(fn, *trees.mapped(arguments, converted)))
    return found
