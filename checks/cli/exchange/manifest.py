"""Reads the list of cases that --export wrote."""

import dataclasses
import pathlib
import tomllib
from collections.abc import Iterator
from typing import Any

import numpy as np

from checks.cli.exchange.layout import FORMAT, MANIFEST, VERSION, ArrayFile
from checks.core.arguments import find_op
from checks.core.case import Case
from checks.core.errors import UsageError
from checks.core.formats import Format, is_floating
from checks.kernels.job import Job
from checks.report.files import parsed, read_text
from checks.report.stored_types import require
from refops.toolkit import declaration_of

_WHAT = "the list of cases that --export writes"
_TYPES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["id", "op", "name"], (str,)),
    "extreme": (bool,),
    "params": (dict,),
    "unset": (list, str),
    **dict.fromkeys(["inputs", "cotangents", "values", "gradients"], (list, dict)),
}


@dataclasses.dataclass(frozen=True)
class ExportedCase:
    id: str
    job: Job
    case: Case
    values: list[ArrayFile]
    gradients: list[ArrayFile | None]  # for each floating input


def entries(folder: pathlib.Path, precision: Format | None) -> Iterator[ExportedCase]:
    """Each one's arrays are read when it is reached."""
    path = folder / MANIFEST
    try:
        manifest = parsed(tomllib.loads, read_text(path, _WHAT), path, _WHAT)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Export the cases again.") from None
    cases = manifest.get("case")
    if manifest.get("format") != FORMAT or manifest.get("version") != VERSION or not isinstance(cases, list):
        raise UsageError(
            f"{path} is not a list of cases in format version {VERSION}. Export them again, or upgrade refops."
        )
    count = manifest.get("count", len(list(folder.glob("*.input0.bin"))))  # the first release wrote no count
    if type(count) is not int or count > len(cases):
        raise UsageError(
            f"{path} lists {len(cases)} cases, but {count!r} were exported. Export them again. "
            "To judge only some, use --op, --case or --skip."
        )
    for number, found in enumerate(cases, 1):
        try:
            yield _entry(found, folder, precision)
        except (KeyError, TypeError, ValueError, OSError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise UsageError(f"{path}, case {number}: {problem}. Export the cases again.") from None


def _params(found: dict[str, Any], defaults: Any) -> dict[str, Any]:
    settings = dict.fromkeys(found["unset"])
    for name, value in found["params"].items():
        if isinstance(defaults.get(name), bool):
            require(name, value, bool)
        settings[name] = tuple(value) if isinstance(value, list) else value
    return {name: value for name, value in settings.items() if defaults.get(name, ...) != value}


def _entry(found: Any, folder: pathlib.Path, precision: Format | None) -> ExportedCase:
    for key, types in _TYPES.items():
        require(key, require("it", found, dict)[key], *types)
    op = find_op(found["op"])
    arrays, cotangents = (
        tuple(ArrayFile.parse(x).read(folder) for x in found[key]) for key in ("inputs", "cotangents")
    )
    job = Job(
        reference=op.name,
        framework="numpy",
        kernel="outputs",
        params=_params(found, declaration_of(op).defaults),
        dtype=None,
        examples=arrays,
        precision=precision,
    )
    outputs, values = job.truth.outputs(arrays), list(map(ArrayFile.parse, found["values"]))
    if [y.shape for y in values] != [y.shape for y in outputs]:
        raise ValueError(f"the values should have the shapes {[y.shape for y in outputs]}")
    due = [y.shape for y in outputs if is_floating(y)]
    if (cotangents or found["gradients"]) and [g.shape for g in cotangents] != due:
        raise ValueError(f"the cotangents should have the shapes {due}")
    names, by_name = job.truth.argument_names(len(arrays)), {x["name"]: ArrayFile.parse(x) for x in found["gradients"]}
    roles = [arg.floating and arg.role != "target" for arg in job.truth.spec.arg_list]
    tangents = tuple(np.zeros_like(x) if moves else None for x, moves in zip(arrays, roles, strict=False))
    if not by_name.keys() <= set(names):
        raise ValueError(f"the gradients should be those of {', '.join(names)}")
    case = Case(found["name"], arrays, cotangents, tangents, found["extreme"])
    gradients = [by_name.get(name) for name, x in zip(names, arrays, strict=True) if is_floating(x)]
    identifier = ArrayFile.parse({"file": found["id"], "dtype": "bool", "shape": []}).file
    return ExportedCase(identifier, job, case, values, gradients)
