"""The laws as `assert_gradients` tries them: what they name, what is a gap, and what they leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import checks
from tests.laws.helpers import fault, line_of

X = jnp.linspace(0.1, 2, 6)


def with_a_rule(function, rule, **options):
    function = jax.custom_jvp(function)
    function.defjvp(rule, **options)
    return function


def test_the_branch_of_a_rule_is_named():
    def rule(primals, tangents):
        (a, b), (da, db) = primals, tangents
        if isinstance(da, jax.custom_derivatives.SymbolicZero):
            return a * jnp.sin(b), -a * jnp.cos(b) * db
        other = 0 if isinstance(db, jax.custom_derivatives.SymbolicZero) else a * jnp.cos(b) * db
        return a * jnp.sin(b), da * jnp.sin(b) + other

    text = fault(with_a_rule(lambda a, b: a * jnp.sin(b), rule, symbolic_zeros=True), X, X + 1)
    assert "law of wanted gradients is broken. With a gradient wanted only for b" in text and "-1 times" in text
    assert f"forward-mode rule of <lambda> at {line_of(rule)}" in text and "-a * jnp.cos(b) * db" in text


def test_a_rule_that_cannot_be_transposed_is_named():
    def rule(primals, tangents):
        return jnp.sin(primals[0]), jnp.where(tangents[0] == 0, 0, tangents[0] * jnp.cos(primals[0]))

    text = fault(with_a_rule(jnp.sin, rule), X)
    assert f"at {line_of(rule)} cannot be transposed" in text and "not linear in its tangent" in text


@pytest.mark.parametrize("factor", [1, 2])
def test_a_python_float_counts(factor):
    rule = lambda p, t: (p[0] * jnp.sin(p[1]), factor * t[0] * jnp.sin(p[1]) + p[0] * jnp.cos(p[1]) * t[1])
    function = with_a_rule(lambda a, x: a * jnp.sin(x), rule)
    if factor == 1:
        assert checks.assert_gradients(function, 0.5, X).coverage.gradients == ("x", "a")
    else:
        assert "a is a Python float" in fault(function, 0.5, X)
        assert "Left out by `skip`: a." in str(checks.assert_gradients(function, 0.5, X, skip="a"))


def test_a_float_that_is_a_setting_is_listed():
    def function(x, power, scale=1.0):
        return scale * (x**2 if power == 2 else x)

    report = checks.assert_gradients(function, X, 2.0, kwargs={"scale": 3.0}, laws="wanted")
    assert "Taken as constants, and so not checked: power, scale." in str(report)


def test_a_transformation_that_it_lacks_is_a_gap():
    def host_sin(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    report = checks.assert_gradients(with_a_rule(host_sin, lambda p, t: (host_sin(*p), jnp.cos(*p) * t[0])), X)
    assert "Not checked: vmap." in str(report) and "staging" in report.coverage.laws


def test_a_function_whose_backward_pass_cannot_be_jitted_is_checked_without():
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * np.cos(np.asarray(x)),))
    report = checks.assert_gradients(function, X)
    assert "Not checked: jit, checkpoint and scan." in str(report) and report.coverage.gradients


def test_integers_are_batched_too():
    pick = jax.custom_batching.custom_vmap(lambda x, i: x[i])

    @pick.def_vmap
    def batched(size, is_batched, x, i):
        x = x if is_batched[0] else jnp.broadcast_to(x, (size, *x.shape))
        return x[:, i[0] if is_batched[1] else i], True

    function = jax.custom_vjp(lambda x, i: pick(x, i))
    function.defvjp(lambda x, i: (pick(x, i), (x, i)), lambda r, g: (jnp.zeros_like(r[0]).at[r[1]].add(g), None))
    assert line_of(batched) in fault(function, X, jnp.array([4, 0, 2]), laws="batching")


@pytest.mark.parametrize("is_right", [True, False])
def test_a_partitioning_rule_against_one_device(is_right):
    """The flip is its own transpose on the mesh too, so differences find nothing."""
    mesh = Mesh(np.array(jax.devices("cpu")), ("s",))
    sharding = NamedSharding(mesh, P(None if is_right else "s"))
    flip = custom_partitioning(lambda x: x[::-1])
    flip.def_partition(lambda mesh, *shapes: (mesh, lambda x: x[::-1], sharding, (sharding,)), sharding_rule="i -> i")
    function = jax.custom_vjp(lambda x: flip(x))
    function.defvjp(lambda x: (flip(x), None), lambda _, g: (flip(g),))
    x = jax.device_put(X, NamedSharding(mesh, P("s")))
    if is_right:
        assert checks.assert_gradients(function, x, laws="sharding").coverage.laws == ("sharding",)
    else:
        assert "law of sharding is broken" in fault(function, x, laws="sharding")


def test_laws_can_be_chosen():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-10, 10),))
    assert "law of linearity" in fault(clipped, X)
    report = checks.assert_gradients(clipped, X, laws=["batching", "staging"])
    assert report.coverage.laws == ("batching", "staging") and "Left out by `laws`: linearity, wanted" in str(report)
    with pytest.raises(ValueError, match="Did you mean 'batching'"):
        checks.assert_gradients(clipped, X, laws="batchign")


def test_a_forward_rule_is_not_taken_for_a_backward_one():
    def forward(x):
        return 1.1 * jnp.sin(x), x

    function = jax.custom_vjp(jnp.sin)
    function.defvjp(forward, lambda x, g: (g * jnp.cos(x),))
    text = fault(function, X)
    assert f"the forward rule of sin at {line_of(forward)}" in text and "backward" not in text


def test_a_cut_is_mentioned_only_where_there_is_one(torch):
    cut = lambda x: jax.nn.softmax(x) * jax.lax.stop_gradient(x)
    assert f"It has a stop_gradient at {line_of(cut)}" in fault(cut, X, laws=False)
    detached = lambda x: x * x.detach()
    assert f"It has a detach at {line_of(detached)}" in fault(detached, torch.randn(4), laws=False)
    text = fault(lambda x: torch.normal(x.softmax(0), 1.0), torch.randn(4), laws=False)
    assert "detach" not in text and "stop_gradient" not in text
    text = fault(lambda x: jax.nn.softmax(jax.nn.relu(x) - jax.nn.relu(-x)), jnp.zeros(3), laws=False)
    assert "stop_gradient" not in text


def test_a_wrong_pair_of_modes_in_pytorch(torch):
    x, w = torch.randn(4, 8, generator=torch.Generator().manual_seed(0)), torch.linspace(1, 2, 8)
    by_hand = lambda x, w: (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True) * w
    assert "modes" in checks.assert_gradients(by_hand, x, w, order=2).coverage.laws
    assert checks.assert_gradients(lambda x: x.softmax(-1), x, order=2).ok
    if torch.__version__.startswith("2.13"):
        assert "over forward mode" in fault(lambda x, w: torch.nn.functional.layer_norm(x, (8,), w), x, w, order=2)


def test_the_hessian_of_a_complex_function_is_symmetric():
    z = jnp.array([1 + 2j, -0.5 + 1j])
    assert checks.assert_gradients(lambda z: z * jnp.conj(z) * jnp.exp(z), z, order=2, laws="modes").ok


def test_one_rule_among_many_arrays_is_tried_with_each_of_its_own(torch):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, a, b):
            context.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(context, g):
            a, b = context.saved_tensors
            return g * b, g * a * context.needs_input_grad[0]

    layers = torch.nn.ParameterList(torch.randn(3) for _ in range(8))
    function = lambda x, layers: x * Product.apply(layers[0], layers[1]) + sum(layers)
    assert "This is Product, called by itself." in fault(function, torch.randn(3), layers)


@pytest.mark.parametrize("error", [0, 1e-3])
def test_a_small_error_under_vmap_fails_at_a_large_size_too(error):
    function = jax.custom_batching.custom_vmap(jnp.sin)
    function.def_vmap(lambda size, is_batched, x: (jnp.sin(x) * (1 + error), True))
    wrapped = with_a_rule(lambda x: function(x), lambda p, t: (function(*p), jnp.cos(*p) * t[0]))
    x = jnp.linspace(0.1, 2, 2**16)
    if error:
        assert "1 times as large" in fault(wrapped, x, laws="batching")
    else:
        assert checks.assert_gradients(wrapped, x, laws="batching").ok


def test_a_statistic_without_a_gradient_is_no_output_but_a_detached_one_is(torch):
    x = torch.randn(3, 4)
    report = checks.assert_gradients(lambda x: torch.native_layer_norm(x, (4,), None, None, 1e-5), x)
    assert "Declared to have no gradient, and so not checked: output 1, output 2." in str(report)
    assert "It has a detach" in fault(lambda x: (x.sin(), x.cos().detach()), x)


def test_a_function_that_only_jumps_is_flat(torch):
    x = 9 * torch.rand(20, generator=torch.Generator().manual_seed(0))
    assert checks.assert_gradients(lambda x: x.round(decimals=3), x).ok
    assert "0 times the slope" in fault(lambda x: x.floor() + x.detach(), x)


def test_a_scalar_that_a_batch_shares():
    function = with_a_rule(jnp.multiply, lambda p, t: (p[0] * p[1], t[0] * p[1] + p[0] * t[1]))
    report = checks.assert_gradients(lambda x, a, n: function(x, a) * n[0], X, jnp.array(2.0), jnp.array([3]))
    assert "batching" in report.coverage.laws and "Not checked" not in str(report)


@pytest.mark.parametrize("is_on_purpose", [True, False])
def test_an_error_in_a_callback_is_a_gap_only_if_it_is_meant(is_on_purpose):
    def kernel(x):
        if x.ndim > 1 and is_on_purpose:
            raise ValueError("one vector at a time")
        return np.sin(x).ravel()

    host_sin = lambda x: jax.pure_callback(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method="expand_dims")
    function = with_a_rule(host_sin, lambda p, t: (host_sin(*p), jnp.cos(*p) * t[0]))
    if is_on_purpose:
        assert "Not checked: under vmap" in str(checks.assert_gradients(function, X, laws="batching"))
    else:
        assert "raises an error that a plain call does not" in fault(function, X, laws="batching")


@pytest.mark.parametrize("size", [6, 600])
def test_nan_for_small_cotangents_is_no_overflow(size):
    def backward(x, g):
        largest = jnp.abs(g).max()
        kept = jnp.where(largest < 1e-4, 0, largest)
        return (jnp.where(largest == 0, 0, g / kept * kept * jnp.cos(x)),)

    sin = jax.custom_vjp(jnp.sin)
    sin.defvjp(lambda x: (jnp.sin(x), x), backward)
    assert "law of linearity is broken" in fault(sin, jnp.linspace(0.1, 2, size))
