"""The rule table, one rule at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import kinds


@pytest.mark.parametrize(
    ("kernel", "reference", "case", "kind"),
    [
        (lambda x: jnp.where(x > 0, x, -x), refops.abs, "zeros", "zero_sign"),
        (lambda x: x * (1 + jax.lax.erf(x / 2**0.5)) / 2, refops.gelu, "large", "loose"),
        (lambda x: jax.lax.round(x), refops.round, "kinks", "convention"),
        (lambda x: x * jax.nn.sigmoid(x), refops.silu, "inf", "nan"),
        (
            lambda q, k, v, m: jax.nn.softmax(jnp.where(m, q @ k.mT / 4, -jnp.inf)) @ v,
            refops.attention,
            "masked.all",
            "convention",
        ),
        (
            lambda q, k, v, m: jax.nn.softmax(jnp.where(m, q @ k.mT / 4, -jnp.inf)) @ v,
            refops.attention,
            "masked+nan",
            "leak",
        ),
    ],
)
def test_notes_fail_only_when_strict(kernel, reference, case, kind):
    report = checks.verify(kernel, reference, cases=[case], order=0)
    assert report.ok and kind in kinds(report.notes)
    assert kind in kinds(checks.verify(kernel, reference, cases=[case], order=0, strict=True).failures)


@pytest.mark.parametrize(
    ("kernel", "reference", "kind"),
    [
        (lambda x: jax.nn.relu(x) * (1 + 2**-23), refops.relu, "inaccurate"),  # exact values get no tolerance
        (lambda x: jnp.log(1 + x), refops.log1p, "inaccurate"),  # held to relative accuracy
        (lambda x: jnp.sin(x % (2 * np.pi)), refops.sin, "inaccurate"),  # an ill-conditioned argument is still exact
        (lambda x: jnp.exp(x)[:, None], refops.exp, "shape"),
        (lambda x: jnp.exp(x).astype("bfloat16"), refops.exp, "dtype"),
        (lambda x: jnp.minimum(jnp.exp(x), np.finfo("float32").max), refops.exp, "infinity"),
    ],
)
def test_failures(kernel, reference, kind):
    assert kinds(checks.verify(kernel, reference, order=0).failures) == {kind}


def test_float64_is_held_in_its_own_ulp():
    assert checks.verify(lambda x: jnp.exp(x) * (1 + 2.0**-49), refops.exp, dtypes="float64", cases=["random"]).ok
    assert not checks.verify(lambda x: jnp.exp(x) * (1 + 2.0**-45), refops.exp, dtypes="float64", cases=["random"]).ok


def test_a_result_that_rounding_swamps_is_no_pass():
    x = np.float32([1e9, 2e9])
    with pytest.raises(AssertionError, match="NOTHING CHECKED"):
        checks.assert_close(np.float32([0.5, 0.5]), lambda x: jnp.sin(3 * x), x)
