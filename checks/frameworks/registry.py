"""Finds the adapter and the op table of a framework, by its name or by one of its arrays."""

import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from checks.core.call import Call
from checks.core.errors import UsageError, describe, unknown
from checks.frameworks.function import Function
from checks.frameworks.jax.devices import start_jax_frugally
from checks.frameworks.model import EagerFunction, Model

# name: (package, adapter class)
FRAMEWORKS = {
    "jax": ("jax", "JaxFunction"),
    "jax.eager": ("jax", "EagerJaxFunction"),
    "torch": ("torch", "TorchFunction"),
    "torch.compile": ("torch", "CompiledTorchFunction"),
    "numpy": ("numpy", "NumpyFunction"),
    "cupy": ("cupy", "CupyFunction"),
    "tensorflow": ("tensorflow", "TensorflowFunction"),
}
_ALIASES = {"pytorch": "torch", "triton": "torch", "np": "numpy", "tf": "tensorflow", "jnp": "jax"}


def parse_framework(given: Any) -> str:
    name = str(getattr(given, "__name__", given)).strip().lower()
    name = _ALIASES.get(name, name)
    if name not in FRAMEWORKS:
        raise unknown("framework", given, FRAMEWORKS)
    return name


def framework_of(thing: Any) -> str | None:
    """Of an array or a module."""
    packages = {kind.__module__.partition(".")[0] for kind in type(thing).__mro__}
    return "jax" if "jaxlib" in packages else next((name for name in FRAMEWORKS if name in packages), None)


def part_of(framework: str, part: str) -> Any:
    package = FRAMEWORKS[framework][0]
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f'{package} cannot be imported ({describe(error)}). In the refops folder, run: pip install ".[{package}]"'
        ) from error
    return importlib.import_module(f"checks.frameworks.{package}.{part}")


def adapter(framework: str) -> type[Function]:
    return getattr(part_of(framework, "function"), FRAMEWORKS[framework][1])


def table(framework: str) -> dict[str, Any]:
    """The library's own function for each op, called like the reference. None where it has none."""
    return part_of(framework, "table").TABLE


def place_of(array: Any) -> str | None:
    """The device that an array of any framework is on."""
    framework = framework_of(array)
    return adapter(framework).place_of(array) if framework else None


def as_reference(fn: Callable[..., Any], call: Call, home: str) -> EagerFunction:
    return part_of("torch", "reference").TorchAsReference(fn, call, home)


def model_of(fn: Callable[..., Any], args: Sequence[Any]) -> Model:
    """A JAX or PyTorch function over pytrees, bound to the user's own arguments."""
    if not callable(fn):
        raise UsageError(f"The first argument must be a function, not {type(fn).__name__}.")
    start_jax_frugally()
    torch = sys.modules.get("torch")
    things = [fn, getattr(fn, "__self__", None), *jax.tree.leaves(args)]
    if torch and any(isinstance(x, torch.Tensor | torch.nn.Module) for x in things):
        return part_of("torch", "model").TorchModel.of_call(fn, args)
    return part_of("jax", "model").JaxModel.of_call(fn, args)
