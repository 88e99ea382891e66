"""The laws as `verify` tries them, and the rules inside a reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.run import main

X = jnp.linspace(0.1, 2, 6)


def with_gradient(function, backward):
    function = jax.custom_vjp(function)
    function.defvjp(lambda x: (function(x), x), lambda x, g: (backward(x, g),))
    return function


@pytest.mark.parametrize(("method", "is_right"), [("sequential", True), ("expand_dims", False)])
def test_a_default_run_finds_a_wrong_vmap_method(method, is_right):
    def kernel(x):
        return jax.pure_callback(
            lambda a: np.cumsum(a, 0), jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method=method
        )

    report = checks.verify(kernel, lambda x: jnp.cumsum(x, 0), X, order=0, effort="quick")
    assert report.coverage.laws == ("batching", "staging")
    assert [(r.case, "vmap_method='expand_dims'" in str(r)) for r in report.failures] == [("batching", True)] * (
        not is_right
    )


def test_a_fault_of_two_frozen_arguments(torch):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(context, a, b, c):
            context.save_for_backward(a, b, c)
            return a * b * c

        @staticmethod
        def backward(context, g):
            a, b, c = context.saved_tensors
            return g * b * c, g * a * c, g * a * b * any(context.needs_input_grad[:2])

    examples = torch.randn(3, 8).unbind()
    (finding,) = checks.verify(Triple.apply, lambda a, b, c: a * b * c, *examples, cases=["frozen"]).failures
    assert finding.case == "frozen+wanted" and "wanted only for c" in finding.message
    assert checks.verify(Triple.apply, lambda a, b, c: a * b * c, *examples, skip=["frozen"], effort="quick").ok


def test_clipping_is_a_note_if_the_reference_clips_too():
    clipped = with_gradient(lambda x: x, lambda x, g: g.clip(-10, 10))
    assert [r.case for r in checks.verify(clipped, lambda x: x, X, cases=["linearity"]).failures] == ["linearity"]
    report = checks.verify(clipped, clipped, X, cases=["linearity"])
    assert not report.failures and "The reference itself does the same" in report.notes[0].message


def test_a_rule_that_cannot_be_transposed_is_no_mere_gap():
    kernel = jax.custom_jvp(jnp.sin)
    kernel.defjvp(lambda p, t: (jnp.sin(*p), jnp.tanh(t[0] / 1e9) * 1e9 * jnp.cos(*p)))
    (finding,) = checks.verify(kernel, refops.sin, X, cases=["linearity"]).failures
    assert "cannot be transposed" in finding.message


def test_the_gradient_of_a_python_float():
    kernel = jax.custom_jvp(lambda x, a: a * x)
    kernel.defjvp(lambda p, t: (p[0] * p[1], t[0] * p[1] + 2 * p[0] * t[1]))
    (finding,) = checks.verify(kernel, lambda x, a: a * x, X, 0.5, cases=["wanted"]).failures
    assert "a is a Python float" in finding.message


@pytest.mark.parametrize("factor", [1, 3])
def test_a_rule_that_kernel_and_reference_share(factor):
    helper = with_gradient(jnp.sin, lambda x, g: factor * g * jnp.cos(x))
    report = checks.verify(lambda x: 2 * helper(x), lambda x: helper(x) + helper(x), X, cases=["example", "rules"])
    assert [r.cause for r in report.failures] == ["the rule gives 3 times the slope here."] * (factor == 3)


def test_a_rule_in_a_pytorch_reference(torch):
    from tests.gradients.rules import Scaled

    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda context, x: context.save_for_backward(x) or x.sin())
        backward = staticmethod(lambda context, g: 1.01 * g * context.saved_tensors[0].cos())

    (finding,) = checks.verify(Sine.apply, Sine.apply, torch.randn(8), cases=["rules"]).failures
    assert "the reference's rule for Sine" in finding.message
    reversed_on_purpose = lambda x: Scaled.apply(x, -1.0)
    assert "Trusted as it is" in str(
        checks.verify(*[reversed_on_purpose] * 2, torch.randn(8), cases=["example", "rules"])
    )


def test_a_straight_through_rule_is_trusted():
    rounded = with_gradient(lambda x: jnp.round(x), lambda x, g: g)
    report = checks.verify(rounded, rounded, X, cases=["example", "rules"])
    assert report.ok and "Trusted as it is: the reference's rule for <lambda>" in str(report)


def test_references_obey_the_laws(capsys):
    """`--thorough` tries them all."""
    laws = "linearity,wanted,batching,staging,modes"
    assert main(["--op", "hypot", "--dtype", "float32", "--order", "2", "--case", laws, "--workers", "1"]) == 0
    assert "laws of linearity, wanted gradients, batching, staging, modes" in " ".join(capsys.readouterr().out.split())


def test_a_fault_that_frozen_finds_too_is_one_finding(torch):
    class Product(torch.autograd.Function):
        forward = staticmethod(lambda context, a, b: context.save_for_backward(a, b) or a * b)

        @staticmethod
        def backward(context, g):
            a, b = context.saved_tensors
            return g * b, g * a * context.needs_input_grad[0]

    report = checks.verify(Product.apply, torch.mul, torch.randn(8), torch.randn(8), cases=["frozen"])
    assert [{r.case, *r.also} for r in report.failures] == [{"frozen.arg0", "frozen+wanted"}]


def test_a_loss_without_a_gradient_for_its_target_is_still_held_to_the_laws(torch):
    class Loss(torch.autograd.Function):
        forward = staticmethod(lambda context, x, t: context.save_for_backward(x - t) or (x - t) ** 2)
        backward = staticmethod(lambda context, g: (2 * context.saved_tensors[0] * g.clamp(-9, 9), None))

    x, target = torch.randn(8, requires_grad=True), torch.randn(8)
    report = checks.verify(Loss.apply, lambda x, t: (x - t) ** 2, x, target, cases=["example", "linearity"])
    assert [r.case for r in report.failures] == ["linearity"]


def test_a_rule_in_a_branch_that_is_not_taken_is_said_to_be_trusted():
    helper = with_gradient(jnp.sin, lambda x, g: g * jnp.cos(x))
    function = lambda x: jax.lax.cond(x.sum() > 1e9, helper, jnp.sin, x)
    report = checks.verify(function, function, X, cases=["example", "rules"])
    assert report.ok and "Trusted unchecked: the backward rule of sin" in str(report)
