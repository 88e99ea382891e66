"""Reports as JSON. Fields that hold their default are left out."""

import dataclasses
import json
import math
import typing
from collections.abc import Mapping
from typing import Any

from checks.core.errors import UsageError
from checks.core.result import ABANDONED, EXTREME, Result
from checks.core.words import Kind, Verdict
from checks.report.files import parsed, read_text
from checks.report.report import Report
from checks.report.stored_types import require

FORMAT, VERSION = "refops-report", 1
_WHAT, _REMEDY = "a report written by --json", "Write it again with --json."
_FIELDS = {
    field.name: field.default is field.default_factory is dataclasses.MISSING for field in dataclasses.fields(Result)
}
_ITEMS: dict[str, Any] = {
    "at": int,
    "evidence": str,
    "also": str,
    "gradients": str,
    "allowances": str,
    "fixed": str,
    "skipped": str,
    "accuracy": (float, int),
    "sizes": int,
    "configs": str,
    "facts": (int, bool),
}
_IN_JSON: dict[Any, Any] = {tuple: list, Mapping: dict, float: (float, int)}
_TYPES = {
    field.name: _IN_JSON.get(typing.get_origin(field.type) or field.type, field.type)
    for field in dataclasses.fields(Result)
}


def encode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so it is written as text."""
    return {k: str(v) if isinstance(v, float) and math.isinf(v) else v for k, v in params.items()}


def decode_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {k: float(v) if v in ("inf", "-inf") else tuple(v) if isinstance(v, list) else v for k, v in params.items()}


def encode(result: Result) -> str:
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
        lines += [f' "{key}": [', ",\n".join(f"  {encode(r)}" for r in results), " ]" if key == "results" else " ],"]
    return "\n".join(["{", *filter(None, lines), "}", ""])


def _read(path: str) -> dict[str, Any]:
    try:
        data = parsed(json.loads, read_text(path, _WHAT), path, _WHAT)
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: {error.msg}. It should be {_WHAT}.") from None
    except UsageError:
        raise
    except ValueError:  # a number of thousands of digits
        data = None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise UsageError(f"{path} is not {_WHAT}.")
    if type(data.get("version")) is not int:
        raise UsageError(f"{path} has the version {data.get('version')!r}, where a whole number is due. {_REMEDY}")
    if data["version"] > VERSION:
        raise UsageError(f"{path} has format version {data['version']}; this refops reads up to {VERSION}. Upgrade it.")
    return data


def _decode(found: Any) -> Result:
    fields = {name: value for name, value in require("it", found, dict).items() if name in _FIELDS}
    for name, value in fields.items():
        require(name, value, _TYPES[name], _ITEMS.get(name))
    if lacking := [name for name, required in _FIELDS.items() if required and name not in fields]:
        raise ValueError(f"it lacks {lacking[0]!r}")
    if fields["verdict"] not in list(Verdict):
        raise ValueError(f"its verdict is {fields['verdict']!r}")
    json.dumps(fields.get("params"), allow_nan=False)
    fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    fields["params"] = decode_params(fields.get("params", {}))
    return Result(**_with_symptoms(fields))


def _with_symptoms(fields: dict[str, Any]) -> dict[str, Any]:
    """The first release stored neither `extreme` nor `symptom`. Its messages say them."""
    message = fields.get("message", "")
    implied: dict[str, Any] = {}
    if message.startswith(EXTREME):
        implied = {"extreme": True}
    elif fields.get("kind") == Kind.RAISED:
        implied = {"symptom": message.partition(":")[0]}
    elif message.endswith("the remaining cases were not run."):
        implied = {"symptom": ABANDONED}
    return implied | fields


def load(path: str) -> Report:
    data, where = _read(path), ""
    try:
        strict, complete = (require(name, data.get(name), bool) for name in ("strict", "complete"))
        environment = require("environment", data.get("environment"), dict, dict)
        results = []
        for number, found in enumerate(require("results", data.get("results"), list), 1):
            where = f"in result {number}, "
            results.append(_decode(found))
    except ValueError as error:
        raise UsageError(f"{path} is a damaged report: {where}{error}. {_REMEDY}") from None
    return Report(results, strict, environment, complete)
