"""Finds the adapter and the op table of a framework, by its name or by one of its arrays."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.closures import reachable
from checks.core.errors import UsageError, describe, unknown
from checks.frameworks.function import Function
from checks.frameworks.jax.devices import start_jax_frugally
from checks.frameworks.model import Model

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


def checked_kwargs(kwargs: Any) -> dict[str, Any]:
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"`kwargs` must be a mapping from names to arguments, not {type(kwargs).__name__}.")
    return dict(kwargs or {})


def model_of(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, closed_over: bool = False
) -> Model:
    """A JAX or PyTorch function over pytrees, bound to the user's own arguments.

    With `closed_over`, the parameters that it only refers to are among its arrays too.
    """
    if not callable(fn):
        raise UsageError(f"The first argument must be a function, not {type(fn).__name__}.")
    kwargs = checked_kwargs(kwargs)
    start_jax_frugally()
    if _runs_in_torch(fn, jax.tree.leaves((args, kwargs))):
        return part_of("torch", "model").TorchModel.of_call(fn, args, kwargs, closed_over)
    return part_of("jax", "model").JaxModel.of_call(fn, args, kwargs, closed_over)


def _runs_in_torch(fn: Callable[..., Any], arguments: Sequence[Any]) -> bool:
    """The arguments decide. If none of them is an array, then what they and the function refer to does."""
    torch = sys.modules.get("torch")
    if not torch:
        return False
    things = [fn, getattr(fn, "__self__", None), *arguments]
    if not any(isinstance(x, jax.Array | np.ndarray) for x in arguments):
        things += [x for _, x in reachable({"": fn, **{str(i): x for i, x in enumerate(arguments)}})]
    return any(isinstance(x, torch.Tensor | torch.nn.Module) for x in things)
