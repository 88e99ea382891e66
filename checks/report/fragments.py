"""Pieces of HTML, for a notebook and for the page. All text in them is escaped."""

import html
from collections.abc import Iterable, Mapping, Sequence

from checks.core.result import Result
from checks.core.text import printable
from checks.core.words import Verdict

Counts = Mapping[tuple[str, str], Mapping[str, int]]  # verdicts by device and dtype


def text(x: object) -> str:
    return html.escape(printable(str(x)))


def table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return "<table><tr>" + "".join(f"<th>{text(cell)}</th>" for cell in head) + f"</tr>{body}</table>"


def status_of(result: Result) -> str:
    return "known" if result.known else result.verdict


def finding(result: Result, expanded: bool, anchor: str = "") -> str:
    status, opened = text(status_of(result)), " open" if expanded else ""
    return (
        f'<details class="item" data-status="{status}"{anchor}{opened}>'
        f'<summary><b class="{status}">{status.upper()}</b> {text(result._title)}</summary>'
        f'<pre style="white-space: pre-wrap">{text(chr(10).join(result._details))}</pre></details>'
    )


def report(
    headlines: Sequence[str], counts: Counts, failures: Sequence[Result], notes: Sequence[Result], gaps: Sequence[str]
) -> str:
    parts = [f"<p><b>{text(line)}</b></p>" for line in headlines]
    if counts:
        rows = [[*place, *(found[verdict] for verdict in Verdict)] for place, found in counts.items()]
        parts.append(table(["device", "dtype", *Verdict], rows))
    parts += [finding(result, True) for result in failures]
    parts += [finding(result, False) for result in notes]
    parts += [f"<p>{text(line)}</p>" for line in gaps]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
