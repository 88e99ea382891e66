"""Confirms the failures of an audit: the expected number of each is computed again, in mpmath, without refops' ops.

    python -m benchmarks.confirm REPORT.json

Derivatives are central differences. At a kink that gives the mean of the two slopes, which is the reference's choice
for the symmetric ones. What has no numerical truth (a NaN that is due, the slope at a jump) is listed as such. mpmath
has no signed zero, so it differs on the lower side of a branch cut.
"""

import dataclasses
import sys
import warnings

import mpmath as mp
import numpy as np

from checks.kernels.attempt import prepared
from checks.kernels.job import Job
from checks.report import json_file
from tests.references.certify import to_mp
from tests.references.loops import LOOPS


def exact(result, case, job):
    index, *place = result.at
    pick = (lambda x: x[tuple(place)][None]) if job.truth.spec.elementwise else (lambda x: x)
    at = (0,) if job.truth.spec.elementwise else tuple(place)
    arrays = [to_mp(pick(x)) if x.dtype.kind not in "iub" else pick(x) for x in case.arrays]
    floating = [i for i, x in enumerate(case.arrays) if x.dtype.kind not in "iub"]
    extra = (
        [np.ones((*arrays[0].shape[:3], arrays[1].shape[2]), bool)]
        if result.op == "attention" and len(arrays) == 3
        else []
    )

    def slope(steps):
        h = mp.ldexp(1, -200)
        ends = [f([x if t is None else x + s * t for x, t in zip(arrays, steps, strict=True)]) for s in (h, -h)]
        return (ends[0] - ends[1]) / (2 * h)

    def f(arrays):
        found = LOOPS[result.op](*arrays, *extra, **job.truth.settings)
        if isinstance(found, tuple) and result.quantity == "grad":
            raise ValueError("only one cotangent is applied here")
        return np.asarray(found[index] if isinstance(found, tuple) else found, object)

    if result.quantity == "value":
        return f(arrays)[at]
    if result.quantity == "jvp":
        return np.asarray(slope([t if t is None else to_mp(pick(t)) for t in case.tangents]))[at]
    parts = []
    for unit in (1, 1j)[: 1 + np.iscomplexobj(case.arrays[floating[index]])]:
        step = np.zeros(arrays[floating[index]].shape, object)
        step[at] = unit
        along = slope([step if i == floating[index] else None for i in range(len(arrays))])
        cotangent = to_mp(pick(case.cotangents[0]))
        parts.append(mp.re(mp.fsum(np.ravel(along * cotangent)[np.ravel(cotangent != 0)])))
    return parts[0] - 1j * parts[1] if len(parts) > 1 else parts[0]


def main():
    warnings.simplefilter("ignore")
    firsts = {}
    for result in json_file.load(sys.argv[1]).results:
        if result.verdict == "fail" and result.at and " vs " not in result.device:
            firsts.setdefault((result.op, result.dtype, result.quantity == "value", result.kind), result)
    counts = {"confirmed": 0, "by convention": 0, "DIFFERS": 0}
    for result in firsts.values():
        job = Job(reference=result.op, params=result.params, dtype=result.dtype)
        cases = dataclasses.replace(job.suite, strided=True).cases([result.case])
        value = prepared(job, next(case for case in cases if case.name == result.case))
        case, expected = value.case, value.of(result.quantity).truth[result.at[0]][result.at[1:]]
        try:
            with mp.workprec(600):
                independent = complex(exact(result, case, job))
        except (TypeError, ValueError, ZeroDivisionError, OverflowError):
            independent = complex("nan")
        status = "confirmed" if np.isclose(expected, independent, 1e-6, 1e-30) else "DIFFERS"
        defined = np.isfinite([expected, independent]).all() and abs(independent) < 1e50  # else it spans a jump
        status = status if defined else "by convention"
        counts[status] += 1
        if status != "confirmed":
            print(
                f"{status}: {result._title}, {result.case}: refops {expected:.9g}, mpmath {independent:.9g}", flush=True
            )
    print(counts)


if __name__ == "__main__":
    main()
