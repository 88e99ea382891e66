"""Confirms the failures of an audit: the expected number of each is computed again, in mpmath, without refops' ops.

    python -m benchmarks.confirm REPORT.json

Derivatives are central differences. At a kink that gives the mean of the two slopes, which is the reference's choice
for the symmetric ones. What has no numerical truth (a NaN that is due, the slope at a jump) is listed as such, and so
is what could not be computed. mpmath has no signed zero, so it cannot reach the lower side of a branch cut.
"""

import collections
import sys
import warnings

import mpmath as mp
import numpy as np

from checks.core.words import Kind
from checks.kernels.job import Job
from checks.kernels.placement import prepared
from checks.report import json_file
from tests.references.certify import to_mp
from tests.references.loops import LOOPS

MOST_ELEMENTS = 10_000  # of a case that is not elementwise; mpmath takes minutes for a larger convolution


def exact(result, case, job):
    index, *place = result.at
    pick = (lambda x: x[tuple(place)][None]) if job.truth.spec.elementwise else (lambda x: x)
    at = (0,) if job.truth.spec.elementwise else tuple(place)
    arrays = [to_mp(pick(x)) if x.dtype.kind not in "iub" else pick(x) for x in case.arrays]
    floating = [i for i, x in enumerate(case.arrays) if x.dtype.kind not in "iub"]

    def outputs(arrays):
        found = LOOPS[result.op](*arrays, **job.truth.settings)
        return [np.asarray(y, object) for y in (found if isinstance(found, tuple) else [found])]

    def slopes(steps):
        h = mp.ldexp(1, -200)
        ends = [outputs([x if t is None else x + s * t for x, t in zip(arrays, steps, strict=True)]) for s in (h, -h)]
        return [np.asarray((above - below) / (2 * h)) for above, below in zip(*ends, strict=True)]

    def weighted(slope, cotangent):
        cotangent = to_mp(pick(cotangent))
        return mp.re(mp.fsum(np.ravel(slope * cotangent)[np.ravel(cotangent != 0)]))

    if result.quantity == "value":
        return outputs(arrays)[index][at]
    if result.quantity == "jvp":
        return slopes([t if t is None else to_mp(pick(t)) for t in case.tangents])[index][at]
    parts = []
    for unit in (1, 1j)[: 1 + np.iscomplexobj(case.arrays[floating[index]])]:
        step = np.zeros(arrays[floating[index]].shape, object)
        step[at] = unit
        along = slopes([step if i == floating[index] else None for i in range(len(arrays))])
        pairs = zip(along, case.cotangents, strict=False)  # the loops leave out positions, which come last
        parts.append(mp.fsum(weighted(slope, cotangent) for slope, cotangent in pairs if cotangent is not None))
    return parts[0] - 1j * parts[1] if len(parts) > 1 else parts[0]


def confirm(result):
    """The status of one failure, and what to say about it."""
    if result.op not in LOOPS or result.quantity == "grad2":
        return "not computed", "there is no loop for it"
    if result.kind is Kind.INVALID_SUBGRADIENT:
        return "by convention", "it is at a kink"
    if result.op in ("eigh", "qr", "svd"):
        return "not computed", "mpmath chooses other signs for the vectors"
    # NumPy's cases include the layouts, and it is installed wherever the report is read.
    job = Job(reference=result.op, params=result.params, dtype=result.dtype, framework="numpy")
    case = next((case for case in job.suite.cases([result.case]) if case.name == result.case), None)
    if case is None:
        return "not computed", "the case cannot be made again"
    if not job.truth.spec.elementwise and sum(x.size for x in case.arrays) > MOST_ELEMENTS:
        return "not computed", "the case is too large"
    value = prepared(job, case)
    expected = value.of(result.quantity).truth[result.at[0]][result.at[1:]]
    if not np.isfinite(expected):
        return "by convention", f"refops {expected}"
    try:
        with mp.workprec(600):
            independent = complex(exact(result, value.case, job))
    except (TypeError, ValueError, ZeroDivisionError, OverflowError) as error:
        return "not computed", f"{type(error).__name__}: {error}"
    both = f"refops {expected:.9g}, mpmath {independent:.9g}"
    if not abs(independent) < 1e50:  # it spans a jump, or is NaN
        return "by convention", both
    if np.isclose(expected, independent, 1e-6, 1e-30):
        return "confirmed", both
    x = case.arrays[0][result.at[1:]] if job.truth.spec.elementwise else 0
    is_below_a_cut = np.imag(x) == 0 and np.signbit(np.imag(x))
    return "by convention" if is_below_a_cut else "DIFFERS", both


def main(path):
    """Takes the first failure of each kind in each op and dtype, and returns how many have each status."""
    firsts = {}
    for result in json_file.load(path).results:
        if result.verdict == "fail" and result.at and " vs " not in result.device:
            firsts.setdefault((result.op, result.dtype, result.quantity == "value", result.kind), result)
    counts = collections.Counter()
    for result in firsts.values():
        status, text = confirm(result)
        counts[status] += 1
        if status != "confirmed":
            print(f"{status}: {result._title}, {result.case}: {text}", flush=True)
    print(dict(counts))
    return counts


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(1 if main(sys.argv[1])["DIFFERS"] else 0)
