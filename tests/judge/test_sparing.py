"""Work that the judge spares itself changes no verdict: draws, and runs of a PyTorch reference."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import checks
import refops
from checks.core.case import Case
from checks.core.words import Quantity, Verdict
from checks.frameworks.backend import HOST
from checks.frameworks.jax import traced
from checks.frameworks.jax.backend import Device
from checks.judge.verdict import judge
from checks.kernels.binding import Given, binding_of
from checks.truth.expected import Expected
from checks.truth.reference import JaxReference
from tests.helpers import normal

BFLOAT16 = ml_dtypes.bfloat16


def centred(x, w):
    return (x - x.mean(-1, keepdims=True)) @ w


def judged(result, reference, arrays, name, backend=HOST):
    """On the case `random` the judge always draws."""
    expected = Expected(JaxReference(reference), Case(name, tuple(map(backend.put, arrays))), backend=backend)
    return judge([backend.put(result)], expected)


def spoilt(y, how):
    y = y.copy()
    if how == "one element":
        y[-1, np.abs(y[-1]).argmin()] += np.abs(y).mean() / 2
    elif how == "one row":
        y[-1] *= 1.05
    elif how == "truncated":
        y = (y.view("uint32") & 0xFFFF0000).view("float32")
    return y * 1.01 if how == "scaled" else y


@pytest.mark.parametrize("backend", [HOST, Device("cpu")], ids=["host", "device"])
@pytest.mark.parametrize("how", ["right", "one element", "one row", "truncated", "scaled"])
@pytest.mark.parametrize("rows", [16, 1024])
def test_a_half_result_that_is_rounded_once_needs_no_draws(backend, how, rows):
    arrays = normal(rows, 256).astype(BFLOAT16), normal(256, 256, seed=1).astype(BFLOAT16)
    result = spoilt(centred(*(x.astype("float32") for x in arrays)), how).astype(BFLOAT16)
    spared, drawn = (judged(result, centred, arrays, name, backend) for name in ("ties", "random"))
    assert spared.verdict is drawn.verdict and (spared.verdict is Verdict.PASS) == (how == "right")
    assert spared.expected.has_drawn == (how != "right")


@pytest.mark.parametrize("fill", [-1e4, 123456.7, 1e30, np.resize([-1e4, -3e4], 64), np.linspace(1e5, 2e5, 64)])
def test_a_constant_in_a_row_lends_it_nothing(fill):
    def filled(x):
        return jnp.where(np.arange(64) > 7, jnp.asarray(fill, x.dtype), x * 0.3)

    x = normal(4, 64).astype(BFLOAT16)
    result = np.array(filled(x.astype("float32")))
    result[0, 0] += 0.3
    assert judged(result.astype(BFLOAT16), filled, [x], "ties").verdict is Verdict.FAIL


@pytest.mark.parametrize("off", [0, 1e-3])
def test_a_large_float32_result_that_passes_by_a_few_draws_gets_no_more(off):
    arrays = normal(512, 256), normal(256, 256, seed=1)
    result = centred(*arrays)
    result[-1, np.abs(result[-1]).argmin()] += off
    spared, drawn = (judged(result, centred, arrays, name) for name in ("ties", "random"))
    assert spared.verdict is drawn.verdict is (Verdict.FAIL if off else Verdict.PASS)
    assert spared.expected.has_drawn == bool(off)
    few = Expected(JaxReference(centred), Case("ties", arrays)).first_departures[0]
    assert np.allclose(few, drawn.expected.departures[0][: len(few)], 0, 1e-12)


def torch_reference(function, *arrays):
    return binding_of(None, function, Given(args=arrays), "torch", "cpu").reference


@pytest.mark.parametrize("quantity", [Quantity.VALUE, Quantity.GRAD, Quantity.JVP])
def test_a_reference_runs_once_for_a_shape_and_its_steps_give_the_same_draws(torch, quantity):
    runs, table = [], torch.tensor(normal(8, seed=5))

    def function(x):
        runs.append(1)
        y = x.float() * table
        y[:, ::2] += 0.1
        return (y.softmax(-1) @ y.T).to(x.dtype), y.exp().argmax(-1)

    def case(seed):
        x, g, t = (normal(*shape, seed=seed).astype(BFLOAT16) for shape in ((4, 8), (4, 4), (4, 8)))
        return Case("ties", (x,), (g,), (t,))

    used, fresh = (torch_reference(function, torch.ones(4, 8).bfloat16()) for _ in range(2))
    assert Expected(used, case(0), quantity).truth
    runs.clear()
    replayed = Expected(used, case(1), quantity)
    found = [*replayed.truth, *replayed.departures]
    assert not runs
    run = Expected(fresh, case(1), quantity)
    truth = run.truth
    fresh.function(1)._replays.clear()
    assert all(map(np.array_equal, found, [*truth, *run.departures]))


@pytest.mark.parametrize("spelling", ["branch", "item", "tolist", "mask"])
def test_a_reference_that_follows_its_values_runs_for_each_case(torch, spelling):
    function = {
        "branch": lambda x: x if x.sum() > 0 else -x,
        "item": lambda x: x * x[0].item(),
        "tolist": lambda x: x * x.tolist()[0],
        "mask": lambda x: x * x[x > 0].sum(),
    }[spelling]
    reference = torch_reference(function, torch.ones(4))
    for numbers in ([1, 2, 3, -4], [-2, -3, 1, -5]):
        (truth,) = Expected(reference, Case("ties", (np.array(numbers, "float32"),))).truth
        assert truth.tolist() == function(torch.tensor(numbers).double()).tolist()


def test_small_truths_take_one_thread_and_the_kernel_keeps_its_own(torch):
    before, of_truths, of_kernels = torch.get_num_threads(), set(), set()

    def reference(x):
        if x.sum() != 0.5:  # so it is run for each truth
            of_truths.add(torch.get_num_threads())
        return x.tanh()

    torch.set_num_threads(3)
    try:
        kernel = lambda x: of_kernels.add(torch.get_num_threads()) or x.tanh()
        assert checks.verify(kernel, reference, torch.ones(4), cases=["random"]).ok
        assert 1 in of_truths and of_kernels == {3} == {torch.get_num_threads()}
    finally:
        torch.set_num_threads(before)


def test_a_process_that_meets_ever_new_shapes_forgets_the_old_ones(monkeypatch):
    monkeypatch.setattr(traced, "_MOST_KNOWN", 8)
    monkeypatch.setattr(traced, "_TRACES_BETWEEN_CLEARINGS", 8)
    counts = []
    for length in range(3, 43):
        x = normal(2, length)
        checks.assert_close(x.cumsum(-1), refops.cumsum, x, params={"axis": 1})
        counts.append(traced.partial_eval.trace_to_jaxpr.cache_info().currsize)
    reference = binding_of(None, refops.cumsum, Given(args=(x,), params={"axis": 1}), "numpy", "cpu").reference
    assert all(len(own._known) <= 8 for own in reference._own_and_wide(1)) and max(counts[24:]) <= max(counts[8:24])
