"""Structured, reduced and complex ops against mpmath loops: value, both modes, and the second derivative."""

import jax
import numpy as np
import pytest

import refops
from tests.references.certify import certify, random_steps
from tests.references.small import normal, small_arguments

CHECKED = [
    pytest.param(op, params, complex_, id=f"{op.name}-{i}{'-complex' * complex_}")
    for op in refops.OPS.values()
    for i, params in enumerate(op._declared.variants)
    for complex_ in {False, op._declared.inputs.complex}
    if complex_ or not op._declared.inputs.elementwise or "reduction" in params
    if not op._declared.outputs.quantised  # see test_low_precision.py
]


@pytest.mark.parametrize(("op", "params", "complex_"), CHECKED)
def test_against_mpmath(op, params, complex_, request):
    if not (complex_ and op._declared.inputs.elementwise):  # only these certify XLA's own complex functions
        request.getfixturevalue("hasty_compilation")
    arrays = small_arguments(op, params, np.random.default_rng(1), complex_)
    steps = random_steps(arrays)
    if params.get("padding_idx") is not None:
        steps[1][params["padding_idx"]] = 0  # that row's gradient is cut on purpose
    certify(op, *arrays, steps=steps, **params)


@pytest.mark.usefixtures("hasty_compilation")
def test_a_transposed_convolution_with_unequal_sides():
    certify(refops.conv_transpose3d, *normal((1, 2, 2, 3, 2), (2, 1, 1, 2, 3)), stride=2, output_padding=1)


@pytest.mark.usefixtures("hasty_compilation")
def test_running_statistics_of_images():
    certify(refops.batch_norm_update, *normal((2, 3, 2, 2), 3, 3))


@pytest.mark.usefixtures("hasty_compilation")
def test_linear_cross_entropy_ignores_a_row_of_nan():
    x, weight = normal((3, 4), (5, 4))
    x[1] = np.nan
    certify(refops.linear_cross_entropy, x, weight, np.array([4, -100, 0]), reduction="mean")


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_routing_chooses_the_earliest_of_the_largest_logits(score):
    logits = np.float32(np.random.default_rng(0).integers(-3, 4, (50, 9)))
    expected = [sorted(range(9), key=lambda expert: -row[expert])[:4] for row in logits]
    assert refops.topk_routing(logits, k=4, score=score)[1].tolist() == expected


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 1])
def test_dropout_drops_its_share_and_scales_the_rest(p):
    y, pull_back = jax.vjp(lambda x: refops.dropout(x, p=p), np.ones((200, 200), "float32"))
    kept = np.asarray(y != 0)
    assert abs(kept.mean() - (1 - p)) <= 4 * np.sqrt(p * (1 - p) / kept.size)
    np.testing.assert_allclose(y[kept] * (1 - p), 1, rtol=2**-22)
    np.testing.assert_array_equal(pull_back(np.ones_like(y))[0], y)


def test_the_mask_of_dropout_depends_on_its_seed_alone():
    x = np.ones((200, 200), "float32")
    kept = np.asarray(refops.dropout(x, seed=1) != 0)
    np.testing.assert_array_equal(refops.dropout(-x.astype("bfloat16"), seed=1) != 0, kept)
    np.testing.assert_array_equal(refops.oracle(refops.dropout)(x, seed=1) != 0, kept)
    for unrelated in (refops.dropout(x, seed=2) != 0, np.roll(kept, 1, 0), np.roll(kept, 1, 1)):
        assert abs(np.mean(kept == unrelated) - 0.5) < 0.01


def test_the_padding_row_of_an_embedding_gets_no_gradient():
    total = lambda weight: refops.embedding(np.array([0, 1, 1]), weight, padding_idx=-1).sum()
    assert jax.grad(total)(np.ones((2, 1), "float32")).tolist() == [[1], [0]]


def test_ties_share_the_gradient_of_sort():
    (gradient,) = jax.vjp(refops.sort, np.float32([2, 1, 2]))[1](np.float32([1, 10, 20]))
    assert gradient.tolist() == [15, 1, 15]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: refops.softmax(x)[0], np.exp(-40)),
        (lambda x: refops.log_softmax(x)[0], np.exp(-40)),
        (lambda x: refops.cross_entropy(x[None], np.array([0]))[0], -np.exp(-40)),
    ],
)
def test_saturated_rows_keep_their_gradient_in_float32(function, expected):
    np.testing.assert_allclose(jax.grad(function)(np.float32([40, 0])), [expected, -expected], rtol=1e-6)
