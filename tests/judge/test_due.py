"""What is due is judged, or the run is not OK. An allowance covers only what its reason reaches."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import hijax
from jax.sharding import Mesh, PartitionSpec

import checks
import refops
from tests.helpers import is_close, normal, with_gradient
from tests.quality.both import InTorch, in_both, is_ok

X = jnp.linspace(0.1, 2, 8)


def sine(factor):
    return with_gradient(jnp.sin, lambda x, g: (factor * g * jnp.cos(x),))


@in_both
@pytest.mark.parametrize("rows", [8, 20_000])
def test_a_nan_excuses_only_what_it_could_leak_into(own, rows):
    xp, values = own.xp, normal(rows, 64)
    leaky = lambda x: xp.where(x > 0, x, 0.1 * x)
    values[0, 0] = np.nan
    x = own.array(values, "float32")
    assert is_close(leaky(x), leaky, x) and not is_close(x * xp.nan, leaky, x)
    total = lambda x, kept: xp.where(kept, x, 0).sum(-1)
    kept = ~xp.isnan(x)
    assert is_close(total(x, kept), total, x, kept) and not is_close(
        (x * own.cast(kept, "float32")).sum(-1), total, x, kept
    )


@in_both
def test_a_nan_that_the_function_is_there_to_remove(own):
    clean, x = lambda x: own.xp.where(own.xp.isnan(x), 0, x), own.array(normal(8, 64), "float32")
    assert checks.verify(clean, clean, x, cases=["nan"]).ok
    assert not checks.verify(lambda x: x * 1, clean, x, cases=["nan"]).ok


def test_a_gradient_that_zeros_would_pass_for_is_not_judged(torch):
    torch.manual_seed(0)
    x, w = ((0.5 + torch.rand(rows, 2**14)).bfloat16() for rows in (1, 16))
    loss = lambda x, w: torch.nn.functional.cross_entropy(x @ w.T, torch.tensor([9]))
    report = checks.verify(lambda x, w: loss(x, w.detach() + 0 * w), loss, x, w, cases=["example"])
    assert not report.ok and not report.failures and "The gradient of w could not be judged" in str(report)


def test_a_gradient_whose_truth_is_zero_is_judged():
    shifted = lambda x, shift: jax.nn.softmax(x + shift[:, None])
    assert checks.verify(shifted, shifted, normal(32, 64), normal(32), cases=["example"], framework="jax").ok


def test_a_crash_that_is_raised_again_is_no_refusal():
    def wrapped(x):
        try:
            return np.tanh(x.reshape(len(x), 64))
        except ValueError as error:
            raise RuntimeError("the kernel failed") from error

    def looked_up(x):
        try:
            return {64: np.tanh}[x.shape[1]](x)
        except KeyError:
            raise ValueError("only rows of 64") from None

    options = {"cases": ["example", "ragged"], "framework": "numpy"}
    assert not checks.verify(wrapped, lambda x: jnp.tanh(x), normal(8, 64), **options).ok
    assert checks.verify(looked_up, lambda x: jnp.tanh(x), normal(8, 64), **options).ok


def test_ignored_strides_are_not_folded_into_a_small_error(torch):
    def kernel(x):
        return torch.tanh(x.as_strided(x.shape, (x.shape[1], 1), 0) if x.T.is_contiguous() else x) * 1.001

    report = checks.verify(kernel, torch.tanh, torch.randn(8, 64), cases=["random", "strided", "large"], order=0)
    assert sorted(one.case.partition(".")[0] for one in report.failures) == ["random", "strided"]


def test_a_limit_of_size_is_not_folded_into_a_fault_at_ties():
    def kernel(x):
        has_ties = len(np.unique(x)) < x.size / 2
        return np.tanh(x) * np.float32(1.2 if has_ties or x.shape[1] > 1000 else 1)

    cases = ["random", "ties", "long"]
    report = checks.verify(kernel, lambda x: jnp.tanh(x), normal(8, 64), cases=cases, framework="numpy")
    assert len(report.failures) == 2


def test_compare_counts_outputs_gradients_and_buffers(torch):
    class Stale(torch.nn.BatchNorm1d):
        def forward(self, x):
            return torch.nn.functional.batch_norm(x, None, None, self.weight, self.bias, True)

    x, nn = torch.randn(8, 64), torch.nn
    both = lambda x: {"logits": x.tanh(), "loss": x.square().mean()}
    frozen = nn.LayerNorm(64)
    frozen.weight.requires_grad_(False)
    assert "the output loss" in str(checks.compare(lambda x: {"logits": x.tanh()}, both, x)).lower()
    assert not checks.compare(lambda x: {"logits": x.tanh()}, both, x).ok
    assert checks.compare(nn.Sequential(nn.BatchNorm1d(64)), nn.Sequential(nn.BatchNorm1d(64)), x).ok
    for wrong, right in (
        (frozen, nn.LayerNorm),
        (Stale(64), nn.BatchNorm1d),
        (nn.BatchNorm1d(64, 1e-5, 0.9), nn.BatchNorm1d),
    ):
        assert not checks.compare(nn.Sequential(wrong), nn.Sequential(right(64)), x).ok


def test_a_bias_before_a_batch_norm_has_a_gradient_of_zero(torch):
    def model(dtype):
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.BatchNorm1d(32)).to(dtype)

    for dtype in (torch.float32, torch.bfloat16):
        assert checks.compare(model(dtype), model(torch.float32), torch.randn(256, 16)).ok


def in_shards(factor):
    mesh, spec = Mesh(np.array(jax.devices("cpu")), ("i",)), PartitionSpec("i")
    return jax.shard_map(sine(factor), mesh=mesh, in_specs=spec, out_specs=spec)


def in_a_solve(factor):
    matrix = jnp.eye(8) * 4 + normal(8, 8)
    solve, back = (lambda _, v: jnp.linalg.solve(matrix, v)), (lambda _, v: factor * jnp.linalg.solve(matrix.T, v))
    return lambda b: jax.lax.custom_linear_solve(lambda v: matrix @ v, b, solve, back)


def in_the_matrix_of_a_solve(factor):
    matrix = jnp.eye(8) * 4 + normal(8, 8)
    solve, back = (lambda _, v: jnp.linalg.solve(matrix, v)), (lambda _, v: jnp.linalg.solve(matrix.T, v))
    return lambda b: jax.lax.custom_linear_solve(lambda v: factor * matrix @ v, b, solve, back)


def as_a_hijax_primitive(factor):
    class Sine(getattr(hijax, "VJPHiPrimitive", None) or hijax.HiPrim):
        def __init__(self, like):
            self.in_avals, self.out_aval, self.params = (like,), like, {}
            super().__init__()

        def expand(self, x):
            return jnp.sin(x)

        def vjp_fwd(self, nonzeros, x):
            return self(x), x

        def vjp_bwd_retval(self, x, g):
            return (factor * g * jnp.cos(x),)

    return lambda x: Sine(jax.typeof(x))(x)


def inside_a_gradient(factor):
    return jax.grad(lambda x: sine(factor)(x).sum())


@pytest.mark.parametrize(
    "place", [in_shards, in_a_solve, in_the_matrix_of_a_solve, as_a_hijax_primitive, inside_a_gradient]
)
def test_audit_counts_every_rule(place):
    with jax.default_device(jax.devices("cpu")[0]):
        assert checks.audit(place(1), np.asarray(X)).ok
        assert checks.audit(place(2), np.asarray(X)).failures


def test_a_rule_that_has_no_reverse_mode_is_not_ok():
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    once = lambda t, x: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] * jnp.cos(x)), (0, t))[1]
    function.defjvp(lambda xs, ts: (function(*xs), once(*ts, *xs)))
    with pytest.raises(AssertionError, match="cannot be transposed"):
        checks.assert_gradients(function, X)


@pytest.mark.parametrize("factor", [1, 1.3])
def test_another_gradient_in_a_half_type_alone(torch, factor):
    function = lambda x: (x * factor + (x * (1 - factor)).detach() if x.dtype == torch.bfloat16 else x).tanh()
    assert is_ok(checks.assert_gradients, function, torch.tensor(normal(8, 64)).bfloat16()) == (factor == 1)


def test_a_result_names_the_allowances_that_it_needed():
    kernel = with_gradient(jax.nn.relu, lambda x, g: (g * (x >= 0),))
    report = checks.verify(kernel, lambda x: jax.nn.relu(x), jnp.zeros((4, 8)).at[0].set(1), cases=["example"])
    assert {one.quantity: one.allowances for one in report.results if one.case and " vs " not in one.device} == {
        "value": (),
        "grad": ("subgradient",),
    }


def test_a_solver_of_the_librarys_is_no_hand_written_rule():
    matrix = jnp.eye(8) * 4 + 0.1
    assert checks.audit(lambda b: jax.scipy.sparse.linalg.cg(lambda v: matrix @ v, b)[0], X).ok


@in_both
@pytest.mark.parametrize("rows", [64, 4100])
def test_a_nan_in_one_row_hides_no_wrong_gradient_in_the_others(own, rows):
    values = normal(rows, 256)
    values[0, 0] = np.nan
    centred, x = lambda x: x - x.mean(-1)[:, None], own.array(values, "bfloat16")
    for factor in (1, 1.02):
        backward = lambda x, g, factor=factor: (own.cast(centred(own.cast(g, "float32")) * factor, g.dtype),)
        report = checks.verify(own.with_rule(centred, backward), centred, x, cases=["example"])
        assert report.ok == (factor == 1), report


@pytest.mark.parametrize("rows", [4, 512])
def test_no_second_derivative_is_due_where_the_first_one_jumps(rows):
    def bent(is_positive, curve=1):
        return lambda x: jnp.where(is_positive(x, 0), x + curve * x * x, 0)

    x, options = jnp.asarray(normal(rows, 8)).at[0, 0].set(0), {"order": 2, "cases": ["example"]}
    report = checks.assert_matches(bent(jnp.greater_equal), bent(jnp.greater), x, **options)
    assert any("no second derivative" in one.allowances for one in report.results)
    wrong = checks.verify(bent(jnp.greater_equal, 1.01), bent(jnp.greater), x, **options)
    assert "grad2" in {one.quantity for one in wrong.results if one.verdict == "fail"}


@pytest.mark.parametrize("size", [4, 2**20 + 1])
def test_a_flushed_argument_excuses_only_what_zero_would_give(size):
    x = np.full(size, 2, "float32")
    x[0] = 1e-40
    y = np.log(x)
    y[0] = -np.inf
    assert checks.assert_close(y, refops.log, x).results[0].allowances == ("flushed argument",)
    y[0] = -80
    assert not is_close(y, refops.log, x)


@pytest.mark.parametrize("size", [4, 4099])
def test_a_steep_derivative_excuses_only_its_own_element(size):
    x = jnp.ones(size).at[0].set(0)
    for factor in (1, 1.001):
        kernel = with_gradient(
            jnp.sqrt, lambda x, g, factor=factor: (jnp.where(x > 0, factor * g / (2 * jnp.sqrt(x)), 0),)
        )
        report = checks.verify(kernel, refops.sqrt, x, cases=["example"])
        assert report.ok == (factor == 1) and any("steep" in one.allowances for one in report.results)


@pytest.mark.parametrize("has_layers", [False, True])
def test_an_output_that_drowns_in_rounding_is_not_judged_by_compare(torch, has_layers):
    torch.manual_seed(0)
    layer = torch.nn.Softplus() if has_layers else torch.nn.functional.softplus
    x = 100 + torch.randn(8, 64)

    def variance(x):
        y = layer(x)
        return (y * y).mean(-1) - y.mean(-1) ** 2

    assert checks.compare(lambda x: variance(x.double()).float(), variance, x, order=0).ok
    found = checks.compare(lambda x: 0 * variance(x.bfloat16()), variance, x, order=0)
    assert not found.ok and "all zeros would have passed" in str(found)


@pytest.mark.parametrize("factor", [1, 1.01])
def test_an_argument_without_a_derivative_keeps_no_other_gradient_from_being_judged(torch, factor):
    torch.manual_seed(0)
    given = torch.randn(8, 5), torch.randn(5), torch.rand(5) + 0.5
    steeper = InTorch().with_rule(torch.clone, lambda x, g: (factor * g,))
    reference = lambda x, mean, variance: torch.nn.functional.batch_norm(x, mean, variance)
    by_hand = lambda x, mean, variance: (steeper(x) - mean) * (variance + 1e-5).rsqrt()
    report = checks.verify(by_hand, reference, *given, cases=["example"])
    assert report.ok == (factor == 1) and "Not checked: the gradient of mean" in str(report)
    assert is_ok(checks.assert_gradients, lambda x, *others: reference(steeper(x), *others), *given) == (factor == 1)
    assert not checks.verify(by_hand, reference, *(x.requires_grad_() for x in given), cases=["example"]).ok


def test_a_scale_that_a_later_norm_undoes_has_a_gradient_of_zero(torch):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(16, 8, 12, 12)
    model = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.BatchNorm2d(8))
    half = copy.deepcopy(model).bfloat16()
    half[0].weight.register_hook(torch.zeros_like)
    assert checks.compare(half, model, x).ok
    half[0].weight.register_hook(lambda g: g + 10)
    assert not checks.compare(half, model, x).ok


def test_a_running_mean_of_centred_numbers_is_zero(torch):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(4096, 8)
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8, momentum=1e-3))
    assert checks.compare(copy.deepcopy(model).half(), model, x, order=0).ok


def test_a_jax_output_that_drowns_is_told_from_a_zero():
    x = jnp.asarray(100 + normal(8, 64))
    variance = lambda x: (x * x).mean(-1) - x.mean(-1) ** 2
    centred = lambda x: (x - x.mean(-1, keepdims=True)).sum(-1)
    is_ok_with_zeros = lambda f: checks.compare(lambda x: 0 * f(x.astype("bfloat16")), f, x, order=0).ok
    assert is_ok_with_zeros(centred) and not is_ok_with_zeros(variance)


def test_an_output_that_drowns_in_float64_is_not_judged(torch):
    torch.manual_seed(0)
    x = 1e8 + torch.randn(64, 64).double()
    variance = lambda x: (x * x).mean(-1) - x.mean(-1) ** 2
    assert not is_ok(checks.assert_close, 0 * variance(x), variance, x)
    assert not checks.compare(lambda x: (x, 0 * variance(x)), lambda x: (x, variance(x)), x, order=0).ok


def test_the_zeros_of_a_float64_model_are_judged(torch):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(256, 8).double()
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)).double()
    other = copy.deepcopy(model)
    other[0].bias.register_hook(torch.zeros_like)
    other[2].register_forward_hook(lambda layer, *_: [None, layer.running_mean.data.zero_()][0])
    assert checks.compare(other, model, x).ok


def test_zeros_from_compiled_code_do_not_pass_for_a_result_that_drowns():
    x = jnp.asarray(100 + normal(8, 64), "bfloat16")
    variance = lambda x: (x * x).mean(-1) - x.mean(-1) ** 2
    careful = lambda x: x.astype("float32").var(-1).astype(x.dtype)
    zeros_if_compiled = lambda x: careful(x) * float(jax.config.jax_disable_jit)
    assert checks.compare(jax.jit(careful), variance, x, order=0).ok
    assert not checks.compare(jax.jit(zeros_if_compiled), variance, x, order=0).ok
