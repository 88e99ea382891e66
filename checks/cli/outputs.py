"""The files that a run writes its report to. None is lost for another's sake, and none is left from an earlier run."""

import os

from absl.flags import FlagValues

from checks.core.errors import UsageError
from checks.core.result import Observation, Topic
from checks.core.words import Quantity
from checks.report import files, json_file, junit, page
from checks.report.report import Report

_WRITERS = {"json": json_file.dumps, "html": page.document, "junit": junit.dumps}


class Outputs:
    def __init__(self, flags: FlagValues) -> None:
        self._paths = {name: path for name in _WRITERS if (path := flags[name].value) is not None}
        self._files = {name: os.path.realpath(path) for name, path in self._paths.items() if not files.is_stream(path)}
        inputs = [("known", flags.known), ("baseline", flags.baseline), *(("merge", path) for path in flags.merge)]
        self._inputs = {os.path.realpath(path): name for name, path in inputs if path is not None}

    def require_possible(self) -> None:
        """Before the run, so that its results are not lost at the end. Only a JSON report may replace another."""
        taken = dict(self._inputs)
        for name, file in self._files.items():
            if file in taken and (name != "json" or taken[file] == "known"):
                raise UsageError(f"--{taken[file]} and --{name} both name {self._paths[name]}. Give each its own file.")
            taken[file] = name
        for path in self._paths.values():
            files.check_writable(path)

    def mark_unfinished(self, why: str) -> None:
        """Puts a report that is not ok into each file, except one that the run reads."""
        remark = Topic("", "", "").result("", Quantity.VALUE, "", Observation.remark(why))
        paths = {name: self._paths[name] for name, file in self._files.items() if file not in self._inputs}
        _write(Report([remark], complete=False), paths)

    def write(self, report: Report) -> list[str]:
        """Returns a message for each file that could not be written."""
        paths = dict(self._paths)
        if not report.complete and self._files.get("json") in self._inputs:
            paths["json"] += ".incomplete"  # a part of a run must not take the place of a whole one
        return _write(report, paths)


def _write(report: Report, paths: dict[str, str]) -> list[str]:
    problems = []
    for name, path in paths.items():
        try:
            files.write_atomically(path, _WRITERS[name](report))
        except UsageError as error:
            problems.append(str(error))
    return problems
