"""An op in a notebook: its call, its formula and its edge points."""

import html
import inspect
from typing import Any


def plain(x: Any) -> str:
    if isinstance(x, list | tuple):
        inner = ", ".join(map(plain, x))
        return f"[{inner}]" if isinstance(x, list) else f"({inner})"
    return f"{x:.8g}" if isinstance(x, float | complex) else str(x)


def as_html(op: Any) -> str:
    rows = [["arguments", "value", "gradient"]]
    for point in op._declared.points:
        given = [*map(plain, point.arrays), *(f"{name}={value!r}" for name, value in point.params.items())]
        rows.append([", ".join(given), plain(point.value), "" if point.grad is None else plain(point.grad)])
    cells = (
        "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in row)
        for row, tag in zip(rows, ["th", *["td"] * len(rows)], strict=False)
    )
    table = "".join(f"<tr>{row}</tr>" for row in cells)
    call, text = html.escape(repr(op)), html.escape(inspect.cleandoc(op.__doc__))
    return f"<p><code>{call}</code></p><p>{text}</p><table>{table}</table>"
