"""What has changed since an earlier report."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import refops
from checks.core.formats import UNITS_IN_WIDER
from checks.core.result import NO_LONGER_MADE, Observation, Result, Topic
from checks.core.words import Kind, Quantity, Verdict
from checks.report.findings import fold
from checks.report.report import Report, is_a_check

UNCHANGED = "unchanged since the baseline"
_SEVERALFOLD = 2.5  # another order of summation can double an error at its worst element
_FEW_ELEMENTS = 8  # so many can cross their tolerance by chance
# The settings that choose which ops, which devices, which quantities and which cases are run.
_CHOOSE_OPS = {"subject", "reference", "examples", "problem", "op", "params", "dtype", "thorough", "sweep", "shard"}
_CHOOSE_DEVICES = {"device", "outputs"}
_CHOOSE_QUANTITIES = {"order", "thorough", "sweep"}
_CHOOSE_CASES = {"case", "skip", "shapes", "sizes", "effort", "budget", "examples", "dtype", "device"}
_CHOOSE_CASES |= _CHOOSE_QUANTITIES
_ALL_SETTINGS = _CHOOSE_OPS | _CHOOSE_DEVICES | _CHOOSE_CASES


@dataclasses.dataclass(frozen=True)
class Change:
    results: list[Result]  # old failures are marked as known, and each check that is no longer made is an error
    fixed: list[Result]
    not_rerun: list[Result]  # failures
    other_subjects: list[str]  # of the baseline alone, if they are why checks are missing or nothing compares
    not_asked_for: int  # checks that had passed, and that this run's flags leave out


def _job(r: Result) -> tuple[str, ...]:
    return r.subject, r.op, repr(sorted(r.params.items())), r.dtype


def _check(r: Result) -> tuple[Any, ...]:
    return _job(r), r.device, r.case, r.quantity


def _release(report: Report) -> str:
    """A report that names none is taken to be of this one."""
    return report.environment.get("versions", {}).get("refops", refops.__version__)


def compare(report: Report, baseline: Report) -> Change:
    """A failure is old only if the same check failed in the same way, and it is fixed only if that check ran."""
    earlier = [r for r in baseline.results if r.symptom != NO_LONGER_MADE]
    failed = [r for r in earlier if report._fails(r)]
    old = {(_check(r), r.verdict, r.kind, r._blamed_config, r.symptom): r for r in failed}
    results = []
    for r in report.results:
        way = _check(r), r.verdict, r.kind, r._blamed_config
        before = old.get((*way, r.symptom)) or old.get((*way, ""))  # the first release stored few symptoms
        results.append(_beside(r, before) if before else r)

    ran = {_check(r) for r in results if r.verdict != Verdict.UNSUPPORTED}
    sound = ran - {_check(r) for r in results if report._fails(r)}
    passed = [r for r in earlier if is_a_check(r) and not r._is_fault]
    missing = [r for r in passed if _check(r) not in ran] if report.complete else []
    due = list(_still_due(missing, results, _other_settings(report, baseline)))
    lost = [*_no_longer_made(due, results), *_with_fewer_gradients(passed, results)]
    fixed, not_rerun = [r for r in failed if _check(r) in sound], [r for r in failed if _check(r) not in ran]
    subjects = {r.subject for r in results}
    suspect = due if subjects & {r.subject for r in earlier} else earlier
    others = sorted({r.subject for r in suspect} - subjects)
    return Change([*results, *lost], fold(fixed), fold(not_rerun), others, len(missing) - len(due))


def _beside(now: Result, before: Result) -> Result:
    if growth := _growth(now, before):
        return dataclasses.replace(now, evidence=(f"Worse than in the baseline: {growth}.", *now.evidence))
    return dataclasses.replace(now, known=now.known or UNCHANGED)


def _growth(now: Result, before: Result) -> str:
    if before.error and now.error > _SEVERALFOLD * before.error:
        return f"the error is {now.error / before.error:.3g} times as large"
    # Beside a misplaced NaN, say, the other elements may move within their tolerance.
    is_too_much = now.kind == Kind.INACCURATE or now.units > UNITS_IN_WIDER
    if is_too_much and now.units > _SEVERALFOLD * max(before.units, 1):
        return f"the largest error grew from {before.units:.3g} to {now.units:.3g} units"
    is_alike = now.elements == before.elements
    if is_alike and now.wrong > max(_SEVERALFOLD * before.wrong, before.wrong + _FEW_ELEMENTS):
        return f"{now.wrong:,} elements are wrong, where {before.wrong:,} were"
    return ""


def _other_settings(report: Report, baseline: Report) -> set[str]:
    """Those in which the two runs differ. A report that was saved from Python records none."""
    now, before = report.environment.get("run"), baseline.environment.get("run")
    if not now or not before:
        return _ALL_SETTINGS
    found = {name for name in _ALL_SETTINGS if now.get(name) != before.get(name)}
    return found if _release(report) == _release(baseline) else found | {"case"}  # it may choose other cases


def _still_due(missing: Sequence[Result], results: Sequence[Result], changed: set[str]) -> Iterator[Result]:
    """A check is not due if the run has nothing of its op, say, and was given other flags that choose ops."""
    jobs, devices = {_job(r) for r in results}, {r.device for r in results}
    quantities = {(_job(r), r.quantity) for r in results}
    cases = {(_job(r), r.device, r.case) for r in results}
    with_cases = {_job(r) for r in results if r.case}
    for r in missing:
        job = _job(r)
        if job not in jobs and changed & _CHOOSE_OPS:
            continue
        if r.device not in devices and changed & _CHOOSE_DEVICES:
            continue
        if (job, r.quantity) not in quantities and changed & _CHOOSE_QUANTITIES:
            continue
        is_lacking = job in jobs and job not in with_cases  # as when the library has lost the op
        if (job, r.device, r.case) not in cases and changed & _CHOOSE_CASES and not is_lacking:
            continue
        yield r


def _no_longer_made(due: Sequence[Result], results: Sequence[Result]) -> Iterator[Result]:
    """A case that has a new fault, or that now raises, has said why it went no further."""
    stopped = {(_job(r), r.case) for r in results if (r._is_fault or r.kind == Kind.RAISED) and not r.known}
    gaps = {(_job(r), r.case, r.quantity): r.message for r in results if r.verdict == Verdict.UNSUPPORTED}
    for r in due:
        if (_job(r), r.case) not in stopped:
            why = gaps.get((_job(r), r.case, r.quantity)) or gaps.get((_job(r), "", r.quantity), "")
            yield _lost(r, f"This check passed in the baseline, and is no longer made. {why}".strip())


def _with_fewer_gradients(passed: Sequence[Result], results: Sequence[Result]) -> Iterator[Result]:
    """They are counted, since an argument may have been renamed."""
    before = {_check(r): r.gradients for r in passed if r.gradients}
    for r in results:
        names = before.get(_check(r), ())
        if r.verdict == Verdict.PASS and len(r.gradients) < len(names):
            gone = ", ".join(name for name in names if name not in r.gradients)
            yield _lost(r, f"The gradient of {gone} passed in the baseline, and is no longer checked.")


def _lost(r: Result, message: str) -> Result:
    seen = Observation(Verdict.ERROR, Kind.MISSING, message, symptom=NO_LONGER_MADE)
    return Topic(r.op, r.subject, r.dtype, r.params).result(r.case, Quantity(r.quantity), r.device, seen)
