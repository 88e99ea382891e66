"""Several stored reports as one."""

import re
from collections.abc import Sequence
from typing import Any

from checks.core.errors import UsageError
from checks.report import json_file
from checks.report.report import Report

_WHOLE = "1/1"
_SHARD = re.compile(r"[1-9]\d{0,5}/([1-9]\d{0,5})")
_MOST_LISTED = 8  # missing shards in a message


def merge(paths: Sequence[str]) -> Report:
    """Either all the shards of one run, or whole runs."""
    reports = {path: json_file.load(path) for path in paths}
    for path, report in reports.items():
        if not report.complete and not report._rows:
            raise UsageError(f"{path} is of a run that ended before it had any result. Make that run again.")
    shards = {path: str(report.environment.get("run", {}).get("shard", _WHOLE)) for path, report in reports.items()}
    environments = {path: _without_the_shard(report) for path, report in reports.items()}
    if set(shards.values()) != {_WHOLE}:
        _require_one_run(environments)
        _require_every_shard(shards)
    results = {json_file.encode(r): r for report in reports.values() for r in report.results}  # a copy counts once
    strict, complete = any(r.strict for r in reports.values()), all(r.complete for r in reports.values())
    return Report(list(results.values()), strict, _joined(list(environments.values())), complete)


def _without_the_shard(report: Report) -> dict[str, Any]:
    run = {name: value for name, value in report.environment.get("run", {}).items() if name != "shard"}
    return {**report.environment, "run": run}


def _what_must_agree(environment: dict[str, Any]) -> dict[str, Any]:
    """The host of a GPU may have any processor."""
    devices = environment.get("devices", {})
    gpus = {name: value for name, value in devices.items() if not name.startswith("cpu")}
    flags = {f"--{name}": value for name, value in environment["run"].items()}
    return {**flags, **environment.get("versions", {}), **(gpus or devices)}


def _require_one_run(environments: dict[str, dict[str, Any]]) -> None:
    (first, own), *others = ((path, _what_must_agree(one)) for path, one in environments.items())
    for path, other in others:
        for name in own | other:
            if own.get(name) != other.get(name):
                raise UsageError(
                    f"These reports are shards of different runs: {name} is {own.get(name, 'absent')} in {first}, "
                    f"and {other.get(name, 'absent')} in {path}. Give every shard the same flags, versions and device."
                )


def _require_every_shard(shards: dict[str, str]) -> None:
    counts = set()
    for path, shard in shards.items():
        if not (match := _SHARD.fullmatch(shard)):
            raise UsageError(f"{path} is a damaged report: its shard is {shard!r}. Write it again with --json.")
        counts.add(int(match[1]))
    if len(counts) > 1:
        raise UsageError("These reports are shards of different runs. Give every --shard the same count.")
    count, given = counts.pop(), set(shards.values())
    if lacking := [f"{i}/{count}" for i in range(1, count + 1) if f"{i}/{count}" not in given]:
        listed = ", ".join(lacking[:_MOST_LISTED])
        raise UsageError(f"Shard {listed} is missing. Give the reports of all {count} shards.")


def _joined(environments: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Every version and device that took part. The flags are kept only if all had the same."""
    joined: dict[str, Any] = {}
    for part in ("versions", "devices"):
        values: dict[str, dict[str, None]] = {}
        for environment in environments:
            for name, value in environment.get(part, {}).items():
                values.setdefault(name, {})[str(value)] = None
        joined[part] = {name: ", ".join(found) for name, found in values.items()}
    run = environments[0]["run"]
    if run and all(environment["run"] == run for environment in environments):
        joined["run"] = run | {"shard": _WHOLE}
    return joined
