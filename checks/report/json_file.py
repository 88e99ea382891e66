"""Reports as JSON. Fields that hold their default are left out."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from checks.core.errors import UsageError
from checks.core.result import EXTREME, Result
from checks.core.words import Kind, Verdict
from checks.report.files import read_text
from checks.report.report import Report

FORMAT, VERSION = "refops-report", 1
_BLANK = Result(op="", subject="", device="", dtype="", case="", quantity="", verdict="")
_FIELDS = {
    field.name: field.default is field.default_factory is dataclasses.MISSING for field in dataclasses.fields(Result)
}


def encode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so it is written as text."""
    return {k: str(v) if isinstance(v, float) and math.isinf(v) else v for k, v in params.items()}


def decode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {k: float(v) if v in ("inf", "-inf") else tuple(v) if isinstance(v, list) else v for k, v in params.items()}


def _encode(result: Result) -> str:
    found = {k: v for k, required in _FIELDS.items() if (v := getattr(result, k)) or required}
    return json.dumps(found | ({"params": encode_params(result.params)} if result.params else {}), allow_nan=False)


def dumps(report: Report) -> str:
    head = {"format": FORMAT, "version": VERSION, "ok": report.ok, "complete": report.complete, "strict": report.strict}
    lines = [
        f" {json.dumps(key)}: {json.dumps(value)},"
        for key, value in (
            head | {"environment": report.environment, "coverage": dataclasses.asdict(report.coverage)}
        ).items()
    ]
    for key, results in (("failures", report.failures), ("notes", report.notes), ("results", report.results)):
        lines += [f' "{key}": [', ",\n".join(f"  {_encode(r)}" for r in results), " ]" if key == "results" else " ],"]
    return "\n".join(["{", *filter(None, lines), "}", ""])


def read_versioned(path: Any, format: str, version: int, what: str) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, what))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}. It should be {what}.") from None
    except RecursionError:
        data = None
    if not isinstance(data, dict) or data.get("format") != format or not isinstance(data.get("version"), int):
        raise UsageError(f"{path} is not {what}.")
    if data["version"] > version:
        raise UsageError(f"{path} has format version {data['version']}; this refops reads up to {version}. Upgrade it.")
    return data


def _type_of(field: str) -> Any:
    blank = getattr(_BLANK, field)
    if isinstance(blank, str):
        return str
    return int | float if isinstance(blank, float) else type(blank)


def _decode(found: dict[str, Any]) -> Result:
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in found.items() if k in _FIELDS}
    for name, value in fields.items():
        if not isinstance(value, _type_of(name)):
            raise TypeError(f"{name} is {value!r}")
    if fields.get("verdict") not in list(Verdict) or not all(
        isinstance(line, str) for line in fields.get("evidence", ())
    ):
        raise TypeError(f"verdict is {fields.get('verdict')!r}")
    if not all(isinstance(n, int) for n in (*fields.get("sizes", {}).values(), *fields.get("facts", {}).values())):
        raise TypeError("sizes and facts must be whole numbers")
    fields["params"] = decode_params(fields.get("params", {}))
    return Result(**_with_symptoms(fields))


def _with_symptoms(fields: dict[str, Any]) -> dict[str, Any]:
    """The first release stored neither `extreme` nor `symptom`. Its messages begin with them."""
    message, implied = fields.get("message", ""), {}
    if message.startswith(EXTREME):
        implied = {"extreme": True}
    elif fields.get("kind") == Kind.RAISED:
        implied = {"symptom": message.partition(":")[0]}
    return implied | fields


def load(path: str) -> Report:
    data = read_versioned(path, FORMAT, VERSION, "a report written by --json")
    try:
        environment = {key: dict(value) for key, value in data["environment"].items()}
        return Report(list(map(_decode, data["results"])), bool(data["strict"]), environment, bool(data["complete"]))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is a damaged report ({error!r}). Write it again with --json.") from None


def merge(paths: Sequence[str]) -> Report:
    """The shards of one run. If one is missing, the result is incomplete and so not ok."""
    reports = [load(path) for path in paths]
    runs = [dict(report.environment.get("run", {})) for report in reports]
    shards = [str(run.pop("shard", "1/1")) for run in runs]
    counts = {shard.partition("/")[2] for shard in shards}
    if counts != {"1"}:
        if len(counts) > 1 or any(run != runs[0] for run in runs):
            raise UsageError("These reports are shards of different runs. Give every shard the same flags.")
        count = counts.pop()
        if lacking := [f"{i}/{count}" for i in range(1, int(count) + 1) if f"{i}/{count}" not in shards]:
            raise UsageError(f"Shard {', '.join(lacking)} is missing. Give the reports of all {count} shards.")
    results = {_encode(r): r for report in reports for r in report.results}  # a file given twice counts once
    environment = {**reports[0].environment, "run": runs[0]}
    return Report(list(results.values()), any(r.strict for r in reports), environment, all(r.complete for r in reports))
