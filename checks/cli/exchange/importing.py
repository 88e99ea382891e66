"""Judges the files that another program wrote, by the same rules as any subject."""

import dataclasses
import pathlib
import shlex
from collections.abc import Sequence
from typing import Any

from checks.cli.exchange.manifest import ExportedCase, entries
from checks.cli.options import Options
from checks.core.case import Case, matches
from checks.core.errors import UsageError
from checks.core.result import Observation, Result
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.function import Outcome
from checks.frameworks.numpy.function import NumpyFunction
from checks.kernels.checker import Checker
from checks.kernels.job import Job
from checks.kernels.owed import Owed
from checks.kernels.subject import Subject
from checks.truth.expected import Expected

_LONGEST_ERROR = 600  # characters that are read of a program's own message


class _Folder(Subject):
    """The outputs that a program wrote for `entry`. It cannot be run on anything else."""

    can_run_again = False

    def __init__(self, entry: ExportedCase, path: str) -> None:
        super().__init__(entry.job, NumpyFunction(print, entry.job.call, "cpu"), lambda *where: None)
        self.entry, self.device, self._path = entry, path, pathlib.Path(path)

    def run(self, case: Case, quantity: Quantity, mode: Mode | None = None) -> Outcome | Observation:
        said, entry = self._path / f"{self.entry.id}.error", self.entry
        # A program that wrote its values may have failed in the gradients, if any are due.
        has_values = all((self._path / stored.file).exists() for stored in entry.values)
        if said.is_file() and (quantity is not Quantity.VALUE or not has_values or not case.cotangents):
            with said.open(errors="replace") as text:
                return Observation(Verdict.ERROR, Kind.RAISED, f"{said}: {text.read(_LONGEST_ERROR).strip()}")
        try:
            values = [stored.read(self._path) for stored in entry.values]
            if quantity is Quantity.VALUE:
                return Outcome(values)
            return Outcome(values, [None if x is None else x.read(self._path) for x in entry.gradients])
        except OSError as error:
            return Observation(Verdict.ERROR, Kind.MISSING, str(error))


class _StoredChecker(Checker):
    def __init__(self, job: Job, folders: Sequence[str]) -> None:
        super().__init__(job)
        self.owed = Owed(job, folders)

    def derivatives(self, value: Expected) -> Sequence[Quantity]:
        return (Quantity.GRAD,) if value.case.cotangents else ()


def _dtypes(entry: ExportedCase) -> set[str]:
    return {x.dtype.name for x in entry.case.arrays}


def _is_wanted(entry: ExportedCase, options: Options) -> bool:
    name = entry.case.name
    if entry.job.truth.op not in options.ops or (options.dtypes and not _dtypes(entry) & set(options.dtypes)):
        return False
    if "extreme" in options.skip and entry.case.extreme:
        return False
    return (not options.only or matches(name, options.only)) and not matches(name, options.skip)


def _require_exported(options: Options, judged: set[str], cases: set[str]) -> None:
    """What was asked for by name must have been among the cases."""
    flags = options.flags
    asked = [f"--op {op.name}" for op in options.ops if flags.op] + [f"--dtype {name}" for name in options.dtypes]
    asked += [f"--order {flags.order}"] if flags.order else []
    lacking = [one for one in asked if one not in judged]
    lacking += [f"--case {wanted}" for wanted in options.only if not any(matches(name, [wanted]) for name in cases)]
    if lacking:
        raise UsageError(
            f"{flags.judge} has no case for {', '.join(lacking)}, with the other flags. "
            "Export the cases again with it, or leave it out."
        )


def judge_outputs(options: Options) -> list[Result]:
    path, outputs = options.flags.judge, options.flags.outputs
    for folder in outputs:
        if not pathlib.Path(folder).is_dir():
            raise UsageError(f"There is no folder {folder}. --outputs names the folder that your program wrote.")
    checkers: dict[Any, _StoredChecker] = {}
    results, judged, cases = [], set[str](), set[str]()
    for entry in entries(pathlib.Path(path), options.precision):
        if not _is_wanted(entry, options):
            continue
        job, case = entry.job, entry.case
        judged |= {f"--op {job.truth.name}", f"--order {1 if case.cotangents else 0}"}
        judged |= {f"--dtype {name}" for name in _dtypes(entry)}
        cases.add(case.name)
        key = job.truth.name, repr(job.params), tuple(x.dtype for x in case.arrays)
        if key not in checkers:
            checkers[key] = _StoredChecker(job, outputs)
        checkers[key].subjects = {label: _Folder(entry, label) for label in outputs}
        for result in checkers[key].check(case):
            command = _command(path, outputs, entry, result.verdict == Verdict.NOTE)
            results.append(dataclasses.replace(result, reproduce=command) if result.reproduce else result)
    _require_exported(options, judged, cases)
    return [*results, *(result for checker in checkers.values() for result in checker.left_unjudged())]


def _command(path: str, outputs: Sequence[str], entry: ExportedCase, strict: bool) -> str:
    words = ["python", "-m", "checks.run", "--judge", path]
    for label in outputs:
        words += ["--outputs", label]
    words += ["--op", entry.job.truth.name, "--case", entry.case.name]
    if entry.job.precision:
        words += ["--precision", entry.job.precision.name]
    return shlex.join([*words, "--strict"] if strict else words)
