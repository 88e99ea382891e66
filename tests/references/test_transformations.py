"""Every reference behaves as an ordinary JAX function."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refops
from tests.references.small import small_arguments

CALLS = [
    pytest.param(op, params, id=op.name + "-lse" * bool(i))
    for op in refops.OPS.values()
    for i, params in enumerate(op._declared.variants)
    if i == 0 or params.get("return_lse")
]
EVERY_OP = pytest.mark.parametrize(("op", "params"), CALLS)


def total(outputs, dtype):
    """A real number that depends on every output."""
    parts = [part for y in jax.tree.leaves(outputs) for part in ((y.real, y.imag) if jnp.iscomplexobj(y) else (y,))]
    return sum(part.astype(dtype).sum() for part in parts)


def due_dtype(op, position, dtype):
    working = "float64" if dtype == "float64" else "float32"
    if op.name.startswith("arg") or op.name.startswith("topk") and position == 1:
        return "int"
    if op.name in ("fft", "ifft", "rfft"):
        return np.result_type(working, "complex64")
    if op.name == "quantize" and position == 0:
        return "float8_e4m3fn"
    return working if position in op._declared.outputs.own_dtype else dtype


@EVERY_OP
def test_keeps_its_dtype_under_strict_promotion(op, params):
    function, arrays = functools.partial(op, **params), small_arguments(op, params, np.random.default_rng(0))
    args = list(op._declared.inputs.args.values())
    first = next(i for i, arg in enumerate(args) if arg.floating and not arg.dtype)
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        typed = [x.astype(arg.dtype or dtype) if arg.floating else x for x, arg in zip(arrays, args, strict=True)]
        with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            for position, y in enumerate(jax.tree.leaves(jax.eval_shape(function, *typed))):
                assert y.dtype == due_dtype(op, position, dtype)
            hessian = jax.eval_shape(jax.hessian(lambda *xs: total(function(*xs), dtype), first), *typed)  # noqa: B023
            assert hessian.dtype == dtype


@pytest.mark.usefixtures("hasty_compilation")
@EVERY_OP
def test_vmap_agrees_with_a_loop_in_value_and_gradient(op, params):
    arrays, other = (small_arguments(op, params, np.random.default_rng(seed)) for seed in (0, 1))
    floating = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    both = jax.jit(jax.value_and_grad(lambda *xs: total(op(*xs, **params), "float32"), floating))
    stacked = jax.vmap(both, -1)(*(np.stack(pair, -1) for pair in zip(arrays, other, strict=True)))
    for batched, single in zip(jax.tree.leaves(stacked), jax.tree.leaves(both(*other)), strict=True):
        np.testing.assert_allclose(np.asarray(batched)[1], single, rtol=1e-4, atol=1e-5, equal_nan=op is refops.pow)


def test_the_catalogue_is_exported_and_documented():
    assert len(refops.OPS) == 171
    assert set(refops.__all__) == {*refops.OPS, "OPS", "Op", "oracle"}, "add the op to refops/__init__.py"
    for name, op in refops.OPS.items():
        assert getattr(refops, name) is op is pickle.loads(pickle.dumps(op))
        assert op.__doc__ and op._declared.points


def test_importing_changes_nothing_and_starts_no_backend():
    script = (
        "import sys, jax; before = dict(jax.config.values); import refops; from jax._src import xla_bridge\n"
        "assert before == {k: jax.config.values[k] for k in before} and not xla_bridge.backends_are_initialized()\n"
        "assert not {'checks', 'chex', 'rich', 'torch'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_parameters_can_be_static_under_jit():
    assert jax.jit(refops.sum, static_argnames="axis")(jnp.ones((2, 3)), axis=1).tolist() == [3, 3]
    assert refops.sum([[1, 2]], axis=[np.int64(0), 1]) == 3


def test_python_scalars_take_the_dtype_of_the_array():
    assert refops.pow(jnp.ones(2, "bfloat16"), 2).dtype == "bfloat16"
    assert refops.multiply(2.5, jnp.ones(2, "float16")).dtype == "float16"
    assert refops.sqrt(4) == 2


def test_python_scalars_and_numpy_arrays_are_taken_with_jit_off():
    with jax.disable_jit():
        assert refops.divide(jnp.ones(2, "bfloat16"), 2.0).dtype == "bfloat16"
        assert refops.cumsum(np.ones(3)).tolist() == [1, 2, 3] and refops.cumsum(np.ones(3)).dtype == "float32"


def test_broadcast_arguments_get_summed_gradients():
    gradients = jax.grad(lambda x, y: refops.hypot(x, y).sum(), (0, 1))(jnp.full((2, 1), 3.0), jnp.full(3, 4.0))
    np.testing.assert_allclose(gradients[0], [[1.8], [1.8]], rtol=1e-6)
    np.testing.assert_allclose(gradients[1], [1.6, 1.6, 1.6], rtol=1e-6)


X = np.ones((2, 3), "float32")
HEADS, STEPS = np.ones((2, 3, 4), "float32"), np.ones((1, 2, 3, 4), "float32")
GATES, PAIR = STEPS[..., 0], np.array([0, 2])


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: refops.add(X, np.ones(2)), "add: the shapes of `x` .* and `y`"),
        (lambda: refops.relu(1j), "`x` must be real"),
        (lambda: refops.relu("one"), "`x` must be an array"),
        (lambda: refops.sum(X, axis=2), "`axis` is 2"),
        (lambda: refops.sum(X, dim=0), r"'dim'.*sum\(x, \*, axis=None"),
        (lambda: refops.max(X[:0]), "`x` has shape"),
        (lambda: refops.gelu(X, approximate="tanh"), "`approximate` must be True or False"),
        (lambda: refops.clip(X, min=2, max=1), "`min`"),
        (lambda: jax.jit(refops.clip)(X, min=0.0), "`min` is static"),
        (lambda: refops.layer_norm(X, np.ones(2)), r"`weight` must have shape \(3,\)"),
        (lambda: refops.group_norm(X, num_groups=2), "`num_groups`"),
        (lambda: refops.cross_entropy(X, np.ones(2)), "`labels` must hold integers"),
        (lambda: refops.mse_loss(X, X, reduction="avg"), "`reduction` must be one of"),
        (lambda: refops.matmul(X, X), "`a` .* and `b`"),
        (lambda: refops.conv1d(X[None], X[None], stride=0), "`stride`"),
        (lambda: refops.max_pool1d(X[None]), "kernel"),
        (lambda: refops.attention(X, X, X, np.ones((2, 2), int)), "`mask` must be boolean or floating"),
        (lambda: refops.attention(X, X, X, np.ones((2, 3))), "`mask`"),
        (lambda: refops.attention(X, X, X, window=3), "`window`"),
        (lambda: refops.attention(X, X, X, window=(-2, 0)), "`window`"),
        (lambda: refops.attention(X, X, X, align="left"), "`align` must be one of"),
        (lambda: refops.attention(X, X, X, softcap=-1.0), "`softcap`"),
        (lambda: refops.varlen_attention(X, X, X, PAIR), "`q`"),
        (lambda: refops.varlen_attention(HEADS, HEADS, HEADS, PAIR * 1.0), "`q_offsets` must hold integers"),
        (lambda: refops.varlen_attention(HEADS[:1], HEADS, HEADS, PAIR), "`k_offsets` is needed"),
        (lambda: refops.varlen_attention(HEADS, HEADS, HEADS, PAIR, PAIR[:1]), "`k_offsets`"),
        (lambda: refops.varlen_attention(HEADS, HEADS[:, :2], HEADS[:, :2], PAIR), "heads of `k`"),
        (lambda: refops.varlen_attention(HEADS[:, :1], HEADS, HEADS, PAIR), "heads of `k`"),
        (lambda: refops.paged_attention(HEADS, HEADS, HEADS, PAIR[:, None], PAIR), "`k_pages`"),
        (lambda: refops.paged_attention(HEADS, STEPS, STEPS, PAIR, PAIR), "`table`"),
        (lambda: refops.paged_attention(HEADS[:, :1], STEPS, STEPS, PAIR[:, None], PAIR), "heads of `k"),
        (lambda: refops.rope(X), "`x` must be"),
        (lambda: refops.apply_rope(HEADS, X.T, X), "`cos` .* and `sin`"),
        (lambda: refops.apply_rope(HEADS, X[0], X[0]), "`cos`"),
        (lambda: refops.gated_linear_attention(STEPS, STEPS, STEPS, X), "`g` must have shape"),
        (lambda: refops.gated_linear_attention(STEPS, STEPS, STEPS, GATES, STEPS), "`state` must have shape"),
        (lambda: refops.gated_delta_rule(STEPS, STEPS, STEPS, GATES, STEPS), "`beta` must have shape"),
        (lambda: refops.selective_scan(STEPS, GATES, X, STEPS, STEPS), "`a` must have shape"),
        (lambda: refops.selective_scan(STEPS, X, X[0], STEPS, STEPS), "`delta` must have shape"),
        (lambda: refops.causal_conv1d(HEADS, X), "`weight`"),
        (lambda: refops.causal_conv1d(X[None], X.T, activation="relu"), "`activation` must be one of"),
        (lambda: refops.grouped_matmul(X, HEADS, PAIR[:1]), "`sizes`"),
        (lambda: refops.topk_routing(X, k=4), "`k`"),
        (lambda: refops.topk_routing(X, score="tanh"), "`score` must be one of"),
        (lambda: refops.round_to(X, format="float8"), "`format` must be one of"),
        (lambda: refops.quantize(X, scheme="fp4"), "`scheme` must be one of"),
        (lambda: refops.quantize(X, scheme="fp8", block=3), "`block`"),
        (lambda: refops.quantize(X, scheme="fp8", scale_rule="round"), "`scale_rule` must be one of"),
        (lambda: refops.quantize(X, scheme="int8", format="float8_e5m2"), "`format` must be one of"),
        (lambda: refops.quantize(X, scheme="fp8", min_scale=-1.0), "`min_scale`"),
        (lambda: refops.dequantize(X, np.ones(4)), "`scales`"),
        (lambda: refops.scaled_matmul(X, X.T, 1.0, X), "`b_scales`"),
        (lambda: refops.add_rms_norm(X, X.T), "`residual`"),
        (lambda: refops.batch_norm_update(X, X[0], X), "`running_var`"),
        (lambda: refops.linear_cross_entropy(X, X.T, PAIR), "`weight`"),
        (lambda: refops.cross_entropy(X, PAIR, softcap=-1.0), "`softcap`"),
        (lambda: refops.adam_step(X, X, X, X, step=0), "`step`"),
        (lambda: refops.adam_step(X, X, X, X, betas=(0.9, 1)), "`betas`"),
        (lambda: refops.dropout(X, p=1.5), "`p`"),
        (lambda: refops.dropout(X, X), "`keep` must be boolean"),
        (lambda: refops.dropout(X, seed=0.5), "`seed`"),
        (lambda: refops.conv3d(STEPS, STEPS), "`x` must be"),
        (lambda: refops.conv_transpose1d(HEADS, HEADS), "`w`"),
        (lambda: refops.adaptive_avg_pool2d(STEPS, size=0), "`size`"),
        (lambda: refops.cholesky(X), "`a` must be"),
        (lambda: refops.solve(np.eye(3), X), "`b`"),
        (lambda: refops.svd(X[0]), "`a` must be"),
        (lambda: refops.fft(X, n=0), "`n`"),
        (lambda: refops.ifft(X, norm="unitary"), "`norm` must be one of"),
        (lambda: refops.rfft(X * 1j), "`x` must be real"),
        (lambda: refops.irfft(X, axis=2), "`axis` is 2"),
        (lambda: refops.fft(X, n=4, axis=2), "`axis` is 2"),
        (lambda: refops.topk(X, k=4), "`k`"),
    ],
)
def test_errors_name_the_argument(call, named):
    with pytest.raises((TypeError, ValueError), match=named):
        call()


class TestOracle:
    def test_widens_subnormals_exactly_and_returns_numpy(self):
        tiny = np.float32(2.0**-149)
        result = refops.oracle(jax.jit(lambda tree: {"y": tree["x"][0] * 2}))({"x": [jnp.asarray(tiny)]})
        assert isinstance(result["y"], np.ndarray) and result["y"] == 2.0**-148

    def test_gradients_are_float64_and_the_configuration_is_untouched(self):
        assert refops.oracle(jax.grad(refops.log))(3.0) == 1 / 3
        assert refops.oracle(jax.grad(refops.hypot))(0.0, 0.0) == 0
        assert not jax.config.jax_enable_x64

    def test_takes_pytorch_tensors(self):
        torch = pytest.importorskip("torch")
        x = torch.tensor([1.5, 2.0**-130], dtype=torch.bfloat16, requires_grad=True)
        assert refops.oracle(functools.partial(refops.sum, axis=()))(x).tolist() == [1.5, 2.0**-130]

    def test_refuses_to_be_traced(self):
        with pytest.raises(TypeError, match="inside"):
            jax.grad(refops.oracle(refops.exp))(1.0)


@pytest.mark.parametrize("op", [refops.gated_linear_attention, refops.gated_delta_rule, refops.selective_scan])
def test_a_recurrence_stays_one_loop_in_value_and_gradient(op):
    arrays = small_arguments(op, {}, np.random.default_rng(0))
    text = lambda function: str(jax.make_jaxpr(function)(*arrays))
    assert text(op).count(" scan[") == 1
    assert "reverse=True" in text(jax.grad(lambda *xs: total(op(*xs), "float32")))
