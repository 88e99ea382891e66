"""A case's verdict does not depend on which other cases run."""

import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import with_gradient

SQUARED = lambda p, t: (p - t) ** 2


def forward_only_when_empty(x):
    return x.relu() if len(x) else x.detach().relu()


def target_lost_when_ragged(p, t, g):
    return 2 * (p - t) * g, 2 * (t - p) * g * (len(p) != 33)


KERNELS = {
    "wrong target": (
        with_gradient(SQUARED, lambda p, t, g: (2 * (p - t) * g, 7 * (p - t) * g)),
        refops.mse_loss,
        "jax",
    ),
    "no target": (with_gradient(SQUARED, lambda p, t, g: (2 * (p - t) * g, 0 * g)), refops.mse_loss, "jax"),
    "target lost at one size": (with_gradient(SQUARED, target_lost_when_ragged), refops.mse_loss, "jax"),
    "no gradient at one size": (forward_only_when_empty, refops.relu, "torch"),
    "raises on infinity": (lambda x: np.fmax(np.asarray_chkfinite(x), 0), refops.relu, "numpy"),
    "wrong everywhere": (lambda x: jnp.sin(x), refops.relu, "jax"),
}
CASES = ["empty.batch", "ragged.33", "inf", "random", "nan"]


def verdicts(report):
    return sorted((r.case, r.quantity, r.verdict, r.kind, r.wrong, r.cause) for r in report.results if r.case)


@pytest.mark.parametrize("name", KERNELS)
def test_together_and_alone(name):
    kernel, reference, framework = KERNELS[name]
    pytest.importorskip(framework)
    check = lambda cases: verdicts(checks.verify(kernel, reference, framework=framework, cases=cases))
    together = check(CASES)
    assert sorted(found for case in CASES for found in check([case])) == together
    assert any(verdict in ("fail", "error") for _, _, verdict, *_ in together) == (name != "no target")
