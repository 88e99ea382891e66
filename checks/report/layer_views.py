"""A comparison of two models as text, as HTML and as a figure. All text from users is escaped."""

import dataclasses
import importlib
import importlib.resources
import math
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from checks.core.errors import UsageError
from checks.core.text import printable
from checks.core.words import Verdict
from checks.report.fragments import text

_MOST_ROWS = 24  # that are printed
_COLOURS: dict[str, str] = {
    Verdict.PASS: "#2a8a4a",
    Verdict.NOTE: "#c90",
    Verdict.FAIL: "#d23",
    Verdict.UNSUPPORTED: "#888",
}
_WIDTH, _HEIGHT, _MARGIN = 760, 220, 44  # of the chart, in pixels
_MOST_GRID_LINES = 8
_HEAD = ("layer", "error", "rounding explains", "verdict", "phase")


@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer, judged on the inputs that the candidate gave it.

    `error` is the relative error of its worst array, in the norm, and `explained` is what rounding explains there.
    `verdict` is pass, note, fail or unsupported. It also rests on single elements, rows and bias.
    """

    path: str
    error: float
    explained: float
    verdict: str
    phase: str = "forward"
    compiled: bool = False  # the row is about this layer as a compiled whole
    message: str = ""


def _label(layer: Layer) -> str:
    return printable(layer.path or "(top level)") + (" (compiled)" if layer.compiled else "")


def _cells(layer: Layer) -> list[str]:
    return [_label(layer), f"{layer.error:.1e}", f"{layer.explained:.1e}", layer.verdict, layer.phase]


class Views(NamedTuple):
    title: str
    headline: str
    ok: bool
    origin: str
    layers: Sequence[Layer]
    notes: Sequence[str]
    warning: str = ""  # one of the notes, which comes before the table

    def _most_telling(self) -> list[Layer]:
        """All that did not pass, as far as there is room, and then those that come nearest to their limits."""

        def rank(position: int) -> tuple[float, ...]:
            layer = self.layers[position]
            if layer.verdict == Verdict.PASS:
                return 2, -layer.compiled, -layer.error / (layer.explained or math.inf)
            return layer.verdict != Verdict.FAIL, position

        return [self.layers[i] for i in sorted(sorted(range(len(self.layers)), key=rank)[:_MOST_ROWS])]

    def text(self) -> str:
        shown = self._most_telling()
        rows = [list(_HEAD), *map(_cells, shown)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if len(shown) < len(self.layers):
            lines.append(f"... and {len(self.layers) - len(shown)} more in .layers")
        remarks = {layer.message: _label(layer) for layer in reversed(shown) if layer.verdict == Verdict.NOTE}
        lines += [f"NOTE {label}: {message}" for message, label in reversed(remarks.items())]
        notes = [note for note in self.notes if note != self.warning]
        return printable("\n".join(filter(None, [self.warning, *lines, *notes, self.origin, self.headline])))

    def _points(self) -> tuple[list[float], list[float], float, float]:
        """The decades of errors and limits, within a range that holds them all. Zero lies at its foot."""
        sizes = [x for layer in self.layers for x in (layer.error, layer.explained) if 0 < x < math.inf] or [1]
        low, high = math.floor(math.log10(min(sizes)) - 0.5), math.ceil(math.log10(max(sizes)) + 0.1)

        def decade(x: float) -> float:
            return low if x == 0 else math.log10(x) if x < math.inf else high

        return [decade(one.error) for one in self.layers], [decade(one.explained) for one in self.layers], low, high

    def _chart(self) -> str:
        errors, limits, low, high = self._points()

        def at(position: float, decade: float) -> tuple[float, float]:
            x = _MARGIN + (position + 0.5) * (_WIDTH - _MARGIN) / max(len(self.layers), 1)
            return round(x, 1), round(10 + (high - decade) * (_HEIGHT - 40) / (high - low), 1)

        parts = []
        for power in range(int(high), int(low) - 1, -math.ceil((high - low) / _MOST_GRID_LINES)):
            y = at(0, power)[1]
            parts.append(f'<path d="M{_MARGIN} {y}H{_WIDTH}" stroke="#8883"/><text y="{y + 4}">1e{power}</text>')
        line = " ".join("{},{}".format(*at(position, decade)) for position, decade in enumerate(limits))
        parts.append(f'<polyline points="{line}" fill="none" stroke="#888"/>')
        for position, (layer, decade) in enumerate(zip(self.layers, errors, strict=True)):
            (x, y), radius = at(position, decade), 2.5 if layer.verdict == Verdict.PASS else 5
            hint, colour = text(f"{_label(layer)}: {layer.verdict}"), _COLOURS[layer.verdict]
            parts.append(f'<circle cx="{x}" cy="{y}" r="{radius}" fill="{colour}"><title>{hint}</title></circle>')
        legend = "Each layer's relative error, in order. The line is what rounding explains. Zero is at the foot."
        parts.append(f'<text x="{_MARGIN}" y="{_HEIGHT - 6}">{legend}</text>')
        style = f"max-width: {_WIDTH}px; font: 12px sans-serif; fill: currentColor"
        return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" style="{style}">{"".join(parts)}</svg>'

    @staticmethod
    def _table(layers: Sequence[Layer]) -> str:
        rows = ["<tr>" + "".join(f"<th>{name}</th>" for name in (*_HEAD, "")) + "</tr>"]
        for layer in layers:
            cells = "".join(
                f'<td style="text-align: left">{text(cell)}</td>' for cell in (*_cells(layer), layer.message)
            )
            rows.append(f'<tr class="{layer.verdict}">{cells}</tr>')
        return f"<table>{''.join(rows)}</table>"

    def _body(self, layers: Sequence[Layer]) -> str:
        origin = f'<pre style="white-space: pre-wrap">{text(self.origin)}</pre>' if self.origin else ""
        notes = "".join(f"<p>{text(note)}</p>" for note in self.notes)
        return f"{origin}{self._chart()}{notes}{self._table(layers)}"

    def fragment(self) -> str:
        body = self._body(self._most_telling())
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{text(self.headline)}</b></p>{body}</div>'

    def page(self) -> str:
        template = importlib.resources.files(__package__).joinpath("layers.html").read_text(encoding="utf-8")
        words = {"title": text(self.title), "headline": text(self.headline), "status": "ok" if self.ok else "fail"}
        return string.Template(template).substitute(words, body=self._body(self.layers))

    def figure(self) -> Any:
        try:
            figures = importlib.import_module("checks.report.figures")
        except ImportError as error:
            raise UsageError('A plot needs matplotlib. In the refops folder, run: pip install ".[plot]"') from error
        errors, limits, _, _ = self._points()
        figure = figures.NotebookFigure((9, 3.5), layout="constrained")
        axes = figure.subplots()
        axes.plot([10**decade for decade in limits], color="grey", label="what rounding explains")
        for verdict, colour in _COLOURS.items():
            if positions := [i for i, layer in enumerate(self.layers) if layer.verdict == verdict]:
                axes.scatter(
                    positions, [10 ** errors[i] for i in positions], s=14, color=colour, label=verdict, zorder=3
                )
        for position, layer in [pair for pair in enumerate(self.layers) if pair[1].verdict == Verdict.FAIL][:1]:
            axes.annotate(
                figures.label(_label(layer)), (position, 10 ** errors[position]), (5, 0), textcoords="offset points"
            )
        axes.set(yscale="log", xlabel="layer, in order", ylabel="relative error", title=figures.label(self.headline))
        figure.legend(loc="outside lower center", ncols=5, frameon=False)
        return figure
