"""Which derivatives at a kink are valid."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import kinds, normal, with_gradient


def at_a_tie(first, second):
    return with_gradient(
        jnp.maximum, lambda x, y, g: (g * jnp.where(x == y, first, x > y), g * jnp.where(x == y, second, x < y))
    )


def at_the_origin(first, second):
    def gradient(x, y, g):
        h = jnp.hypot(x, y)
        return g * jnp.where(h == 0, first, x / h), g * jnp.where(h == 0, second, y / h)

    return with_gradient(jnp.hypot, gradient)


def row_max(share):
    return with_gradient(lambda x: x.max(-1), lambda x, g: (g[:, None] * share(x == x.max(-1, keepdims=True)),))


def norm_at_zero(value):
    norm = lambda x: jnp.linalg.norm(x, axis=-1)
    return with_gradient(
        norm, lambda x, g: (g[:, None] * jnp.where(x.any(-1, keepdims=True), x / norm(x)[:, None], value),)
    )


@pytest.mark.parametrize(
    ("kernel", "reference", "valid"),
    [
        (at_a_tie(1, 0), refops.maximum, True),
        (at_a_tie(0.25, 0.75), refops.maximum, True),
        (at_a_tie(1, 1), refops.maximum, False),
        (at_a_tie(0, 0), refops.maximum, False),
        (at_a_tie(2, -1), refops.maximum, False),
        (at_the_origin(0.6, -0.8), refops.hypot, True),
        (at_the_origin(0.8, 0.8), refops.hypot, False),
        (with_gradient(jax.nn.relu, lambda x, g: (g * jnp.where(x == 0, 1.01, x > 0),)), refops.relu, False),
        (row_max(lambda top: top & (top.cumsum(-1) == 1)), refops.max, True),
        (row_max(lambda top: top), refops.max, False),
        (norm_at_zero(0.1), refops.vector_norm, True),
        (norm_at_zero(0.2), refops.vector_norm, False),
        (jnp.sort, refops.sort, True),
    ],
)
def test_subgradients_are_judged_jointly(kernel, reference, valid):
    params = {"axis": -1} if "axis" in reference._declared.defaults else None
    report = checks.verify(kernel, reference, params=params, cases=["zeros", "ties", "constant"])
    assert kinds(report.failures) == (set() if valid else {"invalid_subgradient"})
    assert not valid or "subgradient" in kinds(report.notes)


@pytest.mark.parametrize(("slope", "valid"), [(0, True), (0.5, True), (1, True), (1.5, False), (-0.5, False)])
def test_verify_and_assert_gradients_share_one_test(slope, valid):
    relu = with_gradient(jax.nn.relu, lambda x, g: (g * jnp.where(x == 0, slope, x > 0),))
    kernel, x = lambda x: relu(x).sum(-1), np.float32([[0, 1, -1, 0], [2, 0, -3, 1]])
    assert checks.verify(kernel, lambda x: refops.relu(x).sum(-1), x, cases=["example"]).ok == valid
    try:
        assert checks.assert_gradients(kernel, x).ok and valid
    except AssertionError as error:
        assert not valid and "Not a valid derivative or subgradient" in str(error)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_of_many_tied_elements_may_take_any_place(dtype):
    first_come = lambda x: jax.lax.top_k(x, 3)[0]
    options = {"params": {"k": 3}, "dtypes": dtype, "cases": ["constant", "large_mean", "zeros"]}
    assert checks.verify(first_come, refops.topk, **options).ok
    assert checks.assert_gradients(first_come, np.ones((4, 64), dtype)).ok
    to_all = with_gradient(first_come, lambda x, g: (g.sum(-1, keepdims=True) * (x >= first_come(x)[:, -1:]),))
    assert not checks.verify(to_all, refops.topk, **options | {"cases": ["constant"]}).ok


def test_a_kink_between_two_arguments_has_two_sides():
    relu = with_gradient(jax.nn.relu, lambda x, g: (g * jnp.where(x == 0, 1.5, x > 0),))
    with pytest.raises(AssertionError, match="subgradient"):
        checks.assert_gradients(lambda x, y: relu(x - y), np.float32([1, 2, 3]), np.float32([1, 0, 5]))


@pytest.mark.parametrize(("share", "valid"), [(0, True), (1, True), (1.5, False)])
def test_a_frozen_argument_takes_no_part_in_a_tie(share, valid):
    report = checks.verify(at_a_tie(share, 1 - share), refops.maximum, dtypes="bfloat16", cases=["frozen"])
    assert kinds(report.failures) == (set() if valid else {"invalid_subgradient"})


def test_ties_that_look_like_a_single_kink_by_chance(torch):
    options = {"framework": "torch", "dtypes": "bfloat16"}
    assert checks.verify(lambda x: x.sort().values, refops.sort, cases="ragged+one_sign.1024.negative", **options).ok
    pool, params = lambda x: torch.max_pool2d(x, 3, 2, 1), {"kernel": 3, "stride": 2, "padding": 1}
    assert checks.verify(pool, refops.max_pool2d, params=params, cases=["zeros.all", "constant.1e3"], **options).ok


def test_a_wrong_slope_at_a_single_kink_fails_among_a_hundred_thousand_elements():
    relu = with_gradient(jax.nn.relu, lambda x, g: (g * jnp.where(x == 0, 1.2, x > 0),))
    x = np.round(normal(64, 2048) * 100)
    report = checks.verify(lambda x: relu(x).sum(-1), lambda x: refops.relu(x).sum(-1), x, cases=["example"])
    assert kinds(report.failures) == {"invalid_subgradient"}
