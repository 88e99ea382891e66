"""The model of rounding: what it allows, and what it does not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.core.case import Case
from checks.core.formats import Precision
from checks.core.words import Quantity
from checks.frameworks.backend import HOST
from checks.frameworks.jax.backend import Device
from checks.frameworks.subjects import model_of
from checks.truth.draws import Nudges, Rules
from checks.truth.eager import EagerReference
from checks.truth.expected import Expected
from checks.truth.noise import PERIOD, noise_for
from checks.truth.reference import JaxReference, OwnReference
from tests.helpers import normal, with_gradient


def test_a_plain_float32_loop_passes_and_a_bfloat16_one_does_not():
    loop = lambda dtype: lambda x: np.cumsum(x.astype(dtype), -1, dtype=dtype)[:, -1].astype(x.dtype)
    options = {"framework": "numpy", "params": {"axis": -1}, "cases": ["random", "long"]}
    assert all(checks.verify(loop("float32"), refops.sum, seed=seed, **options).ok for seed in range(3))
    (finding,) = checks.verify(
        loop(jnp.bfloat16), refops.sum, dtypes="bfloat16", **options | {"cases": ["long"]}
    ).failures
    assert "accumulator" in finding.cause


@pytest.mark.parametrize("seed", range(8))
def test_a_plain_loop_is_sound_when_its_partial_sums_dwarf_the_total(seed):
    rng = np.random.default_rng(seed)
    x = np.float32(np.linspace(-6, 6, 4099) + rng.normal(size=(4, 4099)))
    w = np.float32(rng.normal(size=(4099, 2)) - 5)
    checks.assert_close(np.cumsum(x[:, :, None] * w, 1)[:, -1], refops.matmul, x, w)
    with pytest.raises(AssertionError):
        checks.assert_close(np.float32(np.cumsum(np.float16(x), 1)[:, -1]), refops.sum, x, params={"axis": -1})


def test_a_near_kink_inside_a_composition_may_go_either_way():
    reference = lambda x, w: refops.relu(refops.matmul(x, w))
    x, w = np.ones((64, 32), jnp.bfloat16), np.ones((32, 48), jnp.bfloat16)
    in_halves = lambda x, w: jax.nn.relu(x[:, :16] @ w[:16] + x[:, 16:] @ w[16:])
    for seed in range(3):
        report = checks.verify(in_halves, reference, x, w, cases=["random"], seed=seed)
        # In rising rows the two halves cancel, and rounding each to bfloat16 costs a tenth of the result.
        assert {result.case for result in report.results if result.verdict == "fail"} == {"random.rising"}
    two_percent = with_gradient(in_halves, lambda x, w, g: jax.vjp(in_halves, x, w)[1]((1.02 * g).astype(g.dtype)))
    assert not checks.verify(two_percent, reference, x, w, cases=["random"], skip=["random.rising"], seed=1).ok


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (refops.layer_norm, [(40, 1000)]),
        (refops.matmul, [(8, 700), (700, 4)]),
        (refops.gelu, [(500,)]),
        (refops.attention, [(1, 1, 8, 4)] * 3),
        (lambda x: jnp.floor(3 * x) + jnp.where(x * x > 1, x, 0), [(8, 64)]),
    ],
)
def test_host_and_device_give_the_same_wobble(function, shapes):
    arrays, device = tuple(normal(*shape, seed=i) for i, shape in enumerate(shapes)), Device("cpu")
    reference = JaxReference(function)
    on_host = Expected(reference, Case("given", arrays), backend=HOST)
    on_device = Expected(reference, Case("given", tuple(map(device.put, arrays))), backend=device)
    assert on_host.wobble[0].any()
    np.testing.assert_allclose(np.asarray(on_device.wobble[0]), on_host.wobble[0], rtol=1e-5)


def test_the_wobble_does_not_depend_on_how_the_draws_are_grouped(monkeypatch):
    wobble = lambda: Expected(JaxReference(lambda x: jnp.round(x @ x)), Case("given", (x,))).wobble[0]
    x = normal(32, 32).astype(jnp.bfloat16)
    together = wobble()
    monkeypatch.setattr("checks.truth.expected._STACK_BUDGET", 0)
    assert together.any() and np.array_equal(wobble(), together)


def test_an_elementwise_wobble_does_not_depend_on_the_position():
    (wobble,) = Expected(JaxReference(refops.gelu), Case("given", (np.full(40_000, -1.5, "f"),))).wobble
    assert wobble[0] > 0 and np.ptp(wobble) == 0


def test_jax_and_pytorch_steps_get_the_same_truth_and_wobble(torch):
    x, w = normal(16, 300), normal(300, 8, seed=1)
    models = [
        model_of(lambda x, w: jnp.exp(x @ w / 9).sum(0), (x, w)),
        model_of(lambda x, w: torch.exp(x @ w / 9).sum(0), (torch.from_numpy(x), torch.from_numpy(w))),
    ]
    ours, theirs = (Expected(OwnReference(model), Case("given", (x, w))) for model in models)
    np.testing.assert_allclose(theirs.truth[0], ours.truth[0], rtol=1e-13)
    np.testing.assert_allclose(theirs.wobble[0], ours.wobble[0], rtol=1e-6)


def test_pytorch_steps_are_followed_through_views_and_writes(torch):
    def function(x):
        y = x.t().clone()
        y[1::2] *= 3
        y[0, :2].exp_()
        z = torch.view_as_complex(y.contiguous().reshape(-1, 2)).conj()
        return y.flatten()[3:], z.imag.relu(), torch.nn.functional.layer_norm(y, (4,))

    x = torch.from_numpy(normal(4, 6))
    expected = Expected(OwnReference(model_of(function, (x,))), Case("given", (x.numpy(),)))
    for ours, theirs, wobble in zip(expected.truth, function(x.double()), expected.wobble, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-13)
        assert 0 < wobble.max() < 1e-4


def test_pytorch_steps_whose_shapes_follow_the_values_or_the_mode(torch):
    lstm = torch.nn.LSTM(4, 3)

    def function(x):
        y = 3 * x
        return y[y > 3].sum(), lstm(x)[0]

    x = np.float32([[1, 1 + 2**-23, 2, 0]])
    with model_of(function, (torch.from_numpy(x),)) as model:
        expected = Expected(OwnReference(model), Case("given", (x,)))
        assert expected.truth[0] == pytest.approx(9) and all(wobble.max() > 0 for wobble in expected.wobble)


@pytest.mark.parametrize("shape", [(1, 3, 40_000), (9, 2, PERIOD), (9, 70_001)])
def test_a_long_array_gets_the_same_noise_in_one_pass(shape):
    stack, noise = normal(*shape).astype(float), noise_for(Precision.of([normal(1)], [], None))
    written_out = stack * (1 + 1e-3 * noise.by_position(HOST, 777, shape[1:]))
    assert np.array_equal(noise.scaled_by_position(HOST, 777, stack, 1e-3, np.empty_like(written_out)), written_out)


@pytest.mark.parametrize("rows", [4, 1100], ids=["short", "long"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_hosts_shortcuts_give_the_draws_of_a_gpus_steps(torch, monkeypatch, dtype, rows):
    from checks.frameworks.torch.backend import TorchBackend

    def norm(x, w):
        wide = x.float()
        return ((wide - wide.mean(0)).mT.sin().mT * w.float() + wide * wide.sum(-1, keepdim=True)).to(x.dtype)

    def departures():
        x, w = normal(rows, 64).astype(dtype), normal(64, seed=1).astype(dtype)
        reference = EagerReference(norm, {}, None, "cpu", elementwise=False)
        return Expected(reference, Case("given", (x, w), (x[::-1],)), Quantity.GRAD).departures

    in_numpy = departures()
    monkeypatch.setattr(TorchBackend, "is_in_host_memory", False)
    monkeypatch.setattr("checks.truth.draws._AT_ONCE", 50_000)
    for ours, theirs in zip(in_numpy, departures(), strict=True):
        assert ours.any() and np.array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_result_is_moved_in_place_only_if_it_has_memory_of_its_own(dtype):
    precision = Precision.of([normal(1).astype(dtype)], [], None)
    noise = noise_for(precision)
    operand = normal(len(noise.u), 2, PERIOD).astype(float)
    before, made = operand.copy(), operand.copy()
    moved = lambda y: Nudges(HOST, Rules(precision), noise).results([y], precision.eps, [operand])[0]
    of_a_view = moved(operand.view())
    assert np.array_equal(operand, before) and not np.array_equal(of_a_view, before)
    assert moved(made) is made and np.array_equal(made, of_a_view)


def test_the_gradient_of_many_scores_may_be_subnormal_in_float16_but_not_flushed():
    weighed = lambda scores, v: (jax.nn.softmax(scores) @ v.astype("float32")).astype(v.dtype)
    scores = lambda q, k: q.astype("float32") @ k.astype("float32").T / 4
    reference = lambda q, k, v: weighed(scores(q, k), v)

    def kernel(stored):
        def gradient(q, k, v, g):
            weights, wide = jax.nn.softmax(scores(q, k)), g.astype("float32")
            slopes = wide @ v.astype("float32").T - (wide * reference(q, k, v)).sum(-1, keepdims=True)
            of_scores = stored(weights * slopes / 4).astype("float16").astype("float32")
            return *jax.vjp(scores, q, k)[1](4 * of_scores), (weights.T @ wide).astype(v.dtype)

        return with_gradient(reference, gradient)

    examples = [jnp.ones((n, 16), "float16") for n in (16, 16_381, 16_381)]
    options = {"cases": "one_sign.positive", "shapes": [x.shape for x in examples]}
    assert not checks.verify(kernel(lambda x: x), reference, *examples, **options).failures
    assert checks.verify(kernel(lambda x: jnp.where(abs(x) < 2**-18, 0, x)), reference, *examples, **options).failures


def test_a_nan_that_meets_only_zeros_of_a_matrix_need_not_be_read():
    reference = lambda x: x @ jnp.eye(x.shape[1])[:, ::2]
    run = lambda kernel: checks.verify(kernel, reference, jnp.ones((8, 16)), cases="nan", order=0, shapes=(8, 16))
    assert run(lambda x: x[:, ::2]).ok and not run(lambda x: jnp.nan_to_num(x[:, ::2])).ok


def test_a_cast_of_half_arguments_to_float32_rounds_nothing_in_either_framework(torch):
    a, b = normal(16, 64).astype(jnp.bfloat16), normal(64, 16, seed=1).astype(jnp.bfloat16)
    in_jax = JaxReference(lambda a, b: (a.astype("float32") @ b.astype("float32")).astype(a.dtype))
    tensors = tuple(torch.from_numpy(np.float32(x)).bfloat16() for x in (a, b))
    in_torch = OwnReference(model_of(lambda a, b: (a.float() @ b.float()).to(a.dtype), tensors))
    for reference in (in_jax, in_torch):
        expected = Expected(reference, Case("given", (a, b)))
        assert (expected.wobble[0] < 2**-5 * abs(expected.truth[0]) + 1e-3).all()
