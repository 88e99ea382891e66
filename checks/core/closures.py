"""What a function refers to, and a copy of the function that refers to other things."""

import contextlib
import copy
import dis
import functools
import inspect
import types
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

_DEPTH = 6  # references to follow: through a few wrappers and containers, not into whole libraries
_PLAIN = (str, bytes, int, float, type(None), type, types.ModuleType)


@functools.lru_cache(maxsize=2**12)
def _globals_read_by(code: types.CodeType) -> tuple[str, ...]:
    """Also those that a comprehension or an inner function reads."""
    own = [one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"]
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return (*own, *(name for one in inner for name in _globals_read_by(one)))


def _defaults_of(function: types.FunctionType) -> dict[str, Any]:
    """Of the positional parameters."""
    code, defaults = function.__code__, function.__defaults__ or ()
    return dict(zip(code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount], defaults, strict=False))


def _cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _variables_of(function: types.FunctionType) -> dict[str, Any]:
    known = function.__globals__
    found = {name: known[name] for name in _globals_read_by(function.__code__) if name in known}
    found |= _defaults_of(function) | (function.__kwdefaults__ or {})
    for name, cell in _cells_of(function).items():
        with contextlib.suppress(ValueError):  # it is not filled yet
            found[name] = cell.cell_contents
    return found


def _function_with(function: types.FunctionType, new: dict[str, Any]) -> types.FunctionType:
    cells, defaults, keywords = _cells_of(function), _defaults_of(function), function.__kwdefaults__ or {}
    new_globals = {name: x for name, x in new.items() if name not in {*cells, *defaults, *keywords}}
    other = types.FunctionType(
        function.__code__,
        function.__globals__ | new_globals if new_globals else function.__globals__,
        function.__name__,
        tuple(new.get(name, x) for name, x in defaults.items()),
        tuple(types.CellType(new[name]) if name in new else cell for name, cell in cells.items()),
    )
    other.__kwdefaults__ = {name: new.get(name, x) for name, x in keywords.items()}
    return other


def _parts_of(thing: Any) -> dict[Any, Any]:
    """An array has none. Nor has a PyTorch module, which lists its contents itself."""
    if isinstance(thing, _PLAIN) or hasattr(type(thing), "dtype") or hasattr(type(thing), "named_modules"):
        return {}
    if inspect.isfunction(thing):
        return _variables_of(thing)
    if inspect.ismethod(thing):
        return dict(enumerate([thing.__func__, thing.__self__]))
    if isinstance(thing, functools.partial):
        return dict(enumerate([thing.func, *thing.args])) | thing.keywords
    if isinstance(thing, dict | UserDict):
        return dict(thing)
    if isinstance(thing, list | tuple):
        return dict(enumerate(thing))
    return dict(getattr(thing, "__dict__", {}))


def _with_parts(thing: Any, new: dict[Any, Any]) -> Any:
    if inspect.isfunction(thing):
        return _function_with(thing, new)
    parts = _parts_of(thing) | new
    if inspect.ismethod(thing):
        return types.MethodType(*parts.values())
    if isinstance(thing, functools.partial):
        keywords = {name: parts.pop(name) for name in thing.keywords}
        function, *args = parts.values()
        return functools.partial(function, *args, **keywords)
    if isinstance(thing, list | tuple):
        return type(thing)(*parts.values()) if hasattr(thing, "_fields") else type(thing)(parts.values())
    other = copy.copy(thing)
    if isinstance(thing, dict | UserDict):
        for key, part in new.items():
            other[key] = part
    else:
        vars(other).update(new)
    return other


def _name_of_part(thing: Any, name: str, key: Any) -> str:
    if inspect.isfunction(thing):
        return key
    if inspect.ismethod(thing) or (isinstance(thing, functools.partial) and isinstance(key, int)):
        return name
    return f"{name}.{key}".removeprefix(".")


def reachable(things: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """These, and then what they refer to. Each comes once, with the name of the variable or attribute that holds it."""
    found: dict[int, tuple[str, Any]] = {}
    layer = list(things.items())
    for _ in range(_DEPTH):
        fresh = [found.setdefault(id(thing), (name, thing)) for name, thing in layer if id(thing) not in found]
        layer = []
        for name, thing in fresh:
            for key, part in _parts_of(thing).items():
                is_an_attribute = isinstance(key, str) and not isinstance(thing, dict | UserDict)
                layer.append((key if is_an_attribute else _name_of_part(thing, name, key), part))
    return list(found.values())


def rebound(name: str, thing: Any, is_leaf: Callable[[Any], bool], change: Callable[[str, Any], Any]) -> Any:
    """With each leaf that it is or refers to passed through `change`, once, under the name of its variable.

    Whatever holds a changed leaf is copied: a function, a method, a container or a plain object.
    """
    done: dict[tuple[int, int], Any] = {}

    def visit(name: str, thing: Any, depth: int) -> Any:
        key = id(thing), 0 if is_leaf(thing) else depth
        if key not in done:
            done[key] = change(name, thing) if is_leaf(thing) else look_inside(name, thing, depth)
        return done[key]

    def look_inside(name: str, thing: Any, depth: int) -> Any:
        parts = _parts_of(thing) if depth < _DEPTH else {}
        visited = {key: visit(_name_of_part(thing, name, key), part, depth + 1) for key, part in parts.items()}
        new = {key: part for key, part in visited.items() if part is not parts[key]}
        return _with_parts(thing, new) if new else thing

    return visit(name, thing, 0)


def leaves_in(name: str, thing: Any, is_leaf: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """Those that `rebound` would reach, with their names."""
    found = []

    def note(name: str, leaf: Any) -> Any:
        found.append((name, leaf))
        return leaf

    rebound(name, thing, is_leaf, note)
    return found
