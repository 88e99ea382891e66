"""Runs `compare` on cases with planted faults and on sound ones, and counts the outcomes."""

import collections
import importlib
import time
from collections.abc import Callable
from typing import NamedTuple

import checks

DTYPES = ("float32", "bfloat16")


class Case(NamedTuple):
    """Of a parallel model. `layers` and `rank` are where its fault is, if it has one."""

    candidate: Callable
    reference: Callable
    args: tuple
    layers: tuple[str, ...] = ()
    rank: int | None = None


def outcome_of(found, case, is_sound):
    if found.origin is None and not found.ok:
        return "INCOMPLETE"
    if is_sound:
        return "passed" if found.ok else "FALSE ALARM"
    if found.ok:
        return "MISSED"
    return "named" if found.origin.module in case.layers else "OTHER LAYER"


def score(topic, words, outcome_of=outcome_of, prints=True):
    """`topic` names a module with FAULTS and SOUND. `words` choose among the draws, the dtypes and the cases."""
    cases = importlib.import_module(f"{__package__}.{'second' if 'second' in words else 'first'}_draw.{topic}")
    every, outcomes = cases.FAULTS | cases.SOUND, []
    for dtype in [dtype for dtype in DTYPES if dtype in words] or DTYPES:
        for name in [name for name in every if name in words] or every:
            case, start = every[name](dtype), time.perf_counter()
            try:
                found = checks.compare(case.candidate, case.reference, *case.args, order=getattr(case, "order", 1))
                outcome, details = outcome_of(found, case, name in cases.SOUND), found.origin or found.notes
            except Exception as error:
                found, outcome, details = type(error).__name__, "RAISED", error
            outcomes.append((dtype, outcome))
            if prints:
                print(f"{dtype:9}{name:50}{outcome:12}{time.perf_counter() - start:5.1f} s  {found!r}", flush=True)
            if prints and (outcome.isupper() or "details" in words):
                print(f"    {details}")
    if prints:
        print(dict(collections.Counter(outcomes)))
    return outcomes
