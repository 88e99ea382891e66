"""Caches, packed sequences, floating masks and recurrences, through `verify`."""

import numpy as np
import pytest

import checks
import refops
from checks.kernels.job import Job
from checks.kernels.placement import prepared
from tests.helpers import is_close, kinds, normal

torch = pytest.importorskip("torch")


def decode(q, k_pages, v_pages, table, lengths, leaks=False):
    k, v = (pages[table.long()].flatten(1, 2).transpose(1, 2) for pages in (k_pages, v_pages))
    is_live = (torch.arange(k.shape[2]) < lengths[:, None])[:, None, :, None]
    scores = torch.where(is_live, k, 0) @ q[..., None] / q.shape[-1] ** 0.5
    return (scores.masked_fill(~is_live, -torch.inf).softmax(2) * (v if leaks else torch.where(is_live, v, 0))).sum(2)


@pytest.mark.parametrize("leaks", [False, True])
@pytest.mark.parametrize("reference", [refops.paged_attention, decode])
def test_a_leak_from_a_slot_without_a_token_fails(reference, leaks):
    q, k, v = torch.randn(2, 2, 16), torch.randn(7, 8, 2, 16), torch.randn(7, 8, 2, 16)
    examples = q, k, v, torch.tensor([[3, 6, 1], [5, 0, 2]]), torch.tensor([20, 11])
    report = checks.verify(lambda *xs: decode(*xs, leaks), reference, *examples, cases=["random", "stale"])
    assert [(one.case, one.kind) for one in report.failures] == [("stale", "nan")] * leaks, report
    v[1, 4:] = torch.nan
    assert is_close(decode(*examples, leaks), reference, *examples) != leaks


def test_the_stale_case_spoils_every_unused_slot_and_no_other():
    job = Job(reference="paged_attention")
    q, k, v, table, lengths = prepared(job, next(job.suite.cases(["stale"]))).case.arrays
    is_used = np.zeros(k.shape[:2], bool)
    for pages, length in zip(table, lengths, strict=True):
        is_used[pages.repeat(k.shape[1])[:length], np.arange(length) % k.shape[1]] = True
    assert len(np.unique(table)) == table.size and (np.diff(table.ravel()) < 0).any() and np.isfinite(q).all()
    assert all((np.isnan(x) == ~is_used[..., None, None]).all() for x in (k, v))


@pytest.mark.parametrize(("op", "position"), [("varlen_attention", 3), ("paged_attention", 4), ("grouped_matmul", 2)])
def test_empty_and_one_token_parts_are_ordinary_cases(op, position):
    for name, least in (("empty.parts", 0), ("single.parts", 1)):
        case = next(Job(reference=op).suite.cases([name]))
        sizes = np.diff(case.arrays[position]) if op == "varlen_attention" else case.arrays[position]
        assert sizes[0] == sizes.min() == least < sizes.max() and not case.extreme
        assert op == "paged_attention" or sizes.sum() == len(case.arrays[0])


def test_a_nan_of_another_token_may_leak_through_a_mask_but_an_empty_sequence_gives_no_number():
    q, k, v = (normal(4, 1, 8, seed=seed) for seed in range(3))
    v[0] = np.nan
    report = checks.assert_close(np.full_like(q, np.nan), refops.varlen_attention, q, k, v, np.array([0, 2, 4]))
    assert kinds(report.notes) == {"leak"}
    given = q[:1], k[None], k[None], np.array([[0]]), np.array([0])
    assert is_close(np.nan * q[:1], refops.paged_attention, *given)
    assert not is_close(k.mean(0, keepdims=True), refops.paged_attention, *given)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_floating_mask_is_added_after_the_scale(scaled):
    def kernel(q, k, v, bias):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias / 4 if scaled else bias)

    examples = *(torch.randn(2, 2, 16, 16) for _ in range(3)), torch.randn(2, 2, 16, 16)
    report = checks.verify(kernel, refops.attention, *examples, cases=["random", "masked.leading"])
    assert report.ok != scaled and "mask" in report.coverage.gradients


def test_a_wide_window_gets_a_longer_sequence():
    job = Job(reference="attention", framework="torch", params={"window": (1024, 0)})
    assert any(min(size["L"], size["S"]) > 1024 + 128 for size in job.suite.spec.tiles)


@pytest.mark.parametrize("fault", [None, "state", "gate"])
def test_a_recurrence_may_round_its_terms_but_not_its_state_at_every_step(fault):
    def kernel(q, k, v, g):
        state, results, g = torch.zeros(()), [], g * 1.05 - 0.05 * g.detach() if fault == "gate" else g
        for query, key, value, gate in zip(*(x.float().unbind(1) for x in (q, k, v, g)), strict=True):
            state = gate.exp()[..., None] * state + key[..., None] * value[..., None, :]
            state = state.bfloat16().float() if fault == "state" else state
            results.append((query[..., None] * state).sum(-2) / 4)
        return torch.stack(results, 1).bfloat16()

    options = {"dtypes": "bfloat16", "shapes": (1, 256, 2, 16), "cases": ["random", "decay.slow"]}
    report = checks.verify(kernel, refops.gated_linear_attention, framework="torch", **options)
    assert [one.quantity for one in report.failures] == {None: [], "state": ["value"], "gate": ["grad"]}[fault], report


@pytest.mark.parametrize("wrong", [None, 1, 2, 3, 5])
def test_the_delta_rules_allowance_for_chunks_hides_no_gradient_that_is_two_percent_off(wrong):
    def kernel(*arrays):
        arrays = [x.float() for x in arrays]
        q, k, v, g, beta, state = (1.02 * x - 0.02 * x.detach() if i == wrong else x for i, x in enumerate(arrays))
        results = []
        for query, key, value, gate, rate in zip(*(x[..., None].unbind(1) for x in (q, k, v, g, beta)), strict=True):
            state = gate[..., None].exp() * state
            state = state + rate[..., None] * key * (value.mT - key.mT @ state)
            results.append((query * state).sum(-2) / 4)
        return torch.stack(results, 1).bfloat16()

    options = {"dtypes": "bfloat16", "shapes": (2, 130, 2, 16), "cases": ["random"], "framework": "torch"}
    report = checks.verify(lambda q, k, v, g, b, s: kernel(q, k, v, g, b, s), refops.gated_delta_rule, **options)
    assert [one.at[0] for one in report.failures] == ([] if wrong is None else [wrong]), report
