"""Functions by address: `package.module:name` or `path/to/file.py:name`."""

import functools
import importlib
import importlib.util
import os
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

from checks.core.errors import UsageError, describe, unknown

# A kernel's module often imports NumPy or JAX beside its own framework, so those come last.
_PACKAGES = {"torch": "torch", "triton": "torch", "cupy": "cupy", "tensorflow": "tensorflow", "jax": "jax"}
_PACKAGES |= {"jaxlib": "jax", "refops": "jax", "numpy": "numpy", "scipy": "numpy"}


@functools.cache
def _module(where: str) -> types.ModuleType:
    if not where.endswith(".py"):
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as `python -m` has it, so a local file wins over an installed package
        return importlib.import_module(where)
    path = pathlib.Path(where).expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {where}. Paths are taken from {os.getcwd()}.")
    sys.path.append(str(path.parent))
    name = f"{path.stem}_subject" if path.stem in sys.modules else path.stem
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def module_at(where: str, remedy: str) -> types.ModuleType:
    try:
        return _module(where)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {where}: {describe(error)}\n{remedy}") from error


def load(address: str) -> Callable[..., Any]:
    where, _, name = address.rpartition(":")
    found: Any = module_at(where, "Give it as my.module:fn or file.py:fn.")
    for part in name.split("."):
        if not hasattr(found, part):
            raise unknown(f"function in {where},", part, dir(found), "Give it as my.module:fn or file.py:fn")
        found = getattr(found, part)
    if not callable(found):
        raise UsageError(f"{address} is a {type(found).__name__}, not a function.")
    return found


def guess_framework(address: str) -> str:
    """From what the function refers to, or else from what its module imports."""
    function, scope = load(address), vars(_module(address.rpartition(":")[0]))
    used = [scope[name] for name in getattr(getattr(function, "__code__", None), "co_names", ()) if name in scope]

    def package(thing: Any) -> str:
        name = thing.__name__ if isinstance(thing, types.ModuleType) else getattr(thing, "__module__", None)
        return str(name).partition(".")[0]

    nearby = {package(thing) for thing in (function, type(function), *used)}
    if nearby & {"numpy", "scipy"} and len(nearby & _PACKAGES.keys() - {"numpy", "scipy"}) == 0 and len(used) == 1:
        return "numpy"
    for found in (nearby - {"numpy", "scipy"}, nearby | set(map(package, scope.values()))):
        if known := [framework for name, framework in _PACKAGES.items() if name in found]:
            return known[0]
    return "jax"


def address_of(function: Any) -> str | None:
    """How another process would load this function, if it can."""
    name, module = getattr(function, "__qualname__", ""), sys.modules.get(getattr(function, "__module__", None) or "")
    file = getattr(module, "__file__", None)
    if module is None or module.__name__ == "__main__" or not file:
        return None
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not function:
        # Lambdas and the results of decorators and factories go by the name that they were bound to.
        name = next((key for key, value in vars(module).items() if value is function), "")
    if not name:
        return None
    path = pathlib.Path(file)
    here = pathlib.Path(*module.__name__.split(".")).with_suffix(".py").resolve() == path.resolve()
    if here or "site-packages" in path.parts or path.name == "__init__.py":
        return f"{module.__name__}:{name}"
    return f"{os.path.relpath(path) if path.is_relative_to(os.getcwd()) else path}:{name}"
