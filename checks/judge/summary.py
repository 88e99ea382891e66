"""A judgement as the fields of a Result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checks.judge import evidence
from checks.judge.marks import Mark
from checks.judge.verdict import Judgement
from checks.truth.expected import Expected


def details(judgement: Judgement, expected: Expected, returned: Mapping[str, Sequence[np.ndarray]]) -> dict[str, Any]:
    found: dict[str, Any] = {
        "kind": judgement.kind,
        "message": judgement.message,
        "elements": sum(m.marks.size for m in judgement.marked),
        "unjudged": judgement.count(Mark.NOT_HELD, Mark.SWAMPED),
        "units": float(f"{min(max((m.units.max(initial=0) for m in judgement.marked), default=0), 1e300):.3g}"),
    }
    if judgement.verdict in ("pass", "unsupported"):
        return found
    found["evidence"] = evidence.show(judgement, expected, returned)
    if judgement.marked:
        alike = [mark for mark in Mark if mark.verdict == "fail"] if judgement.worst.verdict == "fail" else []
        found["wrong"] = judgement.count(*alike or [judgement.worst])
        index, place = evidence.worst_place(judgement)
        found["at"] = (index, *place)
        if len(expected.positions) > 1:
            found["argument"] = expected.reference.argument_names(len(expected.arrays))[expected.positions[index]]
    return found
