"""In a half type, errors that no single element shows; and the judge's own power."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import half, is_close, kinds, normal, with_gradient

BF16 = jnp.bfloat16


def arguments(op, rows):
    if op is refops.attention:
        return [half(1, 2, min(rows, 512), 64, seed=seed) for seed in range(3)]
    if op is refops.cross_entropy:
        return [3 * half(rows, 64), np.arange(rows) % 64]
    if op is refops.matmul:
        return [half(rows, 256), half(256, 64, seed=1)]
    return [half(rows, 128)]


def truncated(y):
    return (y.astype("float32").view("uint32") & np.uint32(0xFFFF0000)).view("float32").astype(BF16)


OPS = [
    refops.rms_norm,
    refops.layer_norm,
    refops.softmax,
    refops.gelu,
    refops.cross_entropy,
    refops.matmul,
    refops.attention,
]


@pytest.mark.parametrize("rows", [256, 2048])
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_one_percent_fails_and_a_truncating_store_is_seen(op, rows):
    given = arguments(op, rows)
    truth = refops.oracle(op)(*given)
    report = checks.assert_close(truth.astype(BF16), op, *given, strict=True)
    assert report.coverage.sensitivity < 0.01
    assert not is_close((truth * (1 + report.coverage.sensitivity * 1.05)).astype(BF16), op, *given)
    with pytest.raises(AssertionError, match=r"On average (1|0\.9\d|1\.\d)% too small"):
        checks.assert_close((truth * 0.99).astype(BF16), op, *given)
    if rows > 256:
        assert "biased" in kinds(checks.assert_close(truncated(truth), op, *given).notes)


def test_host_and_device_see_the_same_patterns(judged_on):
    x = half(256, 512)
    truth = refops.oracle(refops.rms_norm)(x)
    noise = np.random.default_rng(1).uniform(-0.03, 0.03, truth.shape)
    one_row = np.where(np.arange(256) == 77, 0.05, 0)[:, None]
    assert is_close(truth.astype(BF16), refops.rms_norm, x)
    for error, words in (
        (0.01, "On average 1% too large"),
        (noise, r"Off by 1\.\d% overall"),
        (one_row, "A whole row"),
    ):
        with pytest.raises(AssertionError, match=words):
            checks.assert_close((truth * (1 + error)).astype(BF16), refops.rms_norm, x)


@pytest.mark.parametrize("length", [3, 257, 4099])
def test_equal_numbers_may_all_round_one_way(length):
    x = jnp.ones((64, length), BF16) * 0.3
    powers = jnp.exp(x)
    assert is_close(powers / powers.astype("float32").sum(-1, keepdims=True).astype(BF16), refops.softmax, x)


def test_a_constant_may_be_rounded_to_the_dtype_and_no_further():
    x, factor = half(256, 256), 1 + 2.0**-8 * 0.99  # as far from a bfloat16 as a constant can be
    thrice = lambda x: x * factor * factor * factor
    assert is_close(x, thrice, x) and not is_close((x.astype("f") * 0.99).astype(BF16), thrice, x)


@pytest.mark.full_effort
def test_one_loss_is_pooled_over_many_calls():
    def run(gain):
        kernel = lambda x, labels: (gain * refops.cross_entropy(x.astype("f"), labels, reduction="mean")).astype(BF16)
        options = {"params": {"reduction": "mean"}, "dtypes": "bfloat16", "order": 0}
        return checks.verify(kernel, refops.cross_entropy, cases=["pooled"], **options)

    assert run(1).ok and "calls: On average" in run(1.01).failures[0].message


@pytest.mark.parametrize("sharpness", [2, 4, 5])
def test_zeros_do_not_pass_for_sharp_attention(sharpness):
    q, k, v = (half(1, 2, 256, 64, seed=seed) for seed in range(3))
    given = q * BF16(sharpness), k * BF16(sharpness), v
    truth = refops.oracle(refops.attention)(*given)
    q, k, v = map(jnp.asarray, given)
    assert is_close(truth.astype(BF16), refops.attention, *given)
    assert is_close(refops.softmax(q @ k.mT / 8) @ v, refops.attention, *given)
    assert not any(is_close((share * truth).astype(BF16), refops.attention, *given) for share in (0, 0.5))


@pytest.mark.parametrize("rows", [8, 4096])
def test_one_uncertain_row_excuses_no_other(rows):
    x = np.array(half(rows, 64))
    x[0] = 300 + 2 * x[0].astype("f")
    y = refops.oracle(refops.layer_norm)(x).astype(BF16)
    assert is_close(y, refops.layer_norm, x)
    y[5, np.abs(y[5]).argmax()] *= np.array(0.5, BF16)
    assert not is_close(y, refops.layer_norm, x)


def test_a_run_in_which_zeros_would_always_pass_is_not_ok():
    swamped = lambda x: (x * 1e-3 + 100) - 100
    report = checks.verify(
        jnp.zeros_like,
        swamped,
        half(4, 8),
        shapes=(4, 8),
        skip=["large", "large_mean", "constant", "one_sign", "tiny_variance", "nan"],
        order=0,
    )
    assert not report.ok and "could not be judged" in str(report)
    assert checks.verify(jnp.zeros_like, lambda x: 0 * x, half(4, 8), cases=["random"], order=0).ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [4, 2048])
def test_a_structural_zero_has_a_floor_and_a_masked_one_has_none(dtype, rows):
    first = np.arange(rows)[:, None] == 0
    eps = float(jnp.finfo(dtype).eps)

    def passes(reference, noise):
        kernel = with_gradient(reference, lambda x, g: (jnp.where(first, noise, g).astype(dtype),))
        return checks.verify(
            kernel, reference, jnp.asarray(normal(rows, 8), dtype), shapes=(rows, 8), cases=["random"]
        ).ok

    masked = lambda x: jnp.where(first, 0, x)
    multiplied = lambda x: x * (~first).astype(dtype)
    assert passes(multiplied, eps) and not passes(multiplied, 64 * eps)
    assert passes(masked, 0) and not passes(masked, eps)


def test_a_steep_smooth_gradient_is_no_kink():
    reference = lambda x: jnp.sin(x) + 0 * x.sum()
    kernel = with_gradient(reference, lambda x, g: ((g * jnp.cos(x.astype("f") * 1.004)).astype(BF16),))
    assert not checks.verify(kernel, reference, 60 + 10 * half(8, 64), cases=["example"]).ok


@pytest.mark.parametrize("length", [1, 200])
def test_a_gate_of_a_recurrence_may_be_differentiated_in_the_parallel_form(length):
    def recurrence(v, gate):
        step = lambda state, now: (state := state * jax.nn.sigmoid(now[1]) + now[0], state)
        return jax.lax.scan(step, jnp.zeros_like(v[0]), (v, gate))[1]

    def passes(gain):
        def gradients(*arrays):
            v, gate, g = (x.astype("float32") for x in arrays)
            y, pull = jax.vjp(recurrence, v, gate)
            dv = pull(g)[0]
            d_log_gate = jnp.cumsum((y * g * 3 - 3 * v * dv)[::-1], 0)[::-1] / 3
            return dv.astype(BF16), (gain * d_log_gate * jax.nn.sigmoid(-gate)).astype(BF16)

        kernel, given = with_gradient(recurrence, gradients), [jnp.asarray(half(length, 8, seed=n)) for n in range(2)]
        return checks.verify(kernel, recurrence, *given, shapes=(length, 8), cases=["example", "large.300"]).ok

    assert passes(1) and passes(1.03) == (length == 1)


@pytest.mark.parametrize("slip", [0, 1e-4])
def test_the_only_gate_of_a_scan_of_one_step_may_get_the_noise_of_float32_and_no_more(slip):
    def recurrence(q, k, v, gate):
        def step(state, now):
            q, k, v, gate = now
            state = state * jnp.exp(gate) + k[:, None] * v
            return state, (q[:, None] * state).sum(0)

        return jax.lax.scan(step, jnp.zeros((q.shape[1], v.shape[1]), q.dtype), (q, k, v, gate))[1]

    def gradients(*arrays):
        q, k, v, gate, g = (x.astype("float32") for x in arrays)
        dq, dk, dv, _ = jax.vjp(recurrence, q, k, v, gate)[1](g)
        return [x.astype(BF16) for x in (dq, dk, dv, (q * dq - (1 + slip) * k * dk).sum(1) + 1e-8)]

    given = [jnp.asarray(half(*shape, seed=n)) for n, shape in enumerate([(1, 16), (1, 16), (1, 32), (1,)])]
    report = checks.verify(with_gradient(recurrence, gradients), recurrence, *given, cases=["example"])
    assert report.ok == (slip == 0), str(report)


@pytest.mark.parametrize("rows", [16, 4096])
def test_a_noisy_row_is_found_beside_one_that_drowns_in_its_noise(rows):
    x = np.array(half(rows, 256))
    x[0] = 300 + 2 * x[0].astype("f")
    truth = refops.oracle(refops.layer_norm)(x)
    assert is_close(refops.layer_norm(jnp.asarray(x)), refops.layer_norm, x)
    truth[5] *= 1 + 0.04 * np.sign(normal(256, seed=3))
    assert not is_close(truth.astype(BF16), refops.layer_norm, x)


def test_a_truncated_gradient_is_seen_in_few_long_rows():
    def gradients(x, g):
        wide = jax.vjp(refops.layer_norm, x.astype("float32"))[1](g.astype("float32"))[0]
        return (truncated(wide),)

    kernel = with_gradient(refops.layer_norm, gradients)
    report = checks.verify(lambda x: kernel(x), refops.layer_norm, half(64, 4096), cases=["example"])
    assert report.ok and [(note.quantity, note.kind) for note in report.notes] == [("grad", "biased")]


@pytest.mark.parametrize(("device", "rows"), [("cpu", 2**13), pytest.param("gpu", 2**18, marks=pytest.mark.gpu)])
def test_a_wrong_factor_before_a_softmax_shows_in_a_result_that_stays_on_its_device(device, rows):
    x = jax.device_put(half(rows, 256), jax.devices(device)[0])
    reference = lambda x: jax.nn.softmax((x - x.mean(-1, keepdims=True)) * 0.3)

    def kernel(factor):
        scores = (x - x.mean(-1, keepdims=True)).astype("float32") * 0.3 * factor
        return jax.nn.softmax(scores.astype(BF16))

    assert is_close(kernel(1), reference, x)
    with pytest.raises(AssertionError, match="as if the argument of a softmax"):
        checks.assert_close(kernel(1.02), reference, x)
