"""What the pictures share, and the one that a sweep shows of itself. This needs matplotlib."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from checks.core.text import printable

_LINE_STYLES = ("-", "--", ":", "-.")
_MARKERS = ("o", "s", "D", "^")  # hollow, so that two at one place both show
_WIDTH, _ROW_HEIGHT, _LEGEND_LINE = 9, 2.5, 0.22  # inches
_ALWAYS_SHOWN = (2.0**-7, 2.0**7)  # most functions bend here, and most inputs of a model lie here
_FAITHFUL = 1  # ULP. Differences between smaller errors are no reason to widen the view.
_LEVEL = 2  # errors within this factor of each other count as level
_MARGIN = 0.06  # of the view's width, on either side: room for a mark, and to show that the curve is level there
_BEYOND_THE_LOSS = 1 / 3  # of the view's width, on either side of where digits are lost
_HEADROOM = 0.2  # of the view's height, for a mark
_MOST_ON_A_LINEAR_AXIS = 8  # ULP. Up to here, an error of a half can be read off it.
_MOST_TICKS = 7  # on a logarithmic axis; the labels of more run into each other
_HIGHEST = 1e90  # ULP: more than any two float32 numbers are apart. An infinite error is drawn here.


class NotebookFigure(Figure):
    """Shows itself in a notebook without pyplot's global state."""

    def _repr_png_(self) -> bytes:
        self.savefig(stored := io.BytesIO(), format="png", dpi=100)
        return stored.getvalue()


def label(text: object) -> str:
    return printable(str(text)).replace("$", r"\$")


class Swept(Protocol):
    """What is drawn of a sweep's `Errors`."""

    @property
    def max_ulp(self) -> float: ...
    @property
    def worst_input(self) -> Any: ...
    @property
    def wrong_nan(self) -> int: ...
    @property
    def wrong_inf(self) -> int: ...
    @property
    def by_binade(self) -> np.ndarray: ...


class _Curve(NamedTuple):
    """For the inputs of one sign, from the smallest magnitude up: where each binade starts, and its largest error."""

    starts: np.ndarray
    errors: np.ndarray


def ulp(sweeps: Mapping[str, Sequence[Swept | None]]) -> NotebookFigure:
    """For each label, the errors of the value and of the gradient. None stands for those that were not measured."""
    rows = {"value": {name: value for name, (value, _) in sweeps.items()}}
    if any(gradient for _, gradient in sweeps.values()):
        rows["gradient"] = {name: gradient for name, (_, gradient) in sweeps.items()}
    height = len(rows) * (_ROW_HEIGHT + _LEGEND_LINE * len(sweeps))
    figure = NotebookFigure((_WIDTH, height), layout="constrained")
    for part, (quantity, row) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True):
        _draw_row(part, quantity, row)
    return figure


def _draw_row(part: SubFigure, quantity: str, row: Mapping[str, Swept | None]) -> None:
    """Negative inputs go on the left and positive ones on the right, over the same magnitudes."""
    panels, measured = part.subplots(1, 2, sharey=True), [swept for swept in row.values() if swept]
    curves = [curve for swept in measured for curve in _curves(swept)]
    low, high = _range_that_matters(curves, [abs(_worst_x(swept)) for swept in measured if swept.max_ulp])
    for axes, limits in zip(panels, ((high, low), (low, high)), strict=True):
        axes.set(xscale="log", xlim=limits)
        axes.locator_params("x", numticks=_MOST_TICKS)
        axes.grid(alpha=0.3)
    _fit_the_errors(panels[0], max((swept.max_ulp for swept in measured), default=0))

    keys = []
    for number, (name, swept) in enumerate(row.items()):
        line = {"color": f"C{number}", "linestyle": _LINE_STYLES[number % len(_LINE_STYLES)]}
        mark: dict[str, Any] = {}
        if swept:
            _draw_curves(panels, swept, line)
        if swept and swept.max_ulp:
            mark = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 9, "markerfacecolor": "none"}
            _mark_the_worst(panels, swept, {"color": line["color"], **mark})
        keys.append(Line2D([], [], label=label(f"{name}: {_summary(swept)}"), **line, **mark))  # type: ignore[arg-type]

    argument = "first argument" if any(np.ndim(swept.worst_input) for swept in measured) else "x"
    panels[0].set(xlabel=f"magnitude of a negative {argument}", ylabel=f"{quantity}: error in ULP")
    panels[1].set(xlabel=f"positive {argument}")
    part.legend(keys, [str(key.get_label()) for key in keys], loc="outside upper center", frameon=False)
    hidden = [error for curve in curves for error in curve.errors[(2 * curve.starts <= low) | (curve.starts >= high)]]
    hidden += [swept.max_ulp for swept in measured if not low <= abs(_worst_x(swept)) <= high]
    if any(hidden):
        part.supxlabel(f"Outside this range, the largest error is {max(hidden):.3g} ULP.", size="small", color="0.4")


def _fit_the_errors(axes: Axes, highest: float) -> None:
    """The axis starts a little below zero, so that the frame hides no curve."""
    if highest <= _MOST_ON_A_LINEAR_AXIS:
        top = max(highest, _FAITHFUL) * (1 + _HEADROOM)
        axes.set_ylim(-top / 20, top)
    else:
        axes.set_yscale("symlog", linthresh=_FAITHFUL)
        axes.set_ylim(-_FAITHFUL / 10, min(highest, _HIGHEST) ** (1 + _HEADROOM))
        axes.locator_params("y", numticks=_MOST_TICKS)
    axes.yaxis.set_major_formatter("{x:g}")


