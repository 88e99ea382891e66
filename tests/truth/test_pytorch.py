"""The truth and the tolerance of a PyTorch reference. Each allowance stands beside the nearest fault."""

import mpmath
import numpy as np
import pytest

import checks
import refops
from checks.core.case import GIVEN, Case
from checks.kernels.binding import Given, binding_of
from checks.truth.expected import Expected
from refops.toolkit import to_numpy
from tests.helpers import is_close, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional


def randn(*shape, seed=0, dtype=torch.bfloat16):
    return torch.tensor(normal(*shape, seed=seed)).to(dtype)


def in_place(x):
    y = torch.zeros(2, len(x), dtype=x.dtype)
    y[0] = x.float().exp()
    y.T[1:, 1].add_(y[0, :-1]).mul_(0.1)
    return y.sum(0)


def layer_norm(x):
    mean = sum(x) / len(x)
    return [(one - mean) / mpmath.sqrt(sum((own - mean) ** 2 for own in x) / len(x) + 1e-5) for one in x]


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (
            lambda x: F.softmax(x, -1, dtype=torch.float32),
            lambda x: [mpmath.exp(a) / sum(map(mpmath.exp, x)) for a in x],
        ),
        (lambda x: F.layer_norm(x, x.shape), layer_norm),
        (lambda x: F.gelu(x.float()).to(x.dtype), lambda x: [a * mpmath.ncdf(a) for a in x]),
        (in_place, lambda x: [mpmath.exp(a) + (i > 0) * 0.1 * mpmath.exp(x[i - 1]) for i, a in enumerate(x)]),
        (lambda x: x * torch.arange(len(x)).div(3).sin(), lambda x: [a * mpmath.sin(i / 3) for i, a in enumerate(x)]),
    ],
)
def test_the_truth_is_float64_through_casts_views_and_fused_ops(function, exact):
    x = randn(7)
    with mpmath.workdps(40):
        due = [float(y) for y in exact(list(map(mpmath.mpf, x.tolist())))]
    np.testing.assert_allclose(refops.oracle(function)(x), due, rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("function", "op", "count"),
    [
        (lambda x: torch.softmax(x, -1), refops.softmax, 1),
        (lambda x: F.layer_norm(x, x.shape[-1:]), refops.layer_norm, 1),
        (lambda a, b: torch.matmul(a, b), refops.matmul, 2),
    ],
)
def test_the_tolerance_is_near_that_of_the_same_op_in_jax(function, op, count, dtype):
    def unit(reference):
        args = [randn(64, 64, seed=seed, dtype=dtype) for seed in range(count)]
        binding = binding_of(None, reference, Given(args=args), "torch", "cpu")
        return Expected(binding.reference, Case(GIVEN, tuple(map(to_numpy, args)))).units(0).loose.mean()

    assert 2 / 3 < unit(function) / unit(op) < 3 / 2


def scores(q, k):
    return (q.float() @ k.float().mT / 8).masked_fill(torch.ones(q.shape[-2], k.shape[-2]).triu(1) > 0, -torch.inf)


def attention(q, k, v):
    return (scores(q, k).softmax(-1) @ v.float()).to(q.dtype)


class Flash(torch.autograd.Function):
    """It keeps only the rounded output and each row's logsumexp. `gain` spoils the row's mean slope."""

    @staticmethod
    def forward(context, q, k, v, gain):
        y = (scores(q, k).softmax(-1).to(q.dtype).float() @ v.float()).to(q.dtype)
        context.kept = q, k, v, y.float(), scores(q, k).logsumexp(-1, keepdim=True), gain
        return y.clone()

    @staticmethod
    def backward(context, g):
        q, k, v, y, total, gain = context.kept
        g, weights = g.float(), (scores(q, k) - total).exp()
        slopes = (weights * (g @ v.float().mT - gain * (g * y).sum(-1, keepdim=True))).to(q.dtype).float() / 8
        return *(x.to(q.dtype) for x in (slopes @ k.float(), slopes.mT @ q.float(), weights.mT @ g)), None


