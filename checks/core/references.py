"""What a function refers to: the modules, optimisers and arrays that it closes over."""

import contextlib
import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_DEPTH = 5  # references to follow from the function: through a few wrappers to its module, not into whole libraries


def _global_names(code: types.CodeType) -> Iterator[str]:
    """Also those that a comprehension or an inner function reads."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _variables_of(function: types.FunctionType) -> dict[str, Any]:
    code, defaults = function.__code__, function.__defaults__ or ()
    found = {name: function.__globals__[name] for name in _global_names(code) if name in function.__globals__}
    found |= zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not filled yet
            found[name] = cell.cell_contents
    return found


def _referred_to(name: str, thing: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(thing, functools.partial):
        return [*((name, part) for part in (thing.func, *thing.args)), *thing.keywords.items()]
    if inspect.ismethod(thing):
        return [(name, thing.__self__), (name, thing.__func__)]
    if inspect.isfunction(thing):
        return _variables_of(thing).items()
    if isinstance(thing, dict | list | tuple):
        parts = thing.items() if isinstance(thing, dict) else enumerate(thing)
        return [(f"{name}.{key}".removeprefix("."), part) for key, part in parts]
    is_an_array_or_a_torch_module = hasattr(type(thing), "dtype") or hasattr(type(thing), "named_modules")
    if inspect.ismodule(thing) or inspect.isclass(thing) or is_an_array_or_a_torch_module:
        return ()
    return getattr(thing, "__dict__", {}).items()


def reachable(things: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """These, and then what they refer to. Each comes once, with the name of a variable that holds it."""
    found: dict[int, tuple[str, Any]] = {}
    layer = list(things.items())
    for _ in range(_DEPTH + 1):
        fresh = [found.setdefault(id(thing), (name, thing)) for name, thing in layer if id(thing) not in found]
        layer = [other for name, thing in fresh for other in _referred_to(name, thing)]
    return list(found.values())
