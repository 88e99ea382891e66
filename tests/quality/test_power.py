"""One wrong element is caught at every size, and its sound twin passes."""

import numpy as np
import pytest

import checks
import refops
from tests.helpers import is_close, normal, with_gradient

POWERS = range(9, 23)
ONE_CASE = {"cases": ["random"], "skip": ["random.rising"]}


def shape_of(power):
    return 2 ** (power // 2), 2 ** (power - power // 2)


def lost_at(y, place):
    y = np.array(y)
    y[place] = 0
    return y


def typical(truth):
    """The last element that is not small, so that losing it is a fault of the same size in every array."""
    return np.unravel_index(np.flatnonzero(np.abs(truth) > np.abs(truth).mean())[-1], truth.shape)


@pytest.mark.parametrize("power", POWERS)
@pytest.mark.parametrize("op", [refops.tanh, refops.layer_norm], ids=lambda op: op.name)
def test_in_a_value(op, power):
    x = normal(*shape_of(power))
    y = op(x)
    assert is_close(y, op, x) and not is_close(lost_at(y, typical(np.asarray(y))), op, x)


@pytest.mark.parametrize("power", POWERS)
def test_in_a_gradient(torch, power):
    class Losing(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: torch.from_numpy(lost_at(g.numpy(), typical(g.numpy()))))

    kernel = lambda x: torch.nn.functional.layer_norm(Losing.apply(x), x.shape[-1:])
    report = checks.verify(kernel, refops.layer_norm, framework="torch", shapes=shape_of(power), **ONE_CASE)
    assert [(finding.quantity, finding.wrong) for finding in report.failures] == [("grad", 1)]


@pytest.mark.parametrize("power", [9, 14, 20])
@pytest.mark.parametrize("reference", [refops.tanh, lambda x: refops.tanh(x), lambda x: refops.tanh(x).sum()])
def test_in_the_gradient_of_a_long_vector(reference, power):
    def gradient(x, g):
        exact = g * (1 - refops.tanh(x) ** 2)
        return (exact.at[abs(x).argmin()].set(0),)

    kernel = with_gradient(reference, gradient)
    report = checks.verify(kernel, reference, normal(2**power), shapes=(2**power,), **ONE_CASE)
    assert [(finding.quantity, finding.wrong) for finding in report.failures] == [("grad", 1)]
