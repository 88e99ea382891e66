"""Entry points that reach `checks`. They live here because a user's own checks.py can hide that package."""

import importlib
import importlib.util
import pathlib
import sys
from types import ModuleType


def import_checks(module: str) -> ModuleType:
    spec = importlib.util.find_spec("checks")
    origin = pathlib.Path(spec.origin or next(iter(spec.submodule_search_locations or []), "")) if spec else None
    if origin is None or not (origin.parent / "core" / "formats.py").is_file():
        raise ImportError(f"{origin} hides the `checks` package of refops. Rename it, or take its folder off the path.")
    return importlib.import_module(f"checks.{module}")


def main() -> None:
    try:
        run = import_checks("run")
    except ImportError as error:
        print(f"refops: {error}", file=sys.stderr)
        sys.exit(2)
    run._as_a_program()
