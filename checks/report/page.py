"""Reports as HTML: one self-contained page, or a fragment for a notebook."""

import collections
import html
import importlib.resources
import string
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from checks.report.text import printable
from checks.result import VERDICTS, Result

if TYPE_CHECKING:
    from checks.report import Report

_WORST_FIRST = ("error", "fail", "known", "note", "pass", "unsupported")


def _text(x: object) -> str:
    return html.escape(printable(str(x)))


def table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{_text(cell)}</th>" for cell in head) + f"</tr>{body}</table>"


def _status(result: Result) -> str:
    return "known" if result.known else result.verdict


def _finding(result: Result, expanded: bool, anchor: str = "") -> str:
    status = _text(_status(result))
    return (
        f'<details class="item" data-status="{status}"{anchor}{" open" * expanded}>'
        f'<summary><b class="{status}">{status.upper()}</b> {_text(result._title)}</summary>'
        f'<pre style="white-space: pre-wrap">{_text(chr(10).join(result._details))}</pre></details>'
    )


def fragment(report: "Report", counts: bool = True) -> str:
    rows = [[*place, *(found[verdict] for verdict in VERDICTS)] for place, found in report._counts().items()]
    parts = [f"<p><b>{_text(report._headline())}</b></p>", table(["device", "dtype", *VERDICTS], rows) * counts]
    parts += [_finding(r, True) for r in report.failures] + [
        _finding(r, False) for r in report.notes if not report.strict
    ]
    parts += [f"<p>{_text(line)}</p>" for line in report._gaps()]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _matrix(report: "Report", anchors: dict[str, int]) -> str:
    columns = sorted(
        report._counts(), key=lambda place: (place[1] != "float32", place[1], " vs " in place[0], place[0])
    )
    cells: dict[str, dict[tuple[str, str], collections.Counter[str]]] = {}
    for r in report.results:
        cells.setdefault(r.op, collections.defaultdict(collections.Counter))[r.device, r.dtype][_status(r)] += 1
    head = "".join(f"<th>{_text(dtype)}<br><small>{_text(device)}</small></th>" for device, dtype in columns)
    rows = []
    for op, row in cells.items():
        worst = [next((status for status in _WORST_FIRST if row[place][status]), "") for place in columns]
        shown = []
        for place, status in zip(columns, worst, strict=True):
            label = f"{row[place][status]} {status}" if status else ""
            link = (
                f'<a href="#finding{anchors[op]}">{label}</a>'
                if status in _WORST_FIRST[:4] and op in anchors
                else label
            )
            hint = ", ".join(f"{n} {name}" for name, n in row[place].items() if n)
            shown.append(f'<td class="{status}" title="{hint}">{link}</td>')
        rows.append(f'<tr class="item" data-status="{" ".join(worst)}"><th>{_text(op)}</th>{"".join(shown)}</tr>')
    return f"<table><thead><tr><th>op</th>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table>"


def document(report: "Report") -> str:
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
            items.append(_finding(result, title == "Findings" and len(results) <= 3, f' id="finding{number}"'))
        blocks[title] = f"<h2>{title} ({len(results)})</h2>{''.join(items)}" if results else ""
    facts = [
        f"{name} {value}" for key in ("devices", "versions") for name, value in report.environment.get(key, {}).items()
    ]
    template = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return string.Template(template).substitute(
        headline=_text(report._headline()),
        status="pass" if report.ok else "fail",
        facts=_text(" · ".join(facts)),
        findings=blocks["Findings"],
        matrix=_matrix(report, anchors),
        rest=blocks["Known findings"] + blocks["Notes"],
        gaps="".join(f"<p>{_text(line)}</p>" for line in report._gaps()),
    )
