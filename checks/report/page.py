"""A report as one self-contained web page."""

import collections
import importlib.resources
import string
from collections.abc import Iterable, Sequence

from checks.core.result import REMARK, Result
from checks.core.words import Verdict
from checks.report.fragments import finding, status_of, text
from checks.report.report import Report

_WITH_A_FINDING = (Verdict.ERROR, Verdict.FAIL, "known", Verdict.NOTE)
_WORST_FIRST = (*_WITH_A_FINDING, Verdict.PASS, Verdict.UNSUPPORTED)
_MOST_EXPANDED = 3  # findings; more than these start folded
_MOST_NAMED = 3  # more than these are counted instead
_MOST_DTYPES = 6  # those of a thorough run: there are few, and which they are matters
_THE_REFERENCES = "refops"  # the subject of a run that checks the references themselves
_SWEEP = "sweep"  # the one case of a sweep


def _what_was_checked(results: Sequence[Result]) -> str:
    """As in "torch against softmax, on cpu, in bfloat16".

    What did not run is left out. If nothing ran, it says what was asked for.
    """
    asked = [r for r in results if r.symptom != REMARK] or results
    ran = [r for r in asked if r.verdict != Verdict.UNSUPPORTED] or asked
    if not ran:
        return "an empty run"
    parts = [_subjects_and_ops(ran)]
    if devices := _named((device for r in ran for device in r.device.split(" vs ")), "devices"):
        parts.append(f"on {devices}")
    if dtypes := _named((r.dtype for r in ran), "dtypes", _MOST_DTYPES):
        parts.append(f"in {dtypes}")
    if all(r.case == _SWEEP and r.elements for r in ran):
        parts.append("at every input")
    return ", ".join(parts)


def _subjects_and_ops(ran: Sequence[Result]) -> str:
    """An audit, a check of gradients and a comparison of devices have no reference, and record no sizes."""
    subjects = _named((r.subject for r in ran), "subjects")
    if subjects == _THE_REFERENCES:
        return f"its own {_named((r.op for r in ran), 'ops')}"
    if any(r.sizes or r.case == _SWEEP for r in ran):
        return f"{subjects} against {_named((r.op for r in ran), 'references')}"
    return f"{_named((r.op for r in ran), 'ops')} ({subjects})"


def _named(names: Iterable[str], plural: str, most: int = _MOST_NAMED) -> str:
    distinct = [name for name in dict.fromkeys(names) if name]
    if len(distinct) > most:
        return f"{len(distinct):,} {plural}"
    if len(distinct) > 1:
        return f"{', '.join(distinct[:-1])} and {distinct[-1]}"
    return "".join(distinct)


def _matrix(report: Report, anchors: dict[str, int]) -> str:
    columns = sorted(
        report._counts(), key=lambda place: (place[1] != "float32", place[1], " vs " in place[0], place[0])
    )
    cells: dict[str, dict[tuple[str, str], collections.Counter[str]]] = {}
    for r in report.results:
        cells.setdefault(r.op, collections.defaultdict(collections.Counter))[r.device, r.dtype][status_of(r)] += 1
    head = "".join(f"<th>{text(dtype)}<br><small>{text(device)}</small></th>" for device, dtype in columns)
    rows = []
    for op, row in cells.items():
        worst = [next((status for status in _WORST_FIRST if row[place][status]), "") for place in columns]
        shown = []
        for place, status in zip(columns, worst, strict=True):
            label = f"{row[place][status]} {status}" if status else ""
            link = (
                f'<a href="#finding{anchors[op]}">{label}</a>' if status in _WITH_A_FINDING and op in anchors else label
            )
            hint = ", ".join(f"{n} {name}" for name, n in row[place].items() if n)
            shown.append(f'<td class="{status}" title="{hint}">{link}</td>')
        rows.append(f'<tr class="item" data-status="{" ".join(worst)}"><th>{text(op)}</th>{"".join(shown)}</tr>')
    return f"<table><thead><tr><th>op</th>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def document(report: Report) -> str:
    sections = {
        "Findings": report.failures,
        "Known findings": report._known,
        "Notes": [] if report.strict else report.notes,
    }
    anchors: dict[str, int] = {}
    blocks, number = {}, 0
    for title, results in sections.items():
        items = []
        for result in results:
            anchors.setdefault(result.op, number := number + 1)
            items.append(
                finding(result, title == "Findings" and len(results) <= _MOST_EXPANDED, f' id="finding{number}"')
            )
        blocks[title] = f"<h2>{title} ({len(results)})</h2>{''.join(items)}" if results else ""
    facts = [
        f"{name} {value}" for key in ("devices", "versions") for name, value in report.environment.get(key, {}).items()
    ]
    template = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return string.Template(template).substitute(
        headline=text(report._headline()),
        verdict=text(report._status()),
        checked=text(_what_was_checked(report.results)),
        status="pass" if report.ok else "fail",
        facts=text(" · ".join(facts)),
        findings=blocks["Findings"],
        matrix=_matrix(report, anchors),
        rest=blocks["Known findings"] + blocks["Notes"],
        gaps="".join(f"<p>{text(line)}</p>" for line in report._scope()),
    )
