"""The command or call that reruns one case."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

import numpy as np

from checks.dtypes import is_floating
from checks.job import OWN, Job
from checks.judge.evidence import listed
from checks.loading import address_of
from checks.truth.reference import name_of

_PRINTED = 32  # examples up to this size are written out


def reproducer(job: Job, case: str) -> str:
    subject = (
        job.framework if job.kernel is None else job.kernel if isinstance(job.kernel, str) else address_of(job.kernel)
    )
    if subject is None or job.examples:
        return _call(job, case)
    flags = {
        "subject": subject if subject != OWN else None,
        "framework": job.framework if job.kernel is not None else None,
        "op": job.truth.name,
        "params": ", ".join(f"{k}={_literal(v)}" for k, v in job.truth.params.items()) or None,
        "device": ",".join(job.devices),
        "dtype": job.dtype,
        "shapes": None if job.shapes is None else json.dumps(job.shapes, default=int),
        "precision": job.precision,
        "order": None if job.order == 1 else job.order,
        "seed": job.seed or None,
        "case": None if job.sweep else case,
    }
    if job.kernel is None and not job.truth.params and job.truth.op and job.truth.op._declared.variants[0]:
        flags["params"] = "{}"
    words = [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]
    return shlex.join(["python", "-m", "checks.run", *words, *["--sweep"] * job.sweep])


def _literal(value: Any) -> str:
    return repr(value.item() if isinstance(value, np.generic) else value)


def _name(function: Any, otherwise: str) -> str:
    return name_of(function) if name_of(function).isidentifier() and hasattr(function, "__name__") else otherwise


def _array(x: np.ndarray) -> str:
    values = listed(x.astype(float) if is_floating(x) and x.dtype.kind != "c" else x, x.dtype)
    return f"np.array({values.replace('nan', 'np.nan').replace('inf', 'np.inf')}, {x.dtype.name!r})"


def _call(job: Job, case: str) -> str:
    reference = f"refops.{job.truth.name}" if job.truth.op else _name(job.truth.source, "reference")
    printable = (
        0 < sum(x.size for x in job.examples) <= _PRINTED and all(x.size for x in job.examples) and not job.fixed
    )
    examples = list(map(_array, job.examples)) if printable else ["*examples"] * bool(job.examples)
    keywords: Mapping[str, Any] = {
        "framework": job.framework,
        "device": job.devices[0] if len(job.devices) == 1 else job.devices,
        "dtypes": job.dtype and [job.dtype],
        "params": job.truth.params or None,
        "shapes": job.shapes,
        "precision": job.precision,
        "order": None if job.order == 1 else job.order,
        "seed": job.seed or None,
        "cases": [case],
    }
    if job.sweep:
        keywords = {"dtype": job.dtype} | {name: keywords[name] for name in ("framework", "device", "params", "order")}
    given = [f"{name}={value!r}".replace(": inf", ": 1e999") for name, value in keywords.items() if value is not None]
    arguments = ", ".join([_name(job.kernel, "kernel"), reference, *examples, *given])
    return f"checks.{'sweep' if job.sweep else 'assert_matches'}({arguments})"
