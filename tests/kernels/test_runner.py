"""Every mode of a kernel is judged, no finding hides another, and what did not run is no pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import kinds, with_gradient

PLAIN = {"cases": ["random"]}


def wrong_in_reverse_mode(torch):
    kernel = jax.custom_vjp(jnp.sin)
    kernel.defvjp(lambda x: (jnp.cos(x), x), lambda x, g: (g * jnp.cos(x),))
    return kernel


def wrong_in_forward_mode(torch):
    kernel = jax.custom_jvp(lambda x: jnp.sin(x))
    kernel.defjvp(lambda x, t: (jnp.cos(*x), t[0] * jnp.cos(*x)))
    return kernel


def wrong_in_training(torch):
    class Rule(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.cos() if context.needs_input_grad[0] else x.sin()

        backward = staticmethod(lambda context, g: g * context.saved_tensors[0].cos())

    return Rule.apply


def wrong_in_inference(torch):
    return lambda x: x.sin() if torch.is_grad_enabled() else x.cos()


@pytest.mark.parametrize(
    ("make", "framework", "said"),
    [
        (wrong_in_reverse_mode, "jax", "while it is differentiated"),
        (wrong_in_forward_mode, "jax", "while it is differentiated"),
        (wrong_in_training, "torch", "while it is differentiated"),
        (wrong_in_inference, "torch", "gradients switched off"),
    ],
)
def test_the_value_of_every_mode_is_judged(torch, make, framework, said):
    kernel = make(torch)
    swept = checks.sweep(kernel, refops.sin, framework=framework, dtype="bfloat16")
    for report in (checks.verify(kernel, refops.sin, framework=framework, **PLAIN), swept.report):
        (finding,) = report.failures
        assert finding.quantity == "value" and said in finding.message
    with pytest.raises(AssertionError, match=said):
        checks.assert_gradients(kernel, torch.ones(3) if framework == "torch" else jnp.ones(3))


def test_a_kernel_that_uses_autograd_for_its_value_is_sound(torch):
    def cosine(x):
        inner = x.detach().requires_grad_()
        return torch.autograd.grad(inner.sin().sum(), inner)[0]

    report = checks.verify(cosine, refops.cos, framework="torch", order=0, **PLAIN)
    assert report.ok and "switched off" in str(report)


def test_an_overwritten_input_hides_no_wrong_number(torch):
    findings = lambda kernel: checks.verify(kernel, refops.relu, framework="torch", **PLAIN).failures
    assert kinds(findings(torch.relu_)) == {"overwritten"}
    assert kinds(findings(torch.abs_)) == {"overwritten", "inaccurate"}
    found = findings(lambda x: x.relu_() + (x - x.detach()))
    assert {(finding.kind, finding.quantity) for finding in found} == {("overwritten", "value"), ("inaccurate", "grad")}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_wrong_dtype_hides_no_wrong_number(dtype):
    findings = lambda f: checks.verify(lambda x: f(x).astype(dtype), refops.tanh, **PLAIN).failures
    assert kinds(findings(jnp.tanh)) == {"dtype"}
    assert kinds(findings(jnp.sin)) == {"dtype", "inaccurate"}
    assert kinds(findings(with_gradient(jnp.tanh, lambda x, g: (g,)))) == {"dtype", "inaccurate"}


def test_a_wrong_number_hides_no_crash():
    report = checks.verify(lambda x: x + x[0], refops.relu, framework="numpy", cases=["random", "empty"])
    assert kinds(report.failures) == {"inaccurate", "raised"}


def test_a_misshapen_output_hides_no_other():
    x = np.float32([1, -2, 3])
    report = checks.verify(lambda x: (x[:1], 2 * x), lambda x: (x, 3 * x), x, framework="numpy", **PLAIN)
    assert kinds(report.failures) == {"shape", "inaccurate"}


def test_an_optional_output_may_be_left_out():
    assert checks.verify(lambda x: jax.lax.top_k(x, 1)[0], refops.topk, **PLAIN).ok
    assert kinds(checks.verify(lambda x: -jax.lax.top_k(-x, 1)[0], refops.topk, **PLAIN).failures) == {"inaccurate"}


def without_a_gradient(torch):
    class Misspelt(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.sin())
        backwards = staticmethod(lambda context, g: g)

    class Refusing(Misspelt):
        @staticmethod
        def backward(context, g):
            raise NotImplementedError

    return [lambda x: x.detach().sin(), Misspelt.apply, Refusing.apply]


def test_a_gradient_that_is_wanted_and_missing_fails(torch):
    for kernel in without_a_gradient(torch):
        report = checks.verify(kernel, refops.sin, torch.randn(1024, requires_grad=True), **PLAIN)
        assert [(finding.quantity, finding.kind) for finding in report.failures] == [("grad", "missing")]


def test_a_forward_only_kernel_passes_with_a_warning(torch):
    for kernel in without_a_gradient(torch):
        with pytest.warns(UserWarning, match="Only the values of sin"):
            checks.assert_matches(kernel, refops.sin, framework="torch", **PLAIN)


def test_a_target_that_requires_a_gradient_must_get_one(torch):
    x, t = (torch.randn(1024, requires_grad=True) for _ in range(2))
    assert not checks.verify(lambda x, t: (x - t.detach()) ** 2, refops.mse_loss, x, t, **PLAIN).ok


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"cases": ["random", "nan.lats"]}, "Did you mean 'nan.last'"),
        ({"cases": ["random", "ragged"], "shapes": (4, 8)}, "pinned shapes"),
    ],
)
def test_a_case_that_cannot_run_is_an_error(options, said):
    with pytest.raises(ValueError, match=said):
        checks.verify(jax.nn.softmax, refops.softmax, **options)


def test_a_family_that_an_op_does_not_have_is_a_gap():
    report = checks.verify(jax.nn.relu, refops.relu, cases=["random", "ignored"])
    assert report.ok and "no case of the family 'ignored'" in str(report)


def test_only_a_kernel_that_works_elsewhere_may_raise_on_extreme_inputs():
    def finite_only(x):
        return np.maximum(np.asarray_chkfinite(x), 0)

    assert kinds(checks.verify(lambda x: 1 / 0, refops.relu, framework="numpy", cases=["inf"]).failures) == {"raised"}
    assert checks.verify(finite_only, refops.relu, framework="numpy", cases=["random", "inf"]).ok
    alone = checks.verify(finite_only, refops.relu, framework="numpy", cases=["inf"])
    assert not alone.ok and not alone.failures


def test_no_elements_are_no_pass_unless_that_is_the_case():
    assert not checks.verify(lambda x: x * 7 + 1, refops.relu, framework="numpy", shapes=(0,)).ok
    assert checks.verify(jax.nn.relu, refops.relu, cases=["empty"]).ok
