"""Judges the files that another program wrote, by the same rules as any subject."""

import dataclasses
import pathlib
import shlex
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import refops
from checks.cases.case import Case, matches
from checks.dtypes import is_floating
from checks.errors import UsageError
from checks.exchange.layout import FORMAT, MANIFEST, VERSION, Stored
from checks.job import Job
from checks.judge.verdict import Judgement
from checks.report.files import read_text
from checks.result import Result
from checks.runner import Runner
from checks.subjects.base import Outcome, Subject
from checks.truth.reference import find_op


@dataclasses.dataclass(frozen=True)
class _Entry:
    id: str
    job: Job
    case: Case
    values: list[Stored]
    gradients: list[Stored | None]  # for each floating input


class _Raised(Exception):
    pass


class _Folder(Subject):
    entry: _Entry

    def __init__(self, path: pathlib.Path, label: str) -> None:
        super().__init__(print, label)
        self._path = path

    def run(self, case: Case, quantity: str) -> Outcome:
        said = self._path / f"{self.entry.id}.error"
        wanted: Sequence[Stored | None] = self.entry.values if quantity == "value" else self.entry.gradients
        if said.is_file() and (
            quantity != "value" or not all((self._path / x.file).exists() for x in self.entry.values)
        ):
            with said.open(errors="replace") as text:
                raise _Raised(f"{said}: {text.read(600).strip()}")
        return Outcome([None if stored is None else stored.read(self._path) for stored in wanted])

    def value(self, arrays: Sequence[Any]) -> Any:
        raise UsageError("Stored outputs cannot be computed for other inputs.")


class _StoredRunner(Runner):
    def _quantities(self, case: Case) -> Iterable[str]:
        return ("value", "grad") if case.cotangents else ("value",)

    def _raised(self, error: BaseException, key: tuple[str, str], case: Case) -> Judgement:
        return Judgement("error", "raised" if isinstance(error, _Raised) else "missing", str(error))

    def _smallest(self, *details: Any) -> tuple[str, ...]:
        return ()


def _entry(found: Any, folder: pathlib.Path, precision: str | None) -> _Entry:
    op = find_op(found["op"])
    arrays, cotangents = (tuple(Stored.parse(x).read(folder) for x in found[key]) for key in ("inputs", "cotangents"))
    settings = dict.fromkeys(found["unset"]) | {
        k: tuple(v) if isinstance(v, list) else v for k, v in found["params"].items()
    }
    params = {name: value for name, value in settings.items() if op._declared.defaults.get(name, ...) != value}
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
    roles = [arg.floating and arg.role != "target" for arg in op._declared.inputs.args.values()]
    tangents = tuple(np.zeros_like(x) if moves else None for x, moves in zip(arrays, roles, strict=False))
    case = Case(str(found["name"]), arrays, cotangents, tangents, bool(found["extreme"]))
    gradients = [by_name.get(name) for name, x in zip(names, arrays, strict=True) if is_floating(x)]
    identifier = Stored.parse({"file": found["id"], "dtype": "bool", "shape": []}).file
    return _Entry(identifier, job, case, list(map(Stored.parse, found["values"])), gradients)


def _entries(folder: pathlib.Path, precision: str | None) -> Iterator[_Entry]:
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
    precision: str | None,
) -> list[Result]:
    for folder in outputs:
        if not pathlib.Path(folder).is_dir():
            raise UsageError(f"There is no folder {folder}. --outputs names the folder that your program wrote.")
    folders = {label: _Folder(pathlib.Path(label), label) for label in outputs}
    runners: dict[Any, _StoredRunner] = {}
    results = []
    for entry in _entries(pathlib.Path(path), precision):
        job, case = entry.job, entry.case
        if job.truth.op not in ops or (only and not matches(case.name, only)) or matches(case.name, skip):
            continue
        key = job.truth.name, repr(job.params), tuple(x.dtype for x in case.arrays)
        runner = runners[key] = runners.get(key) or _StoredRunner(job)
        runner.subjects = dict(folders)
        for subject in folders.values():
            subject.entry = entry
        flags = ["--judge", path, *(word for label in outputs for word in ("--outputs", label)), "--op", job.truth.name]
        command = shlex.join(
            [
                "python",
                "-m",
                "checks.run",
                *flags,
                "--case",
                case.name,
                *(["--precision", precision] if precision else []),
            ]
        )
        results += [dataclasses.replace(r, reproduce=r.reproduce and command) for r in runner.check(case)]
    return results
