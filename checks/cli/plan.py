"""The jobs that a command line asks for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import refops
from checks.cli.options import Options
from checks.errors import UsageError
from checks.job import OWN, Job
from checks.sweeps.driver import arity_of
from checks.truth.reference import reference_for

_USUAL = ["float32", "bfloat16", "complex64"]
_ONCE = ("empty", "single", "ragged", "tall")  # a reference is the same program in every dtype, and each shape compiles
_FURTHER = ["float16", "float64", "complex128"]


def _swept(options: Options, op: refops.Op, params: Mapping[str, Any]) -> list[str]:
    """Without --op, a sweep takes the ops that fit the dtype."""
    arity = arity_of(reference_for(op, params))
    if options.flags.op:
        return options.dtypes or (["float16", "bfloat16"] if arity == 2 else ["float32"])
    return [dtype for dtype in options.dtypes or ["float32"] if 0 < arity * np.dtype(dtype).itemsize <= 4]


def plan(options: Options, framework: str, devices: tuple[str, ...]) -> list[Job]:
    thorough = options.flags.thorough
    dtypes = options.dtypes or (["float32"] if options.kernel or options.flags.export else _USUAL + _FURTHER * thorough)
    brief = framework == OWN and not options.only and not options.flags.export
    jobs = []
    for op in options.ops:
        variants = op._declared.variants[: None if thorough else 1]
        if options.kernel or options.params is not None:
            variants = [options.params or {}]
        for params in variants:
            for dtype in _swept(options, op, params) if options.flags.sweep else dtypes:
                if dtype.startswith("complex") and not op._declared.inputs.complex:
                    continue
                if framework == "numpy" and dtype == "bfloat16" and not options.dtypes:
                    continue
                job = Job(
                    reference=op.name,
                    framework=framework,
                    kernel=options.kernel,
                    params=params,
                    dtype=dtype,
                    devices=devices,
                    shapes=options.shapes,
                    only=options.only,
                    skip=options.skip + _ONCE * (brief and not thorough and dtype != dtypes[0]),
                    order=options.order,
                    precision=options.precision,
                    seed=options.seed,
                    sweep=options.flags.sweep,
                    brief=brief,
                )
                jobs.append(job)
    if not jobs:
        raise UsageError(f"None of these ops takes {' or '.join(dtypes)}. Choose a real dtype, such as float32.")
    index, count = options.shard
    if index > len(jobs):
        raise UsageError(f"Shard {index}/{count} is empty: there are only {len(jobs)} jobs. Use fewer shards.")
    return jobs[index - 1 :: count]
