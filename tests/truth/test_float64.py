"""The truth is float64, or the step that has none is refused by name."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import is_close, normal


def is_exact(found, due):
    return np.allclose(found, np.asarray(due.detach()), rtol=1e-12, atol=1e-13)


def passes_against_itself(function, *args):
    return checks.assert_matches(function, function, *args, order=0, cases=["example"]).ok


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_a_recurrent_layer(torch, kind):
    layer, x = getattr(torch.nn, kind)(16, 16, 2, bidirectional=True), torch.randn(6, 4, 16)
    assert is_exact(refops.oracle(layer)(x)[0], copy.deepcopy(layer).double()(x.double())[0])
    assert checks.verify(copy.deepcopy(layer), layer, x, cases=["example"]).ok


@pytest.mark.filterwarnings("ignore")
def test_flex_attention(torch):
    from torch.nn.attention.flex_attention import flex_attention

    q = torch.randn(1, 2, 16, 16)
    causal = lambda q: flex_attention(q, q, q, lambda score, b, h, i, j: torch.where(i >= j, score, -torch.inf))
    due = torch.nn.functional.scaled_dot_product_attention(*[q.double()] * 3, is_causal=True)
    assert is_exact(refops.oracle(causal)(q), due) and passes_against_itself(causal, q)


def test_scaled_and_grouped_products(torch):
    functional = torch.nn.functional
    a, scale, whole = torch.randn(32, 64).to(torch.float8_e4m3fn), torch.tensor(0.5), functional.ScalingType.TensorWise
    scaled = lambda a, s: functional.scaled_mm(a, a.T, s, whole, s, whole, output_dtype=torch.float32)
    assert is_exact(refops.oracle(scaled)(a, scale), a.double() @ a.double().T / 4)
    a, b, ends = torch.randn(8, 16).bfloat16(), torch.randn(2, 16, 16).bfloat16(), torch.tensor([3, 8]).int()
    due = torch.cat([a[:3].double() @ b[0].double(), a[3:].double() @ b[1].double()])
    assert is_exact(refops.oracle(lambda a, b: functional.grouped_mm(a, b, offs=ends))(a, b), due)


def test_a_sparse_constant(torch):
    dense, x = torch.randn(8, 8).relu(), torch.randn(8, 16)
    sparse = dense.to_sparse()
    assert is_exact(refops.oracle(lambda x: sparse @ x)(x), dense.double() @ x.double())
    assert not is_close(1.001 * dense @ x, lambda x: sparse @ x, x)


def test_a_pseudo_inverse_keeps_the_cut_off_of_its_own_dtype(torch):
    matrix = torch.tensor(normal(6, 2) @ normal(2, 6, seed=1))
    assert np.allclose(refops.oracle(torch.linalg.pinv)(matrix), torch.linalg.pinv(matrix), atol=1e-4)


@pytest.mark.parametrize("name", ["eigh", "svd"])
def test_vectors_have_the_signs_of_the_op_as_it_is_run(torch, name):
    x = torch.tensor(normal(40, 5, 5))
    decompose = lambda x: tuple(getattr(torch.linalg, name)(x + x.mT))
    assert is_close(decompose(x), decompose, x)


def test_e8m0_scales(torch):
    assert refops.dequantize(jnp.array([-3, 3], "float8_e4m3fn"), jnp.array([2], "float8_e8m0fnu")).tolist() == [-6, 6]
    elements = torch.tensor(50 * normal(8, 64)).to(torch.float8_e4m3fn)
    scales = (2.0 ** torch.randint(-3, 3, (8, 2))).to(torch.float8_e8m0fnu)
    right = lambda e, s: e.float() * s.float().repeat_interleave(32, -1)
    options = {"order": 0, "shapes": [(8, 64), (8, 2)]}
    checks.assert_matches(right, refops.dequantize, elements, scales, **options)
    assert not checks.verify(lambda e, s: right(e, s) * 1.01, refops.dequantize, elements, scales, **options).ok


def test_a_tensor_subclass(torch):
    from torch.testing._internal.two_tensor import TwoTensor

    w, x = torch.randn(64, 8), torch.randn(8, 64)
    both = TwoTensor(w, w.clone())
    model = lambda x: (x @ both).a
    assert checks.audit(model, x).ok and checks.compare(model, lambda x: x @ w, x, order=0).ok
    assert is_exact(refops.oracle(model)(x), x.double() @ w.double())
    assert is_close(x @ w, model, x) and not is_close(1.001 * x @ w, model, x)


def test_a_model_that_is_sharded_over_one_rank(torch):
    from torch.distributed import device_mesh, tensor

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        plain, mesh = torch.nn.Linear(8, 8), device_mesh.init_device_mesh("cpu", (1,))
        sharded = tensor.distribute_module(copy.deepcopy(plain), mesh)
        x = tensor.distribute_tensor(torch.randn(4, 8), mesh)
        assert checks.compare(sharded, plain, x).ok and checks.audit(sharded, x).ok
    finally:
        torch.distributed.destroy_process_group()


def test_a_step_that_has_no_float64_form_is_refused_by_name(torch):
    @torch.library.custom_op("tests::narrow_sum", mutates_args=())
    def narrow_sum(x: torch.Tensor) -> torch.Tensor:
        return x.float().sum(1).to(x.dtype)

    narrow_sum.register_fake(lambda x: x.new_empty(len(x)))
    x = torch.rand(8, 64)
    with pytest.raises(ValueError, match=r"tests\.narrow_sum"):
        checks.assert_close(x.sum(1), lambda x: narrow_sum(x), x)
    like = jax.ShapeDtypeStruct((8,), "float32")
    callback = lambda x: jax.pure_callback(lambda a: np.asarray(a).sum(1), like, x.astype("float32"))
    with pytest.raises(ValueError, match="pure_callback"):
        checks.assert_close(x.numpy().sum(1), callback, x.numpy())


def test_integer_primitives():
    x, i = jnp.array([[-11.6, 9.0]]), jnp.array([[96, 100]], "int8")
    assert passes_against_itself(lambda x, i: x + jax.lax.mul(i, i, out_dtype=jnp.int32), x, i)
    assert passes_against_itself(lambda x: x.astype(jnp.int4).astype("float32"), x)


def test_the_slices_of_a_padded_mean_have_their_own_weights(torch, monkeypatch):
    monkeypatch.setattr("checks.judge.slices.is_too_large", lambda expected: expected.largest > 2**18)
    loss = lambda z, t: torch.nn.functional.cross_entropy(z.flatten(0, 1), t.flatten())
    z, labels = torch.randn(2, 128, 4200), torch.randint(4200, (2, 128))
    labels[:, :40] = -100
    assert is_close(loss(z, labels), loss, z, labels) and not is_close(1.001 * loss(z, labels), loss, z, labels)


def test_a_layer_that_is_random_only_in_training(torch):
    x = torch.randn(8, 16)
    assert is_close(torch.nn.functional.leaky_relu(x, 11 / 48), torch.nn.RReLU().eval(), x)
    with pytest.raises(ValueError, match="random"):
        checks.assert_close(x, torch.nn.RReLU(), x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rows", [64, 200_000])
def test_a_scatter_has_the_tolerance_of_a_sum(torch, rows):
    x, groups = abs(normal(rows, 2)), np.arange(rows) % 2
    in_jax = lambda x: jax.ops.segment_sum(x, groups, 2)
    in_torch = lambda x: torch.zeros(2, 2).scatter(0, torch.tensor(groups)[:, None].expand(-1, 2), x, reduce="add")
    for function, own in ((in_jax, jnp.asarray(x)), (in_torch, torch.tensor(x))):
        assert is_close(function(own), function, own) and not is_close(1.002 * function(own), function, own)


def test_the_formula_of_fused_attention(torch):
    from torch.nn.attention.bias import causal_lower_right

    from checks.frameworks.torch import attention

    attend, q, k = torch.nn.functional.scaled_dot_product_attention, torch.randn(1, 2, 3, 8), torch.randn(1, 2, 7, 8)
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    formula, args = attention.as_formula(flash, (q, k, k, 0.0, True), {})
    assert torch.allclose(formula(*args)[0], attend(q, k, k, causal_lower_right(3, 7)), atol=1e-5)
    assert checks.audit(lambda k: attend(k, k, k, scale=0.0), k).ok
    lower_right = lambda q, k: attend(q, k, k, causal_lower_right(3, 7))
    assert checks.audit(lower_right, q, k).ok and checks.compare(lower_right, lower_right, q, k).ok
    assert passes_against_itself(lower_right, q, k)
    assert lower_right(q, k).shape == q.shape


@pytest.mark.parametrize("gain", [1, 1.001])
def test_a_zero_that_a_fused_op_gets_as_a_difference(torch, gain):
    image, grid = torch.tensor(normal(2, 3, 5, 20)), torch.tensor(2 * normal(2, 13, 10, 2, seed=1))
    sample = lambda x, grid: torch.nn.functional.grid_sample(x, grid, "bicubic", "border", False)
    kernel = lambda x, grid: sample(x, grid * gain + (grid * (1 - gain)).detach()) if gain != 1 else sample(x, grid)
    assert checks.verify(kernel, sample, image, grid, cases=["example"]).ok == (gain == 1)
