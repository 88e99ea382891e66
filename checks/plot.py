"""Pictures, with matplotlib. Each function returns a Figure, which a notebook shows and `savefig` stores."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

import refops
from checks.core.case import GIVEN, Case
from checks.core.errors import UsageError
from checks.judge.marks import Mark
from checks.judge.verdict import judge
from checks.kernels.binding import Given
from checks.kernels.closeness import binding_for
from checks.sweeps.outcome import Sweep
from checks.truth.expected import Expected
from checks.truth.reference import reference_for
from refops.toolkit import to_numpy

try:
    from matplotlib.colors import ListedColormap
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    from checks.report import figures
except ImportError as error:
    raise ImportError('Plots need matplotlib. In the refops folder, run: pip install ".[plot]"') from error

__all__ = ["errors", "op", "ulp"]
_KINDS = {"right": "#e8eef2", "not judged": "#9aa5ad", "note": "#f0c24b", "wrong": "#d1352b", "NaN or inf": "#5b2a86"}
_PIXELS = 512  # across; half as many down
_BESIDE, _JUMP = 1e-9, 1e-4  # a change of more than the second share, over the first distance, is a jump


def op(
    reference: refops.Op, *others: float, span: tuple[float, float] = (-4, 4), params: Mapping[str, Any] | None = None
) -> Figure:
    """The value and derivative of an elementwise op in its first argument, with the gradient at each kink marked.

    `others` are the values of its remaining arguments.
    """
    truth = reference_for(reference, params)
    if not truth.op or not truth.spec.elementwise or len(truth.spec.args) != 1 + len(others):
        raise UsageError("Plot an elementwise refops op, giving a number for each argument after the first.")
    both = refops.oracle(jax.jit(jax.vmap(jax.value_and_grad(lambda x: truth(x, *others)))))
    settings = [v for v in (*truth.settings.values(), *others) if isinstance(v, int | float)]
    marks = np.unique([*np.arange(-16, 16.5, 0.5), *settings, *np.negative(settings)])
    marks = marks[(marks >= span[0]) & (marks <= span[1])]
    x = np.unique([*np.linspace(*span, 801), *marks])
    (value, slope), (left, before), (right, after) = both(x), both(x - _BESIDE), both(x + _BESIDE)
    with np.errstate(invalid="ignore"):
        jump = np.abs(right - left) > _JUMP * (1 + np.abs(value))
        kink = np.isin(x, marks) & (jump | (np.abs(after - before) > _JUMP * (1 + np.abs(slope))))
    figure = figures.NotebookFigure((8, 3), layout="constrained")
    for axes, y, gaps, title in zip(
        figure.subplots(1, 2), (value, slope), (jump, kink), ("value", "derivative"), strict=True
    ):
        axes.plot(x, np.where(gaps, np.nan, y), color="C0")
        axes.plot(x[kink], y[kink], "o", color="C3", label="at a kink")
        axes.set(title=f"{truth.name}: {title}", xlabel=truth.argument_names(1)[0], xlim=span)
        axes.grid(alpha=0.3)
    if kink.any():
        axes.legend()
    return figure


def ulp(sweeps: Sweep | Mapping[str, Sweep]) -> Figure:
    """The largest error in each binade of the input, for one sweep or for several under their labels.

    The worst input of each is marked. The view leaves out the very small and very large inputs over which the error
    stays level. The curves are whole, so `set_xlim` on any of the figure's `axes` shows the rest.
    """
    labelled = {sweeps._title: sweeps} if isinstance(sweeps, Sweep) else sweeps
    return figures.ulp({name: (swept.value, swept.grad) for name, swept in labelled.items()})


def errors(actual: Any, reference: Callable[..., Any], *args: Any, params: Mapping[str, Any] | None = None) -> Figure:
    """A map of the wrong elements of `actual`. The last axis runs across; a pixel shows the worst that it covers."""
    binding = binding_for(actual, reference, Given(args=args, params=params or {}))
    expected = Expected(binding.reference, Case(GIVEN, tuple(map(np.asarray, binding.examples))))
    judgement = judge([to_numpy(actual)], expected)
    if judgement.is_misshapen or not judgement.marked[0].marks.size:
        raise UsageError(" ".join(["There are no elements to draw.", *(fault.message for fault in judgement.faults)]))
    marks = judgement.marked[0].marks
    levels = np.digitize(marks, [Mark.NOT_HELD, Mark.ZERO_SIGN, Mark.INACCURATE, Mark.INFINITY]).reshape(
        -1, marks.shape[-1] if marks.ndim else 1
    )
    rows, columns = levels.shape
    pooled = functools.reduce(
        lambda x, axis: np.maximum.reduceat(
            x, np.linspace(0, x.shape[axis], min(x.shape[axis], _PIXELS // (2 - axis)), endpoint=False, dtype=int), axis
        ),
        (0, 1),
        levels,
    )
    figure = figures.NotebookFigure((8, 3.5 if rows > 1 else 1.8), layout="constrained")
    axes, extent = figure.subplots(), (-0.5, columns - 0.5, rows - 0.5, -0.5)
    axes.imshow(
        pooled,
        ListedColormap(list(_KINDS.values())),
        vmin=0,
        vmax=4,
        aspect="auto",
        interpolation="nearest",
        extent=extent,
    )
    title = f"{expected.reference.name}: {np.count_nonzero(levels >= 3):,} of {levels.size:,} elements wrong"
    axes.set(title=figures.label(title), xlabel="last axis", ylabel="row" if rows > 1 else "")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for spine in axes.spines.values():  # so that the frame hides no edge column
        spine.set_position(("outward", 3))
    seen = [Patch(color=color, label=name) for i, (name, color) in enumerate(_KINDS.items()) if (pooled == i).any()]
    figure.legend(handles=seen, loc="outside right upper", frameon=False)
    return figure
