"""Writes cases to a folder."""

import json
import math
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.suite import Suite
from checks.cli.exchange.layout import FORMAT, MANIFEST, MOST_ELEMENTS, VERSION
from checks.core.case import Case
from checks.core.errors import UsageError
from checks.core.formats import is_floating
from checks.kernels.job import Job
from checks.kernels.placement import prepared
from checks.report.files import write_atomically

_NO_LIMIT = -1  # TOML has no None. In a list that can only be a side of a window, for which this means the same.


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key} = {_toml(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml(_NO_LIMIT if one is None else one) for one in value) + "]"
    return str(value) if isinstance(value, float) and math.isinf(value) else json.dumps(value)


def _entry(job: Job, case: Case, identifier: str, folder: pathlib.Path) -> dict[str, Any]:
    def described(label: str, x: Any, **more: str) -> dict[str, Any]:
        dtype = "int32" if x.dtype.kind == "i" else x.dtype.name
        return {**more, "file": f"{identifier}.{label}.bin", "dtype": dtype, "shape": list(x.shape)}

    def written(label: str, x: np.ndarray, **more: str) -> dict[str, Any]:
        entry = described(label, x, **more)
        (folder / entry["file"]).write_bytes(x.tobytes())
        return entry

    named = list(zip(job.truth.argument_names(len(case.arrays)), case.arrays, case.tangents, strict=True))
    cotangents, settings = case.cotangents if job.order else (), job.truth.settings
    return {
        "id": identifier,
        "op": job.truth.name,
        "name": case.name,
        "extreme": case.extreme,
        "params": {name: value for name, value in settings.items() if value is not None},
        "unset": [name for name, value in settings.items() if value is None],
        "inputs": [written(f"input{i}", x, name=name) for i, (name, x, _) in enumerate(named)],
        "cotangents": [written(f"cotangent{i}", np.asarray(g)) for i, g in enumerate(cotangents)],
        "values": [described(f"value{i}", y) for i, y in enumerate(job.truth.outputs(case.arrays))],
        "gradients": [
            described(f"grad{i}", x, name=name)
            for i, (name, x, t) in enumerate(named)
            if cotangents and is_floating(x) and t is not None
        ],
    }


def _require_readable(suite: Suite) -> None:
    """What --judge would refuse is not written."""
    for arrays in map(suite.abstract, suite.pinned):
        largest = max(x.size for x in (*arrays, *suite.outputs(arrays)))
        if largest > MOST_ELEMENTS:
            raise UsageError(
                f"These shapes give an array of {largest:,} elements, and --judge reads at most {MOST_ELEMENTS:,}. "
                "Use smaller shapes."
            )


def export(jobs: Sequence[Job], path: str) -> int:
    folder = pathlib.Path(path)
    entries: list[Any] = []
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UsageError(f"{folder} is not empty. Export to a new folder, so that nothing is overwritten or mixed.")
        cases = [(job, job.suite) for job in jobs]
        for _, suite in cases:
            _require_readable(suite)
        folder.mkdir(parents=True, exist_ok=True)
        for job, suite in cases:
            chosen = suite.planned if job.is_quick else suite.entries  # stored cases cannot be taken apart later
            for case in filter(None, map(suite.case, chosen(job.only, job.skip))):
                case = prepared(job, case).case
                entries.append(_entry(job, case, f"{len(entries):05}-{job.truth.name}", folder))
    except OSError as error:
        raise UsageError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from None
    if not entries:
        raise UsageError("No case is left to export. Loosen --case or --skip.")
    tables = [
        "\n".join(["[[case]]", *(f"{key} = {_toml(value)}" for key, value in entry.items())]) for entry in entries
    ]
    head = f'format = "{FORMAT}"\nversion = {VERSION}\ncount = {len(entries)}'
    write_atomically(folder / MANIFEST, "\n\n".join([head, *tables]) + "\n")
    return len(entries)
