"""Scores that are within a rounding of each other may change places. That excuses no other error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import is_close, normal

BF16 = jnp.bfloat16


def chosen(x, w):
    """One-hot, for sharp scores."""
    return refops.softmax(x @ w.T)


def rounded_scores(x, w):
    return refops.softmax((jnp.asarray(x) @ jnp.asarray(w).T).astype("float32")).astype(BF16)


def crowded(rows, classes):
    """Scores near 16,000, where bfloat16 has steps of 64 and 128, with a deviation of 90."""
    return (8 + normal(rows, 256)).astype(BF16), (8 + 0.7 * normal(classes, 256, seed=1)).astype(BF16)


@pytest.mark.parametrize("rows", [64, 2048])
def test_crowded_scores_may_pick_other_classes_but_not_another_size(rows):
    x, w = crowded(rows, 512)
    y = rounded_scores(x, w)
    with pytest.raises(AssertionError, match=r"(?s)all zeros would have passed.*INCOMPLETE"):
        checks.assert_close(y, chosen, x, w)
    with pytest.raises(AssertionError, match="FAIL"):
        checks.assert_close(y + BF16(0.25), chosen, x, w)


@pytest.mark.parametrize("rows", [8, 4096])
def test_one_near_tie_excuses_no_other_row(rows):
    x, w = np.zeros((rows, 2), BF16), np.array([[1, 0], [1, 1], [0, 0]], BF16)
    x[:] = 1000, 500
    x[0] = 1000, 4
    y = np.array(refops.oracle(chosen)(x, w)).astype(BF16)
    y[0] = 1, 0, 0
    assert is_close(y, chosen, x, w)
    y[5] = 0.125, 0.875, 0
    assert not is_close(y, chosen, x, w)


@pytest.mark.parametrize("seed", range(3))
def test_a_loss_whose_scores_all_round_alike_is_not_judged_but_its_neighbour_is(seed):
    def loss(x, w):
        return refops.cross_entropy(x @ w.T, jnp.zeros(len(x), int), reduction="mean")

    def run(kernel, mean):
        x, w = (mean + normal(1, 4096, seed=seed)).astype(BF16), (mean + normal(16, 4096, seed=seed + 9)).astype(BF16)
        return checks.verify(kernel, loss, jnp.asarray(x / 16), jnp.asarray(w), cases=["example"])

    def with_rounded_scores(x, w):
        scores = jax.lax.reduce_precision((x @ w.T).astype("float32"), 8, 7)
        return refops.cross_entropy(scores, jnp.zeros(len(x), int), reduction="mean").astype(BF16)

    assert not run(with_rounded_scores, 40).failures
    assert run(lambda x, w: 1.5 * loss(x, w), 0).failures


@pytest.mark.parametrize(("rows", "gap"), [(256, 4), (2**16, 4), (2**16, 32)])
def test_a_jump_just_beyond_the_tolerance_explains_an_error_of_its_own_size(rows, gap):
    """Scores that are 32 roundings apart change places in the stronger draws of most rows, but not of all."""

    def reference(scores, values):
        return jnp.take_along_axis(values, (3 * scores).argmax(-1, keepdims=True), -1) * 3

    eps = np.finfo("float32").eps
    scores = np.tile(np.float32([1 + gap * eps, 1]), (rows, 1))
    values = np.stack([np.ones(rows), 1 + np.linspace(100, 200, rows) * eps], -1).astype("float32")
    other = 3 * values[:, 1:]
    assert is_close(other, reference, scores, values)
    assert not is_close(3 + 3 * (other - 3), reference, scores, values)
    scores[0, 0] = 1.001
    values[:2, 1] = values[-1, 1], 1.001
    with pytest.raises(AssertionError, match=r"That is \d\d(\.\d)? units"):  # and not those of the row that is excused
        checks.assert_close(3 * values[:, 1:], reference, scores, values)


def test_a_gradient_whose_scores_round_to_one_number_has_no_slope_either(torch):
    """The kernel's softmax is nearly uniform, so the label's row is 1/16 smaller than in the truth and the draws."""
    loss = lambda x, w, label: torch.nn.functional.cross_entropy((x @ w.T).float(), label).to(x.dtype)

    def failures(kernel, x, w):
        return checks.verify(kernel, loss, x.bfloat16(), w.bfloat16(), torch.tensor([9]), cases=["example"]).failures

    torch.manual_seed(3)
    x, w = 0.5 + torch.rand(1, 2**14), 0.5 + torch.rand(16, 2**14)
    assert not failures(loss, x, w)
    assert failures(lambda x, w, label: loss(x, 0.94 * w + 0.06 * w.detach(), label), (x - 1) / 32, w - 1)