@pytest.mark.parametrize(
    ("dtype", "shape", "cases", "gain"),
    [
        (torch.bfloat16, (2, 4, 32, 64), ["random", "constant", "tiny_variance"], 1.05),
        (torch.bfloat16, (4096, 1, 2, 2), ["random"], 1.05),
        (torch.float32, (2, 4, 32, 64), ["random", "large.30"], 1.001),
    ],
)
def test_a_fused_backward_pass_may_read_its_rounded_output(dtype, shape, cases, gain):
    examples = [randn(*shape, seed=seed, dtype=dtype) for seed in range(3)]
    check = lambda gain: checks.verify(
        lambda *xs: Flash.apply(*xs, gain), attention, *examples, shapes=shape, cases=cases
    )
    assert (report := check(1)).ok, report
    assert not check(gain).ok


@pytest.mark.parametrize("shape", [(16, 8, 4, 64), (1, 2, 256, 64)])
def test_it_may_do_so_with_a_sink_that_is_cut_from_the_weights(shape):
    pad = lambda x: torch.nn.functional.pad(x, (0, 0, 1, 0))  # a key of zeros is a sink

    def reference(q, k, v):
        return (scores(q, pad(k)).softmax(-1)[..., 1:] @ v.float()).to(q.dtype)

    examples = [randn(*shape, seed=seed, dtype=torch.bfloat16) for seed in range(3)]
    check = lambda gain: checks.verify(
        lambda q, k, v: Flash.apply(q, pad(k), pad(v), gain), reference, *examples, cases="example"
    )
    assert (report := check(1)).ok, report
    assert not check(1.1).ok


@pytest.mark.parametrize("length", [64, 2**21])
def test_a_plain_float_may_reach_the_kernel_as_a_float32(length):
    reference = lambda g, beta: torch.square(g) * (1 - beta)
    g, beta = randn(length, dtype=torch.float32), 0.999
    assert is_close(g * g * (1 - torch.tensor(beta)), reference, g, beta)
    assert not is_close(g * g * (1 - torch.tensor(beta)) * 1.0001, reference, g, beta)


@pytest.mark.parametrize("size", [8, 256])
def test_a_factorisation_is_judged_by_its_norm(size):
    x = randn(size, size, dtype=torch.float32)
    a = x @ x.T / size + torch.eye(size)
    assert is_close(torch.linalg.cholesky(a), torch.linalg.cholesky, a)
    assert not is_close(torch.linalg.cholesky(a + 1e-3 * torch.eye(size)), torch.linalg.cholesky, a)


def recurrence(x, gate):
    state, outputs = x.new_zeros(len(x), x.shape[-1]), []
    for t in range(x.shape[1]):
        state = gate[:, t].sigmoid() * state + x[:, t]
        outputs.append(state.sum(-1))
    return torch.stack(outputs, 1)


def test_a_recurrence_is_one_at_any_length():
    """Its parallel form leaves noise in the first gate's gradient, which is zero."""

    def check(noise):
        kernel = lambda x, gate: recurrence(x, gate) + noise * (gate - gate.detach()).sum(-1)
        examples = randn(2, 16, 8, dtype=torch.float32), randn(2, 16, 8, dtype=torch.float32)
        return checks.verify(kernel, recurrence, *examples, shapes=(2, 1, 8), cases=["random"]).failures

    assert not [one for one in check(1e-7) if one.quantity == "grad"]
    assert [one.argument for one in check(1e-3) if one.quantity == "grad"] == ["gate"]


@pytest.mark.parametrize("rows", [4, 2**18])
def test_a_nan_that_a_masked_weight_meets_need_not_be_read(rows):
    x, keep = randn(rows, 8, dtype=torch.float32), torch.arange(8) < 6
    reference = lambda x, keep: (torch.where(keep, 1.0, 0.0) * x).sum(-1)
    x[1, 7] = torch.nan
    assert is_close(x[:, :6].sum(-1), reference, x, keep)
    x[2, 0] = torch.nan
    assert not is_close(x[:, :6].nansum(-1), reference, x, keep)
