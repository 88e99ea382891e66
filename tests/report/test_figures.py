"""The picture of a sweep: what it marks, and which inputs it opens on."""

import math

import numpy as np
import pytest

import checks
import refops
from checks import plot
from checks.sweeps.outcome import Errors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as matplotlib's of a layout that did not fit

BINADES = 2.0 ** np.arange(-126, 128)  # of float32


def errors(at, worst, of_positives=0.5, **counts):
    """Negative inputs are half an ULP off. The binade of the input `at` has the error `worst`."""
    starts = np.concatenate([[0], BINADES, -BINADES])
    found = np.concatenate([[0], np.broadcast_to(of_positives, BINADES.shape), np.full(BINADES.shape, min(worst, 0.5))])
    ratios = np.atleast_1d(at)[0] / starts[1:]
    found[1:][(ratios >= 1) & (ratios < 2)] = worst
    usual = dict.fromkeys(["wrong_nan", "wrong_inf", "wrong_zero_sign", "subnormal", "subnormal_wrong"], 0)
    return Errors(worst, at, 1.0, by_binade=np.stack([starts, found], 1), **usual | counts)


def swept(value, grad=None):
    return checks.Sweep(2**32, value, grad, checks.Report([]))


def marks(axes):
    return [tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() != "None"]


def is_in_view(axes, point):
    (left, right), (bottom, top) = sorted(axes.get_xlim()), axes.get_ylim()
    return left <= point[0] <= right and bottom < point[1] < top


def legends(figure):
    return [text.get_text() for part in figure.subfigs for text in part.legends[0].get_texts()]


def test_a_real_sweep():
    found = checks.sweep(lambda x: np.exp(x) - 1, refops.expm1, dtype="float16", framework="numpy")
    figure, x = plot.ulp(found), found.value.worst_input
    axes = figure.axes[x > 0]
    assert marks(axes) == [(abs(x), found.value.max_ulp)] and is_in_view(axes, marks(axes)[0])
    assert legends(figure) == [f"expm1 · numpy · cpu · float16: worst at x = {x:.9g}, by {found.value.max_ulp:.3g} ULP"]
    assert len(figure.axes) == 2  # there is no gradient


def test_it_opens_on_a_few_binades_and_keeps_all():
    negative, positive = plot.ulp({"a": swept(errors(-3.0, 40))}).axes
    low, high = positive.get_xlim()
    assert negative.get_xlim() == (high, low) and math.log2(high / low) < 20
    assert marks(negative) == [(3, 40)] and not marks(positive)
    for axes in (negative, positive):
        assert axes.lines[0].get_xdata().tolist() == [*BINADES, 2.0**128]


def test_it_opens_on_where_the_error_changes_and_tells_of_the_rest():
    figure = plot.ulp({"a": swept(errors(1.5, 90, np.where(BINADES < 2.0**-40, 30, 0.5)))})
    low, high = figure.axes[1].get_xlim()
    assert 2.0**-50 < low < 2.0**-41 and high < 2.0**20
    assert figure.subfigs[0].get_supxlabel() == "Outside this range, the largest error is 30 ULP."


@pytest.mark.parametrize(
    ("at", "worst"),
    [(1.2e-38, 0.51), (-3e38, 1e80), (0.0, 1024), (math.inf, 9), (math.nan, 3), (2.0, math.inf), ((-1e20, 0.25), 2)],
)
def test_the_worst_input_is_in_view(at, worst):
    figure = plot.ulp({"a": swept(errors(at, worst))})
    ((axes, mark),) = [(axes, mark) for axes in figure.axes for mark in marks(axes)]
    assert is_in_view(axes, mark) and (axes is figure.axes[0]) == (np.atleast_1d(at)[0] < 0)


def test_several_sweeps():
    sweeps = {
        "_pair": swept(errors((1e-20, 0.25), 2), errors((8.0, -1.0), math.inf)),
        "far": swept(errors(1e20, 3, wrong_nan=1000, wrong_inf=1)),
        "exact": swept(errors(math.nan, 0, 0), errors(0.0, 7)),
        "broken": swept(None),
    }
    figure = plot.ulp(sweeps)
    assert legends(figure) == [
        "_pair: worst at (1e-20, 0.25), by 2 ULP",
        "far: worst at x = 1e+20, by 3 ULP (not drawn: 1,001 wrong NaN or inf)",
        "exact: no error",
        "broken: not measured",
        "_pair: worst at (8, -1), by inf ULP",
        "far: not measured",
        "exact: worst at x = 0, by 7 ULP",
        "broken: not measured",
    ]
    _, value, _, gradient = figure.axes
    assert marks(value) == [(1e-20, 2), (1e20, 3)] and all(is_in_view(value, mark) for mark in marks(value))
    assert gradient.get_xlim()[1] < 1e4  # each row has a range of its own
    assert figure._repr_png_().startswith(b"\x89PNG")
