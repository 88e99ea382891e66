"""A JAX stand-in for each of the five faults that refops exists for, and its sound twin."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import checks
import refops
from checks.kernels.job import Job
from checks.kernels.runner import Runner


def only_finding(kernel, reference, **options):
    (finding,) = checks.verify(kernel, reference, **options).failures
    return finding


def test_a_relu_that_turns_nan_into_zero():
    finding = only_finding(lambda x: jnp.fmax(x, 0), refops.relu)
    assert (finding.verdict, finding.kind, finding.case) == ("fail", "nan_dropped", "nan")
    assert finding.evidence == ("x = nan   expected nan   cpu 0.0",) and "fmax" in finding.cause
    checks.assert_matches(jax.nn.relu, refops.relu)


def test_a_loss_that_does_not_compile():
    def branching(x, t):
        return jnp.log1p(jnp.exp(-x)) + (1 - t) * x if x.sum() > 0 else jnp.log1p(jnp.exp(x)) - t * x

    finding = only_finding(branching, refops.binary_cross_entropy_with_logits)
    assert (finding.verdict, finding.kind) == ("error", "raised") and "Tracer" in finding.message
    checks.assert_matches(lambda x, t: jax.nn.softplus(x) - t * x, refops.binary_cross_entropy_with_logits)


def test_a_nan_gradient_of_abs_at_zero():
    finding = only_finding(lambda z: jnp.sqrt(z.real**2 + z.imag**2), refops.abs, dtypes="complex64", skip="range")
    assert (finding.quantity, finding.kind, finding.case) == ("grad", "nan", "zeros") and "kink" in finding.cause
    checks.assert_matches(jnp.abs, refops.abs, dtypes=["float32", "complex64"])


def test_devices_that_pick_different_valid_subgradients():
    def on_two_devices(first, second):
        class Split(Job):
            def function(self, device):
                return Job(**self.__getstate__() | {"kernel": first if device == "cpu" else second}).function(device)

        job = Split(kernel=first, reference=refops.abs, framework="jax", devices=("cpu", "cpu:1"))
        return checks.Report(list(Runner(job).results()))

    (finding,) = on_two_devices(refops.abs, jnp.abs).failures
    assert (finding.device, finding.kind) == ("cpu vs cpu:1", "devices") and "different subgradients" in finding.message
    agreeing = on_two_devices(jnp.abs, jnp.abs)
    assert agreeing.ok and not dataclasses.replace(agreeing, strict=True).ok


@pytest.mark.parametrize(
    ("kernel", "sound", "reference"),
    [
        (lambda x: jnp.exp2(2 * jnp.log2(x)), lambda x: x**2, refops.square),
        (lambda x, y: jnp.exp2(y * jnp.log2(x)), jnp.power, refops.pow),
    ],
)
def test_a_fast_math_power(kernel, sound, reference):
    findings = checks.verify(kernel, reference, order=0).failures
    assert findings[0].kind == "nan" and "fast-math" in findings[0].cause
    checks.assert_matches(sound, reference, order=0)


def test_a_crash_on_an_empty_batch():
    def batch_norm(x, shift):
        x = x - (x[0] if shift else 0)
        return (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5)

    finding = only_finding(lambda x: batch_norm(x, True), refops.batch_norm, cases=["random", "empty"])
    assert (finding.verdict, finding.case) == ("error", "empty.batch")
    checks.assert_matches(lambda x: batch_norm(x, False), refops.batch_norm)


def test_a_weight_gradient_that_crashes_on_an_empty_batch():
    plain = lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID", "highest")

    def backward(saved, g):
        dx, dw = jax.vjp(plain, *saved)[1](g)
        return dx, dw * (len(g) / len(g))

    conv = jax.custom_vjp(plain)
    conv.defvjp(lambda x, w: (plain(x, w), (x, w)), backward)
    finding = only_finding(conv, refops.conv2d, cases=["random", "empty"])
    assert (finding.verdict, finding.quantity, finding.case) == ("error", "grad", "empty.batch")
    checks.assert_matches(plain, refops.conv2d, cases=["random", "empty"])
