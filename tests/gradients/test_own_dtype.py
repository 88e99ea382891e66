"""The path that a function takes in the user's own dtype, and under autocast."""

import pytest

import checks
from tests.gradients.rules import Scaled, seeded, torch

functional = torch.nn.functional


def fused(x, factor):
    return x if x.dtype == torch.float64 else Scaled.apply(x, factor)


@pytest.mark.filterwarnings("error:.*case given")
@pytest.mark.parametrize(("dtype", "autocast"), [("bfloat16", False), ("bfloat16", True), ("float16", False)])
def test_two_percent_in_a_half_type(dtype, autocast):
    def loss(factor):
        def of(x, w):
            with torch.autocast("cpu", getattr(torch, dtype), enabled=autocast):
                logits = functional.layer_norm(x + fused(functional.gelu(x @ w), factor), (16,)) @ w
            return functional.cross_entropy(logits.float(), torch.arange(8)), logits

        return of

    arrays = [x if autocast else x.to(getattr(torch, dtype)) for x in (seeded(8, 16), seeded(16, 16).T / 4)]
    assert checks.assert_gradients(loss(1), *arrays).ok
    with pytest.raises(AssertionError, match=r"(?s)own dtype.*Located in Scaled.*1\.02 times"):
        checks.assert_gradients(loss(1.02), *arrays)


def test_a_gradient_that_is_cut_off_only_in_a_half_type():
    cut = lambda x: x.sin() + 2 * (x if x.dtype == torch.float64 else x.detach())
    with pytest.raises(AssertionError, match="own dtype"):
        checks.assert_gradients(cut, seeded(64).bfloat16())


def test_an_overflow_under_autocast():
    def scaled_up(x, by):
        with torch.autocast("cpu", torch.float16):
            return functional.linear(x / 1024, seeded(2, 4)).float() * by

    assert checks.assert_gradients(scaled_up, seeded(3, 4), 2.0**10).ok
    with pytest.raises(AssertionError, match="not finite in the arguments' own dtype"):
        checks.assert_gradients(scaled_up, seeded(3, 4), 2.0**18)


def test_underflow_that_loss_scaling_mends_is_no_fault_and_hides_none():
    loss = lambda factor: lambda x: (fused(x, factor) * 1e-3).float().square().mean()
    assert not checks.assert_gradients(loss(1), seeded(256).half()).notes
    with pytest.raises(AssertionError, match="own dtype"):
        checks.assert_gradients(loss(1.02), seeded(256).half())


def test_a_function_that_rounding_makes_another_is_a_note_and_hides_no_wrong_rule():
    shifted = lambda factor: lambda x: (fused(x, factor) + 1000).sin()
    with pytest.warns(UserWarning, match="right in float64 only"):
        assert checks.assert_gradients(shifted(1), seeded(256).bfloat16()).ok
    with pytest.raises(AssertionError, match="Located in Scaled"):
        checks.assert_gradients(shifted(1.02), seeded(256).bfloat16())


def test_two_percent_where_products_may_be_in_tf32(monkeypatch):
    monkeypatch.setattr("checks.differences.as_run.is_gpu", lambda device: True)
    layer = lambda factor: lambda x: x + fused(x @ x.T, factor) / 64
    assert checks.assert_gradients(layer(1), seeded(8, 8)).ok
    with pytest.raises(AssertionError, match="own dtype"):
        checks.assert_gradients(layer(1.02), seeded(8, 8))
