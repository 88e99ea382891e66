"""One adapter and one op table per framework. A framework is imported only when it is asked for."""

import importlib
from typing import Any

from checks.errors import UsageError, describe, unknown
from checks.subjects.base import Subject

# name: (package, adapter class)
FRAMEWORKS = {
    "jax": ("jax", "JaxSubject"),
    "jax.eager": ("jax", "EagerJaxSubject"),
    "torch": ("torch", "TorchSubject"),
    "torch.compile": ("torch", "CompiledTorchSubject"),
    "numpy": ("numpy", "NumpySubject"),
    "cupy": ("cupy", "CupySubject"),
    "tensorflow": ("tensorflow", "TensorflowSubject"),
}
ALIASES = {"pytorch": "torch", "triton": "torch", "np": "numpy", "tf": "tensorflow", "jnp": "jax"}


def parse_framework(given: Any) -> str:
    name = str(getattr(given, "__name__", given)).strip().lower()
    if ALIASES.get(name, name) not in FRAMEWORKS:
        raise unknown("framework", given, FRAMEWORKS)
    return ALIASES.get(name, name)


def framework_of(array: Any) -> str | None:
    packages = {kind.__module__.partition(".")[0] for kind in type(array).__mro__}
    return "jax" if "jaxlib" in packages else next((name for name in FRAMEWORKS if name in packages), None)


def _module(framework: str, part: str) -> Any:
    package = FRAMEWORKS[framework][0]
    try:
        importlib.import_module(package)
    except ImportError as error:
        raise UsageError(
            f'{package} cannot be imported ({describe(error)}). In the refops folder, run: pip install ".[{package}]"'
        ) from error
    return importlib.import_module(f"checks.subjects.{package}_{part}")


def adapter(framework: str) -> type[Subject]:
    return getattr(_module(framework, "subject"), FRAMEWORKS[framework][1])


def table(framework: str) -> dict[str, Any]:
    """The library's own function for each op, called like the reference. None where it has none."""
    return _module(framework, "table").TABLE


def place_of(array: Any) -> str | None:
    """The device that an array of any framework is on."""
    framework = framework_of(array)
    return _module(framework, "subject").place_of(array) if framework else None
