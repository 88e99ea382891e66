"""A generated case that the user's own reference fails as badly says nothing against the kernel."""

import dataclasses

import pytest

import checks
from checks.judge.controls import AsWritten


def test_a_layout_that_the_reference_cannot_take_either_is_a_note(torch):
    flat = lambda x: x.view(-1) * 2
    report = checks.verify(flat, flat, torch.randn(8, 16), cases="strided", order=0)
    assert report.ok and "The reference itself raises on this layout too" in str(report)
    assert not checks.verify(flat, lambda x: x.reshape(-1) * 2, torch.randn(8, 16), cases="strided", order=0).ok


@pytest.mark.parametrize("rows", [8, 4096])
def test_a_miss_that_the_reference_shares_is_a_note_and_any_further_fault_is_not(torch, rows):
    norm = lambda x: x.norm(dim=-1, keepdim=True)
    ratio = lambda x: (x * x).sum(-1) / norm(x)[:, 0]  # in float16, the squares overflow
    x, options = torch.randn(8, 64).half(), {"cases": ["random", "large.300"], "order": 0, "shapes": (rows, 64)}
    report = checks.verify(ratio, ratio, x, **options)
    assert report.ok and any("as the reference" in r.allowances for r in report.results)
    wide = lambda x: ratio(x.float()).to(x.dtype)
    assert not checks.verify(ratio, wide, x, **options).ok
    assert not checks.verify(lambda x: ratio(x).nan_to_num(posinf=0), ratio, x, **options).ok


def test_the_examples_count_in_full(torch):
    ratio = lambda x: (x * x).sum(-1) / x.norm(dim=-1)
    assert not checks.verify(ratio, ratio, 300 * torch.randn(8, 64).half(), cases="example", order=0).ok


@pytest.mark.parametrize("rows", [64, 8192])
def test_a_reference_that_comes_out_too_small_excuses_no_kernel_that_is_too_large(torch, rows, monkeypatch):
    run, times = AsWritten.run, lambda factor: lambda x: (x.float().tanh() * factor).to(x.dtype)

    def too_small(control, case, quantity):
        outcome = run(control, case, quantity)
        return dataclasses.replace(
            outcome, values=[(y.astype("float32") * 0.988).astype(y.dtype) for y in outcome.values]
        )

    monkeypatch.setattr(AsWritten, "run", too_small)
    x, options = torch.randn(8, 64).bfloat16(), {"cases": ["random"], "order": 0, "shapes": (rows, 64)}
    assert checks.verify(times(0.988), times(1), x, **options).ok
    assert not checks.verify(times(1.012), times(1), x, **options).ok