def _curves(swept: Swept) -> list[_Curve]:
    """For negative inputs, and for positive ones. Zero has no place on a logarithmic axis."""
    starts, errors = swept.by_binade.T
    return [_Curve(abs(starts[side]), np.minimum(errors[side], _HIGHEST)) for side in (starts < 0, starts > 0)]


def _worst_x(swept: Swept) -> float:
    return float(np.atleast_1d(swept.worst_input)[0])


def _range_that_matters(curves: Sequence[_Curve], worst_magnitudes: Sequence[float]) -> tuple[float, float]:
    """The magnitudes near 1, those of the worst inputs, and all but the level stretch at either end of each curve."""
    wanted = [*_ALWAYS_SHOWN, *(x for x in worst_magnitudes if 0 < x < np.inf)]
    for curve in curves:
        if not len(curve.starts):
            continue
        heights = np.maximum(curve.errors, _FAITHFUL)
        for end in (0, -1):
            unlike_the_end = curve.starts[(heights > _LEVEL * heights[end]) | (heights < heights[end] / _LEVEL)]
            if len(unlike_the_end):
                wanted += [unlike_the_end[end], 2 * unlike_the_end[end]]
    low, high = min(wanted), max(wanted)
    margin = (high / low) ** _MARGIN
    return low / margin, high * margin


def _draw_curves(panels: Sequence[Axes], swept: Swept, style: Mapping[str, Any]) -> None:
    """Whole, so that a wider view shows the rest. A further point ends the last binade."""
    for axes, (starts, errors) in zip(panels, _curves(swept), strict=True):
        axes.step([*starts, *2 * starts[-1:]], [*errors, *errors[-1:]], where="post", **style)


def _mark_the_worst(panels: Sequence[Axes], swept: Swept, style: Mapping[str, Any]) -> None:
    """Zero, an infinity or NaN is marked on the edge of the view."""
    x = _worst_x(swept)
    axes = panels[0] if np.signbit(x) else panels[1]
    low, high = sorted(axes.get_xlim())
    place = np.clip(np.nan_to_num(abs(x), nan=high), low, high)
    is_on_the_edge = place != abs(x)
    axes.plot([place], [min(swept.max_ulp, _HIGHEST)], linestyle="none", clip_on=not is_on_the_edge, zorder=3, **style)


def _summary(swept: Swept | None) -> str:
    if swept is None:
        return "not measured"
    text = "no error"
    if swept.max_ulp:
        numbers = ", ".join(f"{x:.9g}" for x in np.atleast_1d(swept.worst_input))
        place = f"({numbers})" if np.ndim(swept.worst_input) else f"x = {numbers}"
        text = f"worst at {place}, by {swept.max_ulp:.3g} ULP"
    if not_drawn := swept.wrong_nan + swept.wrong_inf:
        text += f" (not drawn: {not_drawn:,} wrong NaN or inf)"
    return text


def digits(title: str, argument: str, curves: Mapping[str, np.ndarray]) -> NotebookFigure:
    """Each curve has a row for each input: its number, its right digits, and those that its conditioning leaves."""
    figure = NotebookFigure((_WIDTH, 0.8 + _ROW_HEIGHT * len(curves)), layout="constrained")
    signs = [sign for sign in (-1, 1) if any((sign * curve[:, 0] > 0).any() for curve in curves.values())] or [1]
    panels = figure.subplots(len(curves), len(signs), sharex="col", sharey=True, squeeze=False)
    bends = [abs(x) for curve in curves.values() for x in _where_digits_change(curve)]
    for row, (quantity, curve) in zip(panels, curves.items(), strict=True):
        for axes, sign in zip(row, signs, strict=True):
            x, right, left = curve[sign * curve[:, 0] > 0].T
            exponents = np.log10(abs(x))  # a logarithmic axis of matplotlib overflows at the ends of float64
            axes.plot(exponents, left, ".", color="0.7", markersize=7, label="left by the problem's conditioning")
            axes.plot(exponents, right, ".", color="C0", markersize=2, label="right")
            if len(x):
                wanted = np.log10([*_ALWAYS_SHOWN, *bends])
                margin = _BEYOND_THE_LOSS * np.ptp(wanted)
                low, high = np.clip([wanted.min() - margin, wanted.max() + margin], exponents.min(), exponents.max())
                limits = (low, high) if low < high else (exponents.min() - _MARGIN, exponents.max() + _MARGIN)
                axes.set_xlim(limits[::sign])
            axes.xaxis.set_major_formatter(lambda exponent, _, sign=sign: _power_of_ten(sign, exponent))
            axes.grid(alpha=0.3)
        row[0].set(ylabel=f"{quantity}: digits", ylim=(-0.5, None))
    figure.suptitle(label(title))
    for axes in panels[-1]:
        axes.set_xlabel(label(argument))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower right", frameon=False, ncols=2)
    return figure


def _where_digits_change(curve: np.ndarray) -> np.ndarray:
    """The inputs nearest to 1 in size that have lost half their digits and all of them, and the one that has fewest."""
    x, right, _ = curve[curve[:, 0] != 0].T
    order = np.argsort(abs(np.log2(abs(x))))
    levels = [right.min(initial=np.inf), 1, right.max(initial=0) / 2]
    return np.concatenate([x[order][right[order] <= level][:1] for level in levels])


def _power_of_ten(sign: int, exponent: float) -> str:
    return f"{sign * 10.0 ** min(exponent, 308):.3g}"
