"""Finds the adapter and the op table of a framework, by its name or by one of its arrays."""

import importlib
from typing import Any

from checks.core.errors import UsageError, describe, unknown
from checks.frameworks.function import Function
from checks.frameworks.transforms import Transforms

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
_TRANSFORMS = {"JAX": ("jax", "JaxTransforms"), "PyTorch": ("torch", "TorchTransforms")}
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


def has_transforms(adapter: type[Function]) -> bool:
    return adapter.library in _TRANSFORMS


def transforms_of(function: Function) -> Transforms | None:
    """None for a framework that has no transformations."""
    if not has_transforms(type(function)):
        return None
    framework, name = _TRANSFORMS[function.library]
    return getattr(part_of(framework, "transforms"), name)(function)


def table(framework: str) -> dict[str, Any]:
    """The library's own function for each op, called like the reference. None where it has none."""
    return part_of(framework, "table").TABLE


def place_of(array: Any) -> str | None:
    """The device that an array of any framework is on."""
    framework = framework_of(array)
    return adapter(framework).place_of(array) if framework else None
