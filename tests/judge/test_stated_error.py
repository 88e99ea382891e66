"""`precision=` as a number, for code that is approximate on purpose."""

import numpy as np
import pytest

import checks
import refops
from tests.helpers import is_close, normal


@pytest.mark.parametrize("rows", [16, 2049])
def test_noise_within_it_passes_and_the_nearest_faults_do_not(rows):
    x = normal(rows, 512)
    y, noise = np.tanh(x), normal(rows, 512, seed=1)
    close = lambda y, precision=2e-2: is_close(y, refops.tanh, x, precision=precision)
    assert close(y * (1 + 0.015 * noise)) and not close(y * (1 + 0.015 * noise), None)
    assert not close(y * (1 + 0.03 * noise)) and not close(y * np.float32(1.03))
    y[-1, -1] += 0.5
    assert not close(y)


def test_the_report_names_it_and_other_faults_still_fail():
    rough = lambda x: np.tanh(x) * np.float32(1.005)
    run = lambda kernel: checks.verify(
        kernel, refops.tanh, normal(8, 64), framework="numpy", precision=1e-2, effort="quick"
    )
    report = run(rough)
    assert report.ok and "Held only to the relative error that `precision` states: 1%" in str(report)
    assert "stated precision" in report.results[0].allowances
    assert [r.kind for r in run(lambda x: np.nan_to_num(rough(x))).failures] == ["nan_dropped"]


@pytest.mark.parametrize("given", [0, -1e-3, 2, float("nan")])
def test_a_number_that_is_no_relative_error_is_refused(given):
    with pytest.raises(ValueError, match="is no relative error"):
        checks.verify(np.tanh, refops.tanh, framework="numpy", precision=given)
