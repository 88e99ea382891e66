"""The examples come first, and whatever ends a run leaves the report so far."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import checks
from checks.core.call import name_of
from checks.kernels.checker import Checker
from tests.helpers import normal, with_gradient


def square(x):
    return x * x


def cases_of(report):
    return list(dict.fromkeys(result.case for result in report.results if result.case))


def test_the_kernel_meets_the_examples_before_any_other_input():
    seen, x = [], normal(5, 12)
    checks.verify(lambda x: seen.append(x.copy()) or x * x, square, x, framework="numpy", effort="quick")
    others = [not np.array_equal(own, x) for own in seen]
    assert not others[0] and any(others)


def test_the_report_opens_with_the_verdict_on_the_examples_under_the_kernels_name():
    def my_square(x):
        return with_gradient(square, lambda x, g: (2.1 * x * g,))(x)

    report = checks.verify(my_square, square, jnp.asarray(normal(5, 12)), cases=["example", "random"])
    assert str(report).startswith("my_square on your example: values right; FAIL in gradients (Off by 5%")
    assert [(r.case, r.reach, r.kernel) for r in report.failures] == [("example", "example", "my_square")]
    assert "FAIL my_square · " in str(report)


def test_a_fault_that_only_the_examples_show_leads_the_report():
    x = normal(5, 12)
    x[2, 3] = 1234.5
    kernel = lambda x: np.where(x == 1234.5, 0, x * x)[: len(x) or 1] if len(x) else 1 / 0
    report = checks.verify(kernel, square, x, framework="numpy")
    assert [r.reach for r in report.failures] == ["example", "edge"]


def test_a_budget_ends_the_run_after_the_examples_and_says_what_is_left():
    report = checks.verify(square, square, jnp.asarray(normal(5, 12)), budget=1e-9)
    assert report.ok and cases_of(report) == ["example"]
    assert "further cases, since the budget was spent" in str(report) and "Never varied: x, x[0], x[1]." in str(report)
    assert not checks.verify(lambda x: 1.01 * x * x, square, jnp.asarray(normal(5, 12)), budget=1e-9).ok


@pytest.mark.parametrize("budget", [-1, "soon", float("nan")])
def test_a_budget_must_be_seconds(budget):
    with pytest.raises(ValueError, match="budget"):
        checks.verify(square, square, normal(5, 12), budget=budget)


def interrupted_at(call):
    calls = itertools.count()

    def kernel(x):
        if next(calls) == call:
            raise KeyboardInterrupt
        return x * x

    return kernel


def test_an_interrupt_leaves_the_report_so_far_which_is_not_ok():
    report = checks.verify(interrupted_at(5), square, normal(5, 12), framework="numpy")
    assert cases_of(report)[0] == "example" and not report.ok and not report.failures
    assert "Interrupted" in str(report) and "INCOMPLETE" in str(report)


def test_an_interrupt_still_stops_a_test_run():
    with pytest.raises(KeyboardInterrupt, match="on your example: values right"):
        checks.assert_matches(interrupted_at(5), square, normal(5, 12), framework="numpy")


def test_an_error_in_refops_costs_one_case_and_hides_no_finding(monkeypatch):
    check = Checker.check
    broken = lambda self, case, *rest: 1 / 0 if case.name == "ties" else check(self, case, *rest)
    monkeypatch.setattr(Checker, "check", broken)
    kernel = lambda x: np.nan_to_num(x * x, nan=0, posinf=np.inf)
    report = checks.verify(kernel, square, normal(5, 12), framework="numpy", cases=["example", "ties", "nan"])
    assert {r.kind for r in report.failures} == {"internal", "nan_dropped"}


def test_a_terminal_shows_each_finding_once_and_before_the_run_goes_on(monkeypatch, capsys):
    monkeypatch.setattr("checks.kernels.progress._is_watched", lambda: True)
    before_the_empty_batch = []

    def careless(x):
        if not x.size:
            before_the_empty_batch.append(capsys.readouterr().err)
        return np.nan_to_num(x * x, nan=0, posinf=np.inf)

    checks.verify(careless, square, normal(5, 12), framework="numpy")
    assert "careless on your example: values right." in before_the_empty_batch[0]
    assert before_the_empty_batch[0].count("A number where NaN is due") == 1


def test_nothing_is_printed_where_nobody_watches(capsys):
    assert not checks.verify(lambda x: 2 * x * x, square, normal(5, 12), framework="numpy", effort="quick").ok
    assert capsys.readouterr() == ("", "")


def test_a_finding_stands_though_the_search_for_its_cause_breaks(monkeypatch):
    monkeypatch.setattr("checks.kernels.explain.likely_cause", lambda *given: 1 / 0)
    report = checks.verify(lambda x: 2 * x * x, square, normal(5, 12), framework="numpy", cases="example")
    assert {r.kind for r in report.failures} == {"internal", "inaccurate"}


def test_an_optimisers_step_is_named_and_owes_no_gradient(torch):
    @torch.library.custom_op("first_call::step", mutates_args={"weight"})
    def step(weight: torch.Tensor, gradient: torch.Tensor) -> None:
        weight.sub_(gradient / 8)

    kernel = lambda weight, gradient: step(weight, gradient) or weight
    report = checks.verify(kernel, lambda w, g: w - g / 8, torch.randn(4, 8), torch.randn(4, 8), cases="example")
    assert [found.kind for found in report.failures] == ["overwritten"] and name_of(step) == "step"


def test_a_wrong_gradient_of_a_confident_softmax_is_not_blamed_on_a_kink(torch):
    scale = 0.18

    def reference(q, k, v):
        return ((q.float() @ k.float().mT * scale).softmax(-1) @ v.float()).to(q.dtype)

    class RecomputesOtherScores(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v):
            y = reference(q, k, v)
            context.save_for_backward(q, k, v, y, (q.float() @ k.float().mT * scale).logsumexp(-1, keepdim=True))
            return y

        @staticmethod
        def backward(context, g):
            q, k, v, y, total = (x.float() for x in context.saved_tensors)
            weights = (q @ (k * scale).bfloat16().float().mT - total).exp()
            slopes = scale * weights * (g.float() @ v.mT - (g * y).sum(-1, keepdim=True))
            return (slopes @ k).bfloat16(), (slopes.mT @ q).bfloat16(), (weights.mT @ g.float()).bfloat16()

    examples = [torch.tensor(normal(8, 32, 32, seed=seed)).bfloat16() for seed in range(3)]
    report = checks.verify(RecomputesOtherScores.apply, reference, *examples, cases=["large.30"])
    assert [finding.kind for finding in report.failures] == ["inaccurate"]


@pytest.mark.parametrize("factor", [1, 1.02])
def test_products_in_tf32_are_one_finding_and_hide_no_wrong_gradient(torch, factor):
    def cut(x):
        bits = x.detach().contiguous().view(torch.int32)
        return x + ((bits & -(2**13)).view(torch.float32) - x.detach())

    kernel = lambda x, w: cut(x) @ cut(factor * w - (factor - 1) * w.detach())
    examples = torch.randn(32, 64, requires_grad=True), torch.randn(64, 48, requires_grad=True)
    report = checks.verify(kernel, lambda x, w: x @ w, *examples, effort="quick")
    first, *others = report.failures
    assert first.case == "example" and "TF32" in first.cause
    assert [one.argument for one in others] == (["w"] if factor > 1 else [])
    assert 'the others were checked with precision="tf32"' in str(report)


@pytest.mark.parametrize("strays", [False, True])
def test_a_device_that_dies_in_the_judge_is_blamed_only_on_a_kernel_that_has_written_astray(torch, monkeypatch, strays):
    def kernel(x):
        y = x.new_empty(x.shape).copy_(x * x)
        if strays and y.untyped_storage().size() > y.nbytes:
            y.as_strided((y.numel() + 1,), (1,))[-1] = 0
        return y

    def dying(self, case, *rest):
        if case.name == "ties":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return check(self, case, *rest)

    check = Checker.check
    monkeypatch.setattr(Checker, "check", dying)
    report = checks.verify(kernel, lambda x: x * x, torch.randn(5, 12), cases=["random", "ties"], order=0)
    assert {r.kind for r in report.failures} == ({"overwritten", "crashed"} if strays else {"internal"})
