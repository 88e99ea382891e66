"""The jobs that a command line asks for."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

import refops
from checks.cli import problems
from checks.cli.options import Options
from checks.cli.works import OnAnOp, OnExamples
from checks.core.errors import UsageError
from checks.kernels.job import OWN, Job
from checks.kernels.session import Work
from checks.sweeps.driver import MOST_BITS, arity_of
from checks.truth.reference import reference_for
from refops.toolkit import declaration_of

Piece = TypeVar("Piece")
_USUAL = ["float32", "bfloat16", "complex64"]
_FURTHER = ["float16", "float64", "complex128"]
_ONCE = ("empty", "single", "ragged", "tall")  # a reference is the same program in every dtype, and each shape compiles


def _dtypes(options: Options, framework: str) -> list[str]:
    if options.dtypes:
        return options.dtypes
    if options.kernel or options.flags.export:
        return ["float32"]
    dtypes = [*_USUAL, *_FURTHER] if options.flags.thorough else _USUAL
    return [dtype for dtype in dtypes if (framework, dtype) != ("numpy", "bfloat16")]


def _swept_dtypes(options: Options, op: refops.Op, params: Mapping[str, Any]) -> list[str]:
    """Without --op, a sweep takes the ops that fit the dtype."""
    arity = arity_of(reference_for(op, params))
    if options.flags.op:
        return options.dtypes or (["float16", "bfloat16"] if arity == 2 else ["float32"])
    return [dtype for dtype in options.dtypes or ["float32"] if 0 < arity * 8 * np.dtype(dtype).itemsize <= MOST_BITS]


def _variants(options: Options, op: refops.Op) -> Sequence[Mapping[str, Any]]:
    if options.kernel or options.params is not None:
        return [options.params or {}]
    variants = declaration_of(op).variants
    return variants if options.flags.thorough else variants[:1]


def _job(options: Options, framework: str, dtype: str | None, **fields: Any) -> Job:
    brief = framework == OWN and not options.only and not options.flags.export
    is_thorough = options.flags.thorough and not options.flags.export  # a law cannot be exported
    is_a_repeat = brief and not options.flags.thorough and dtype != _dtypes(options, framework)[0]
    return Job(
        framework=framework,
        kernel=options.kernel,
        dtype=dtype,
        shapes=options.shapes,
        only=options.only,
        skip=options.skip + _ONCE if is_a_repeat else options.skip,
        order=options.order,
        precision=options.precision,
        seed=options.seed,
        effort=options.effort,
        deadline=options.deadline,
        sweep=options.flags.sweep,
        brief=brief,
        with_laws=is_thorough and dtype in (_dtypes(options, framework)[0], "complex64"),
        writes=options.writes,
        sizes=options.sizes,
        configs=options.configs,
        **fields,
    )


def plan(options: Options, framework: str, devices: tuple[str, ...]) -> list[Job]:
    dtypes, jobs = _dtypes(options, framework), []
    for op in options.ops:
        for params in _variants(options, op):
            own = _swept_dtypes(options, op, params) if options.flags.sweep else dtypes
            for dtype in own:
                if declaration_of(op).inputs.complex or not dtype.startswith("complex"):
                    jobs.append(_job(options, framework, dtype, reference=op.name, params=params, devices=devices))
    if not jobs:
        raise UsageError(f"None of these ops takes {' or '.join(dtypes)}. Choose a real dtype, such as float32.")
    return _shard(options, jobs)


def _shard(options: Options, jobs: list[Piece]) -> list[Piece]:
    index, count = options.shard
    if index > len(jobs):
        raise UsageError(f"Shard {index}/{count} is empty: there are only {len(jobs)} jobs. Use fewer shards.")
    return jobs[index - 1 :: count]


def works(options: Options, framework: str, devices: tuple[str, ...], workers: int) -> Sequence[Work]:
    flags, dtypes = options.flags, tuple(options.dtypes)
    if flags.problem is not None:
        job, pairs = (
            _job(options, framework, None, reference="", devices=devices),
            problems.pairs(flags.problem, flags.subject),
        )
        solutions = collections.Counter(problem for problem, _ in pairs)
        sharers = {problem: workers if count > 1 else 0 for problem, count in solutions.items()}
        limit, are_many = timeout(options), len(pairs) > 1
        return _shard(
            options, [problems.Solution(job, *own, dtypes, limit, are_many, sharers[own[0]]) for own in pairs]
        )
    if flags.examples is not None:
        reference = flags.reference or options.ops[0].name
        opening = ["python", "-m", "checks.run"]
        for name in ("subject", "framework", "op", "reference", "examples", "params"):
            if flags[name].present:
                opening += [f"--{name}", options.ops[0].name if name == "op" else str(flags[name].value)]
        fields = {"reference": reference, "params": options.params or {}, "devices": devices, "opening": opening}
        return _shard(options, [OnExamples(_job(options, framework, None, **fields), flags.examples, dtypes)])
    jobs = plan(options, framework, devices)
    return [OnAnOp(dataclasses.replace(job, sharers=min(workers, len(jobs)))) for job in jobs]


def timeout(options: Options) -> float:
    flags = options.flags
    return problems.USUAL_LIMIT if flags.problem is not None and not flags["timeout"].present else flags.timeout
