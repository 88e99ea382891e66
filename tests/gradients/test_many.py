"""Many arrays are moved in groups, and large ones in blocks. Neither loses a fault."""

import pytest

import checks
from tests.gradients.rules import Scaled, seeded, torch


def test_the_number_of_calls_does_not_grow_with_the_number_of_arrays():
    def calls_for(count):
        calls = []
        total = lambda arrays: calls.append(None) or torch.stack(arrays).sin().sum()
        assert len(checks.assert_gradients(total, list(seeded(count, 4)), laws=False).coverage.gradients) == count
        return len(calls)

    assert calls_for(10) == calls_for(100) < 50


@pytest.mark.parametrize(("wrong", "weight"), [(0, 1), (17, 1e-3), (29, 1)])
def test_one_wrong_element_among_many_arrays(wrong, weight):
    weights, factors = torch.ones(30, 1), torch.ones(30, 4)
    weights[wrong], factors[wrong, 2] = weight, 1.01
    total = lambda arrays: (weights * Scaled.apply(torch.stack(arrays), factors).exp()).sum()
    with pytest.raises(AssertionError, match=rf"arrays\[{wrong}\]\[2\]"):
        checks.assert_gradients(total, list(seeded(30, 4)))


def test_kinks_among_many_arrays():
    arrays = list(seeded(12, 4).relu())
    assert checks.assert_gradients(lambda arrays: torch.stack(arrays).relu().sum(), arrays).ok
    steep = lambda x: Scaled.apply(x, torch.where(x == 0, 1.5, 1)).where(x >= 0, 0).sum()
    with pytest.raises(AssertionError, match="subgradient"):
        checks.assert_gradients(lambda arrays: steep(torch.stack(arrays)), arrays)


@pytest.fixture
def in_blocks(monkeypatch):
    monkeypatch.setattr("checks.differences.orders._MOST_ELEMENTS", 100)
    monkeypatch.setattr("checks.differences.blocks._BLOCKS_IN_AN_OUTPUT", 16)
    monkeypatch.setattr("checks.differences.blocks._PERIOD", 101)


def masked(x, w, factor=1):
    return (Scaled.apply(x, factor).mul_(2).tanh() @ w).masked_fill(torch.eye(40, 8, dtype=bool), -torch.inf)


X, W = seeded(40, 30) / 4, seeded(30, 8)


@pytest.mark.usefixtures("in_blocks")
class TestInBlocks:
    def test_sound_functions_pass(self):
        assert not checks.assert_gradients(masked, X, W, order=2).notes
        assert checks.assert_gradients(lambda x: x.relu_().sum(0), X, edges=True).ok
        assert checks.assert_gradients(torch.exp, torch.complex(X, X.flip(0))).ok

    def test_one_wrong_element(self):
        factors = torch.ones(40, 30)
        factors[33, 7] = 1.1
        with pytest.raises(AssertionError, match=r"(?s)x, along a random direction.*Located in Scaled"):
            checks.assert_gradients(lambda x, w: masked(x, w, factors), X, W)

    def test_nan(self):
        with pytest.raises(AssertionError, match="NaN in the gradient"):
            checks.assert_gradients(lambda x: (x * (x > 0)).square().sqrt(), X)

    def test_another_path_in_the_own_dtype(self):
        with pytest.raises(AssertionError, match="own dtype"):
            checks.assert_gradients(lambda x, w: masked(x, w, 1 if x.dtype == torch.float64 else 1.001), X, W)

    def test_another_value_without_gradients(self):
        off_by = lambda share: lambda x: x.sin() * (1 if torch.is_grad_enabled() else 1 + share)
        assert checks.assert_gradients(off_by(1e-6), X).ok
        with pytest.raises(AssertionError, match="gradients switched off"):
            checks.assert_gradients(off_by(1e-3), X)
