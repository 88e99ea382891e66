"""Judges the files that another program wrote, by the same rules as any subject."""

import dataclasses
import pathlib
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import refops
from checks.cli.exchange.layout import FORMAT, MANIFEST, VERSION, Stored
from checks.core.arguments import find_op
from checks.core.case import Case, matches
from checks.core.errors import UsageError
from checks.core.formats import Format, is_floating
from checks.core.result import Observation, Result
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.function import Outcome
from checks.frameworks.numpy.function import NumpyFunction
from checks.kernels.job import Job
from checks.kernels.runner import Runner
from checks.kernels.subject import Subject
from checks.report.files import read_text
from checks.truth.expected import Expected
from refops.toolkit import declaration_of

_LONGEST_ERROR = 600  # characters that are read of a program's own message


@dataclasses.dataclass(frozen=True)
class _Entry:
    id: str
    job: Job
    case: Case
    values: list[Stored]
    gradients: list[Stored | None]  # for each floating input


class _Folder(Subject):
    """The outputs that a program wrote for `entry`. It cannot be run on anything else."""

    can_run_again = False

    def __init__(self, entry: _Entry, path: str) -> None:
        super().__init__(entry.job, NumpyFunction(print, entry.job.call, "cpu"), lambda *where: None)
        self.entry, self.device, self._path = entry, path, pathlib.Path(path)

    def run(self, case: Case, quantity: Quantity, mode: Mode | None = None) -> Outcome | Observation:
        said, entry = self._path / f"{self.entry.id}.error", self.entry
        has_values = all((self._path / stored.file).exists() for stored in entry.values)
        if said.is_file() and (quantity is not Quantity.VALUE or not has_values):
            with said.open(errors="replace") as text:
                return Observation(Verdict.ERROR, Kind.RAISED, f"{said}: {text.read(_LONGEST_ERROR).strip()}")
        try:
            values = [stored.read(self._path) for stored in entry.values]
            if quantity is Quantity.VALUE:
                return Outcome(values)
            return Outcome(values, [None if x is None else x.read(self._path) for x in entry.gradients])
        except OSError as error:
            return Observation(Verdict.ERROR, Kind.MISSING, str(error))


class _StoredRunner(Runner):
    def derivatives(self, value: Expected) -> Sequence[Quantity]:
        return (Quantity.GRAD,) if value.case.cotangents else ()


def _entry(found: Any, folder: pathlib.Path, precision: Format | None) -> _Entry:
    op = find_op(found["op"])
    arrays, cotangents = (tuple(Stored.parse(x).read(folder) for x in found[key]) for key in ("inputs", "cotangents"))
    settings = dict.fromkeys(found["unset"]) | {
        k: tuple(v) if isinstance(v, list) else v for k, v in found["params"].items()
    }
    params = {name: value for name, value in settings.items() if declaration_of(op).defaults.get(name, ...) != value}
    job = Job(
        reference=op.name,
        framework="numpy",
        kernel="outputs",
        params=params,
        dtype=None,
        examples=arrays,
        precision=precision,
    )
    due = [y.shape for y in job.truth.outputs(arrays) if is_floating(y)]
    if cotangents and [g.shape for g in cotangents] != due:
        raise ValueError(f"the cotangents should have the shapes {due}")
    names, by_name = job.truth.argument_names(len(arrays)), {x["name"]: Stored.parse(x) for x in found["gradients"]}
    roles = [arg.floating and arg.role != "target" for arg in job.truth.spec.arg_list]
    tangents = tuple(np.zeros_like(x) if moves else None for x, moves in zip(arrays, roles, strict=False))
    case = Case(str(found["name"]), arrays, cotangents, tangents, bool(found["extreme"]))
    gradients = [by_name.get(name) for name, x in zip(names, arrays, strict=True) if is_floating(x)]
    identifier = Stored.parse({"file": found["id"], "dtype": "bool", "shape": []}).file
    return _Entry(identifier, job, case, list(map(Stored.parse, found["values"])), gradients)


def _entries(folder: pathlib.Path, precision: Format | None) -> Iterator[_Entry]:
    path = folder / MANIFEST
    try:
        manifest = tomllib.loads(read_text(path, "the list of cases that --export writes"))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Export the cases again.") from None
    if (
        manifest.get("format") != FORMAT
        or manifest.get("version") != VERSION
        or not isinstance(manifest.get("case"), list)
    ):
        raise UsageError(
            f"{path} is not a list of cases in format version {VERSION}. Export them again, or upgrade refops."
        )
    for number, found in enumerate(manifest["case"], 1):
        try:
            yield _entry(found, folder, precision)
        except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise UsageError(f"{path}, case {number}: {problem}. Export the cases again.") from None


def judge_outputs(
    path: str,
    outputs: Sequence[str],
    ops: Sequence[refops.Op],
    only: Sequence[str],
    skip: Sequence[str],
    precision: Format | None,
) -> list[Result]:
    for folder in outputs:
        if not pathlib.Path(folder).is_dir():
            raise UsageError(f"There is no folder {folder}. --outputs names the folder that your program wrote.")
    runners: dict[Any, _StoredRunner] = {}
    results = []
    for entry in _entries(pathlib.Path(path), precision):
        job, case = entry.job, entry.case
        if job.truth.op not in ops or (only and not matches(case.name, only)) or matches(case.name, skip):
            continue
        key = job.truth.name, repr(job.params), tuple(x.dtype for x in case.arrays)
        if key not in runners:
            runners[key] = _StoredRunner(job)
        runners[key].subjects = {label: _Folder(entry, label) for label in outputs}
        for result in runners[key].check(case):
            command = _command(path, outputs, entry, result.verdict == Verdict.NOTE)
            results.append(dataclasses.replace(result, reproduce=command) if result.reproduce else result)
    return results


def _command(path: str, outputs: Sequence[str], entry: _Entry, strict: bool) -> str:
    words = ["python", "-m", "checks.run", "--judge", path]
    for label in outputs:
        words += ["--outputs", label]
    words += ["--op", entry.job.truth.name, "--case", entry.case.name]
    if entry.job.precision:
        words += ["--precision", entry.job.precision.name]
    return shlex.join([*words, "--strict"] if strict else words)
