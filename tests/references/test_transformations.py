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

EVERY_OP = pytest.mark.parametrize("op", refops.OPS.values(), ids=refops.OPS)


def bound(op):
    params = op._declared.variants[0]
    function = lambda *xs: jax.tree.leaves(op(*xs, **params))[0]
    return function, small_arguments(op, params, np.random.default_rng(0))


@EVERY_OP
def test_keeps_its_dtype_under_strict_promotion(op):
    function, arrays = bound(op)
    floating = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        typed = [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]
        with jax.enable_x64(True), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            value = jax.eval_shape(function, *typed)
            assert value.dtype == (int if op.name.startswith("arg") else dtype)
            hessian = jax.eval_shape(jax.hessian(lambda *xs: function(*xs).astype(dtype).sum(), floating[0]), *typed)  # noqa: B023
            assert hessian.dtype == dtype


@pytest.mark.usefixtures("hasty_compilation")
@EVERY_OP
def test_vmap_agrees_with_a_loop_in_value_and_gradient(op):
    function, arrays = bound(op)
    other = small_arguments(op, op._declared.variants[0], np.random.default_rng(1))
    floating = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]
    both = jax.jit(jax.value_and_grad(lambda *xs: (function(*xs) * 1.0).sum(), floating))
    stacked = jax.vmap(both, -1)(*(np.stack(pair, -1) for pair in zip(arrays, other, strict=True)))
    for batched, single in zip(jax.tree.leaves(stacked), jax.tree.leaves(both(*other)), strict=True):
        np.testing.assert_allclose(np.asarray(batched)[1], single, rtol=1e-4, atol=1e-5)


def test_the_catalogue_is_exported_and_documented():
    assert len(refops.OPS) == 133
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


def test_broadcast_arguments_get_summed_gradients():
    gradients = jax.grad(lambda x, y: refops.hypot(x, y).sum(), (0, 1))(jnp.full((2, 1), 3.0), jnp.full(3, 4.0))
    np.testing.assert_allclose(gradients[0], [[1.8], [1.8]], rtol=1e-6)
    np.testing.assert_allclose(gradients[1], [1.6, 1.6, 1.6], rtol=1e-6)


X = np.ones((2, 3), "float32")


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
        (lambda: refops.attention(X, X, X, np.ones((2, 2))), "`mask` must be boolean"),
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
