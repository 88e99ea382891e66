"""Faults of state and memory. The corpus has one kernel for each kind; here are the edges."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

import checks
import refops
from checks.kernels.job import Job
from checks.report.findings import fold

torch = pytest.importorskip("torch")

from corpus import state  # noqa: E402


def verify(kernel, *cases, **options):
    return checks.verify(kernel, refops.sin, framework="torch", cases=cases, **options)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("silu_saved_on_class", "overlapped"),
        ("silu_shared_output", "overlapped"),
        ("silu_cached_by_pointer", "refilled"),
        ("softmax_backward_spends_saved", "twice"),
        ("softmax_remembers_cotangent_strides", "twice+strided"),
        ("rms_norm_frozen_weight_dropped", "frozen"),
        ("silu_writes_past_output", "random"),
        ("silu_ignores_storage_offset", "offset"),
    ],
)
def test_each_kind_is_found_by_its_own_case(name, case):
    entry = getattr(state, name)
    assert entry.check(entry.faulty, cases=[case]).failures
    assert entry.check(entry.sound, cases=[case]).ok


def test_an_element_that_is_never_written_shows_where_the_truth_is_zero():
    def kernel(x):
        y = torch.empty_like(x)
        if not y.isnan().all():  # as if the allocator had handed out fresh pages
            y.zero_()
        y[x > 0] = x[x > 0]
        return y

    (finding,) = checks.verify(kernel, refops.relu, framework="torch", cases=["random"], order=0).failures
    assert finding.kind == "nan" and "newly allocated memory" in finding.message


@pytest.mark.full_effort
@pytest.mark.parametrize("damage", [0, 1e-7, 1e-2])
def test_a_race_on_one_launch_in_500_is_found_and_noise_is_only_a_fact(damage):
    luck = random.Random(0)
    report = verify(lambda x: x.sin() * (1 + damage * (luck.random() < 1 / 500)), "repeated", order=0)
    assert report.ok == (damage < 1e-2) and report.coverage.deterministic == (damage == 0)


def test_random_state_advances_between_calls_and_is_put_back():
    drawn, before = [], torch.get_rng_state()
    verify(lambda x: drawn.append(torch.rand(()).item()) or x.sin(), "random", "repeated", order=0)
    assert len(set(drawn)) == len(drawn) > 4 and torch.equal(torch.get_rng_state(), before)


def test_a_second_backward_pass_that_is_refused_is_a_gap():
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(context, g):
            if context.slope is None:
                raise RuntimeError("the slope is spent")
            found, context.slope = g * context.slope, None
            return found

    report = verify(Once.apply, "random", "twice")
    assert report.ok and set(report.coverage.refused) == {"twice", "twice+strided"}


@pytest.mark.parametrize("depends", [False, True])
def test_batch_invariance_is_a_fact(depends):
    kernel = lambda x: (x.astype(float) if depends and len(x) == 1 else x).cumsum(-1).astype(x.dtype)
    report = checks.verify(kernel, refops.cumsum, framework="numpy", cases=["random", "alone"])
    assert report.ok and report.coverage.batch_invariant is not depends
    assert not checks.verify(np.negative, refops.cumsum, framework="numpy", cases=["alone"]).ok


def test_a_device_that_was_not_asked_for_gets_only_the_cases_that_vary_the_values(monkeypatch):
    def invite(runner, stack):
        runner.subjects["cpu:1"], runner._invited = runner._subject("cpu:1", stack), "cpu:1"

    monkeypatch.setattr("checks.kernels.checker.Checker.invite_the_cpu", invite)
    report = checks.verify(refops.relu, refops.relu, cases=["nan", "ragged.33"], order=0)
    assert {result.case for result in report.results if result.device == "cpu"} == {"nan", "ragged.33"}
    assert {result.case for result in report.results if result.device == "cpu:1"} == {"nan"}


@pytest.fixture
def too_large_for_the_host(monkeypatch):
    for limit in ("HOST_BESIDE_A_GPU", "HOST_ALONE"):
        monkeypatch.setattr(f"checks.judge.backends.{limit}", (0, 0, 0))


@pytest.mark.full_effort
@pytest.mark.parametrize("damage", [1e-7, 1e-2])
def test_a_race_is_found_in_a_case_that_is_too_large_for_the_host(too_large_for_the_host, damage):
    calls = itertools.count()
    report = verify(lambda x: x.sin() * (1 + damage * (next(calls) % 20 == 19)), "repeated", order=0)
    assert report.ok == (damage < 1e-2) and report.coverage.deterministic is False


@pytest.mark.full_effort
@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_loss_that_is_too_large_for_the_host_is_pooled(too_large_for_the_host, factor):
    def loss(x, factor=1):
        return (factor * x.float().square().mean()).to(x.dtype)

    report = checks.verify(lambda x: loss(x, factor), loss, torch.randn(8, 64).bfloat16(), cases=["pooled"], order=0)
    assert report.ok == (factor == 1), str(report)


@pytest.fixture
def planned_as_for_a_gpu(monkeypatch):
    monkeypatch.setattr(Job, "is_judged_on_a_gpu", lambda job, device: True)


def test_launches_at_a_size_that_fails_are_a_finding_only_if_one_is_far_worse(planned_as_for_a_gpu):
    def kernel(x):
        return x.sin() * (1 + 1e-4 * (x.shape[-1] % 2))

    report = checks.verify(kernel, torch.sin, torch.randn(8, 64), cases=["ragged.all", "repeated.ragged"], order=0)
    once, launched = (result for result in report.results if result.verdict == "fail")
    assert [finding.case for finding in report.failures] == ["ragged.all"]
    assert len(fold([once, dataclasses.replace(launched, units=100 * launched.units)])) == 2


def test_a_result_of_the_wrong_shape_is_not_told_again_by_its_launches(planned_as_for_a_gpu):
    def kernel(x, weight):
        return (x @ weight)[:, : x.shape[1]]

    examples = torch.randn(8, 64, requires_grad=True), torch.randn(64, 64)
    report = checks.verify(kernel, torch.matmul, *examples, cases=["ragged.all", "repeated.ragged"])
    assert [finding.kind for finding in report.failures] == ["shape"]
