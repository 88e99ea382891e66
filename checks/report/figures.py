"""What the pictures share, and the one that a sweep shows of itself. This needs matplotlib."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from checks.report.text import printable

_LINE_STYLES = ("-", "--", ":", "-.")


class NotebookFigure(Figure):
    """Shows itself in a notebook without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        self.savefig(stored := io.BytesIO(), format="png", dpi=100)
        return stored.getvalue()


def label(text: object) -> str:
    return printable(str(text)).replace("$", r"\$")


def ulp(sweeps: Mapping[str, Sequence[np.ndarray]]) -> NotebookFigure:
    """For each label, the errors by binade of the value and, if there is one, of the gradient."""
    figure = NotebookFigure((9, 5), layout="constrained")
    grid = figure.subplots(2, 2, sharey="row", sharex="col")
    for number, (name, tables) in enumerate(sweeps.items()):
        style = {"color": f"C{number}", "linestyle": _LINE_STYLES[number % len(_LINE_STYLES)], "label": label(name)}
        for row, by_binade in zip(grid, tables, strict=False):
            starts = by_binade[:, 0]
            for axes, negative in zip(row, (True, False), strict=True):
                start, error = by_binade[(np.signbit(starts) == negative) & (starts != 0)].T
                axes.step(np.abs(start), error, where="post", **style)
    for row, title in zip(grid, ("value", "gradient"), strict=True):
        for axes in row:
            axes.set_xscale("log")
            axes.set_yscale("symlog", linthresh=1)
            axes.yaxis.get_major_locator().set_params(numticks=6)
            axes.grid(alpha=0.3)
        row[0].set_ylim(0, max(2, 2 * row[0].dataLim.y1, 2 * row[1].dataLim.y1))
        row[0].set_ylabel(f"{title}: error in ULP")
    grid[1, 0].set_xlabel("-x, for negative x")
    grid[1, 0].invert_xaxis()
    grid[1, 1].set_xlabel("x")
    lines = grid[0, 1].get_lines()
    figure.legend(lines, [line.get_label() for line in lines], loc="outside upper center", ncols=3, frameon=False)
    return figure
