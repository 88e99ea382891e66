"""A PyTorch function as the reference."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from tests.helpers import is_close, kinds, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional
FEW = ["random", "example"]


def randn(*shape, seed=0, dtype=torch.float32):
    return torch.tensor(normal(*shape, seed=seed)).to(dtype)


def rms_norm(x, weight, eps):
    y = x.float()
    return (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def scaled_gradient(x, gain):
    return gain * x + (x - gain * x).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_kernel_passes_and_one_per_cent_fails(dtype):
    def check(value=1, gradient=1, **options):
        def kernel(x, weight, eps):
            assert type(eps) is float
            return (F.rms_norm(scaled_gradient(x.float(), gradient), weight.shape, weight.float(), eps) * value).to(
                dtype
            )

        return checks.verify(kernel, rms_norm, randn(16, 64, dtype=dtype), randn(64, dtype=dtype), 1e-6, **options)

    report = check()
    assert report.ok and report.coverage.gradients == ("x", "weight"), report
    assert min(report.coverage.sizes["x[0]"]) == 0 and max(report.coverage.sizes["x[1]"]) > 1000
    assert check(value=1.01, cases=FEW).failures[0].quantity == "value"
    assert [(one.quantity, one.argument) for one in check(gradient=1.01, cases=FEW).failures] == [("grad", "x")]


def test_a_jax_kernel_is_held_to_it():
    x, weight = jnp.asarray(normal(8, 32)), jnp.asarray(normal(32))
    kernel = lambda x, weight, eps: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight
    assert checks.verify(kernel, rms_norm, x, weight, 1e-6, cases=[*FEW, "small"]).ok
    assert not checks.verify(lambda x, w, eps: kernel(x, w, 1e-5), rms_norm, x, weight, 1e-6, cases=["small"]).ok


@pytest.mark.parametrize(("slope", "ok"), [(0.0, True), (0.5, True), (1.0, True), (2.0, False)])
def test_any_valid_subgradient_passes(slope, ok):
    kernel = lambda x: torch.where(x == 0, slope * x, torch.relu(x))
    assert checks.verify(kernel, torch.relu, randn(64), cases=["zeros"]).ok == ok


def test_the_examples_do_not_narrow_the_domain_and_arg_does():
    x = randn(8, 16).abs()
    report = checks.verify(torch.clone, torch.relu, x, cases=FEW)
    assert not report.ok and "checks.arg(arg0, low=0)" in str(report)
    assert checks.verify(torch.clone, torch.relu, checks.arg(x, low=0), order=0, cases=[*FEW, "zeros", "large"]).ok


def test_the_reference_narrows_it():
    x = randn(8, 16).abs()
    assert checks.verify(lambda x: x.abs().log(), torch.log, x, cases=FEW).ok
    assert not checks.verify(lambda x: (x + 1e-4).log(), torch.log, x, cases=["random", "small"]).ok


def test_a_case_on_which_it_raises_is_counted_and_is_no_pass():
    def reference(x):
        if x.abs().max() > 20:
            raise ValueError("too large")
        return x.tanh()

    report = checks.verify(torch.tanh, reference, randn(4, 8), cases=["random", "large.300"])
    assert report.ok and list(report.coverage.outside) == ["large.300"] and "too large" in str(report)
    assert not checks.verify(torch.tanh, reference, randn(4, 8), cases=["large.300"]).ok


def test_it_may_loop_and_branch_on_data():
    def reference(x):
        rows = [row * 2 if row.sum().item() > 0 else -row for row in x]
        return torch.stack(rows)

    def kernel(x, limit=0):
        return torch.where(x.sum(-1, keepdim=True) > limit, 2 * x, -x)

    assert checks.verify(kernel, reference, randn(16, 8), cases=[*FEW, "ragged.7"]).ok
    assert not checks.verify(lambda x: kernel(x, 2), reference, randn(16, 8), cases=FEW).ok


def test_a_cast_to_a_narrower_type_is_part_of_the_function():
    x, reference = randn(64, 8), lambda x: x.bfloat16().float() * 3
    assert is_close(x.bfloat16().float() * 3, reference, x)
    assert not is_close(x * 3, reference, x)


def test_autocast_sets_the_precision():
    def reference(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ w

    x, w = randn(64, 32), randn(32, 64, seed=1)
    assert is_close(reference(x, w), reference, x, w) and is_close((x @ w).bfloat16(), reference, x, w)
    assert not is_close((1.01 * x @ w).bfloat16(), reference, x, w)


@pytest.mark.parametrize("gain", [1, 1.02])
def test_a_wider_result_is_a_note_and_is_judged(gain):
    logits, labels = randn(32, 20, dtype=torch.bfloat16), torch.arange(32) * 7 % 20
    kernel = lambda x, y: F.cross_entropy(x.float(), y) * gain
    report = checks.verify(kernel, F.cross_entropy, logits, labels, cases=[*FEW, "ragged.7", "pooled"])
    assert report.ok == (gain == 1) and "dtype" in kinds(report.notes), report


def paged(q, pages, table, lengths, off=0):
    k = pages[table].flatten(1, 2)
    is_live = torch.arange(k.shape[1]) < lengths[:, None] + off
    return (torch.where(is_live, (k @ q[..., None])[..., 0], -torch.inf).softmax(1)[..., None] * k).sum(1)


def test_a_page_table_keeps_its_meaning():
    examples = randn(2, 8), randn(12, 4, 8), torch.tensor([[3, 7, 9], [11, 0, 5]]), torch.tensor([10, 7])
    report = checks.verify(paged, paged, *examples, cases=[*FEW, "ragged", "single"])
    assert report.ok and not report.coverage.outside and len(report.coverage.sizes["q[1]"]) > 2, report
    assert not checks.verify(lambda *args: paged(*args, off=1), paged, *examples, cases=["random"]).ok


def test_dimensions_of_one_size_are_told_apart():
    kernel = lambda a, b: a[:, : len(a)] @ b[: len(a)]
    report = checks.verify(kernel, torch.matmul, randn(8, 8), randn(8, 8), cases=["ragged"])
    assert not report.ok and len(report.coverage.sizes) == 3


def test_one_that_both_frameworks_can_run_is_read_as_its_examples_are():
    """PyTorch divides a variance by n - 1, and JAX by n."""
    x, reference = randn(4, 8), lambda x: x.var(-1)
    assert checks.verify(lambda x: torch.var(x, -1), reference, x, cases=FEW).ok
    assert not checks.verify(lambda x: torch.var(x, -1, correction=0), reference, x, cases=FEW).ok
    assert np.allclose(refops.oracle(reference)(x), x.double().var(-1), 1e-14, 0)
    assert np.allclose(refops.oracle(reference)(x.numpy()), x.double().var(-1, correction=0), 1e-14, 0)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: F.dropout(x, 0.5), "draws random numbers"),
        (lambda x: torch.matmul(x, x), "cannot be run on"),
        (lambda x: None, "returns no array"),
    ],
)
def test_one_that_cannot_serve_is_refused(reference, message):
    with pytest.raises(ValueError, match=message):
        checks.verify(torch.clone, reference, randn(4, 8))


def test_a_large_result_gets_the_same_verdict(judged_on):
    x, weight = randn(256, 512, dtype=torch.bfloat16), randn(512, dtype=torch.bfloat16)
    result = F.rms_norm(x, (512,), weight, 1e-6)
    assert is_close(result, rms_norm, x, weight, kwargs={"eps": 1e-6})
    assert not is_close(result * 1.01, rms_norm, x, weight, 1e-6)
    result[200, 7] += 1
    assert not is_close(result, rms_norm, x, weight, 1e-6)


def test_a_sweep_takes_it():
    reference = lambda x: torch.tanh(x.float()).to(x.dtype)
    options = {"dtype": "bfloat16", "framework": "torch", "order": 0}
    swept = checks.sweep(torch.tanh, reference, **options)
    assert swept.ok and swept.count == 2**16 and swept.value.max_ulp < 1
    assert not checks.sweep(lambda x: torch.where(x == 3, 0, x.tanh()), reference, **options).ok


def test_the_oracle_takes_it_and_refops_does_not_import_pytorch():
    found = refops.oracle(lambda x: torch.exp(x.float()) - 1)(torch.tensor([2.0**-30], dtype=torch.bfloat16))
    assert found.dtype == np.float64 and found == pytest.approx(2.0**-30, rel=1e-6)
    code = "import refops, sys; refops.oracle(refops.exp)(1.0); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("has_a_gradient", [True, False])
def test_no_large_case_stays_in_memory_beside_the_next(has_a_gradient, monkeypatch):
    monkeypatch.setattr("checks.judge.backends.HOST_BESIDE_A_GPU", (0, 0, 0))
    monkeypatch.setattr("checks.judge.backends.HOST_ALONE", (0, 0, 0))
    monkeypatch.setattr("checks.kernels.runner._WORTH_A_COLLECTION", 0)
    monkeypatch.setattr("checks.judge.slices.LARGEST_ON_A_CPU", 2**9)
    x, counts = randn(6, 1, 11 + has_a_gradient, 11), []
    reference = lambda x: F.avg_pool2d(x, 11)  # it refuses the small arrays on which rows are tried first

    def kernel(own):
        counts.append(len({y.unsafe_buffer_pointer() for y in jax.live_arrays() if y.shape == x.shape}))
        return reference(own if has_a_gradient else own.detach())

    assert checks.verify(kernel, reference, x, shapes=x.shape, cases=["random"]).ok
    assert max(counts) <= 3  # the case, its tangent and its gradient


@pytest.mark.parametrize("keeps", [True, False])
def test_a_mask_of_scores_hides_the_start_of_a_row_whichever_value_keeps(keeps):
    def reference(x, mask):
        return x.masked_fill(~mask if keeps else mask, -torch.inf).softmax(-1)

    def for_right_padding(x, mask):
        lengths = (mask == keeps).sum(-1, keepdim=True)
        return x.masked_fill(torch.arange(x.shape[-1]) >= lengths, -torch.inf).softmax(-1)

    x, mask = randn(4, 16), (torch.arange(16) < torch.tensor([[3], [16], [9], [12]])) == keeps
    assert checks.verify(reference, reference, x, mask, cases=[*FEW, "masked.padded"]).ok
    assert checks.verify(for_right_padding, reference, x, mask, cases=FEW).ok
    assert not checks.verify(for_right_padding, reference, x, mask, cases=["masked.padded"]).ok
    finite = lambda x, mask: reference(torch.where(x == -torch.inf, 0, x), mask)
    everywhere = torch.full_like(mask, keeps)
    assert not checks.verify(finite, reference, x, everywhere, cases=["masked.leading"]).ok


@pytest.mark.parametrize(("accumulator", "ok"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_float32_loop_in_the_reference_is_a_sum(accumulator, ok):
    def in_chunks(x, dtype=torch.float32):
        total = x.new_zeros(len(x), dtype=dtype)
        for part in x.float().chunk(128, -1):
            total = total + part.sum(-1).to(dtype)
        return total.to(x.dtype)

    x = randn(512, 256, dtype=torch.bfloat16)
    assert is_close(in_chunks(x, accumulator), in_chunks, x) == ok


def test_the_total_of_a_loop_and_a_stream_that_is_read_may_be_rounded():
    def shifted_sum(x, stored=torch.float32):
        return (sum(x.float().unbind(0)).to(stored).float() - 224).to(x.dtype)

    def residual(x, dtype=torch.float32):
        y = x.to(dtype)
        for _ in range(32):
            y = y + y.tanh() / 16
        return y.to(x.dtype)

    x = (1 + randn(256, 512) / 8).bfloat16()
    assert is_close(shifted_sum(x, torch.bfloat16), shifted_sum, x)
    assert is_close(residual(x, torch.bfloat16), residual, x)


def test_grouped_heads_are_tried_if_the_reference_takes_them():
    def by_modulo(q, k, v):
        heads = torch.arange(q.shape[1]) % k.shape[1]
        return F.scaled_dot_product_attention(q, k[:, heads], v[:, heads])

    reference = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    examples, options = [randn(3, 2, 5, 4, seed=i) for i in range(3)], {"cases": ["grouped"], "order": 0}
    assert checks.verify(reference, reference, *examples, **options).ok
    assert not checks.verify(by_modulo, reference, *examples, **options).ok


def test_a_masked_sequence_is_told_from_a_head_of_its_size():
    reference = lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -torch.inf).softmax(-1) @ v
    q, mask = randn(3, 2, 8, 8), torch.ones(3, 2, 8, 8, dtype=torch.bool)
    sizes = checks.verify(reference, reference, q, q, q, mask, cases=["ragged.33"], order=0).coverage.sizes
    assert (sizes["q[2]"], sizes["k[2]"], sizes["q[3]"]) == ((33,), (33,), (8,))


def test_a_weight_gradient_is_summed_over_thousands_of_rows():
    def kernel(x, weight, accumulator):
        return torch.cat([(part * weight.to(accumulator)).to(x.dtype) for part in x.split(8)])

    x, weight, cases = randn(8, 16).bfloat16(), randn(16).bfloat16(), ["tall+one_sign.4099.positive"]
    assert checks.verify(
        lambda x, weight: kernel(x, weight.float(), torch.float32), torch.mul, x, weight, cases=cases
    ).ok
    assert not checks.verify(lambda x, weight: kernel(x, weight, x.dtype), torch.mul, x, weight, cases=cases).ok


def test_a_label_that_the_reference_ignores_is_tried_though_no_example_has_it():
    def counts_ignored(logits, labels):
        return F.cross_entropy(logits, labels, reduction="sum") / len(labels)

    def in_jax(logits, labels):
        kept = labels != -100
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[1])).sum() / kept.sum()

    logits, labels, cases = randn(8, 16), torch.tensor([3, 1, 4, 1, 5, 9, 2, 6]), [*FEW, "ignored"]
    in_torch = lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()
    for reference in (in_torch, in_jax):
        assert checks.verify(F.cross_entropy, reference, logits, labels, cases=cases).ok
        report = checks.verify(counts_ignored, reference, logits, labels, cases=cases)
        assert {one.case for one in report.failures} == {"ignored"} and ", low=0)" in str(report)
    assert checks.verify(counts_ignored, in_torch, logits, checks.arg(labels, low=0), effort="quick").ok


def test_the_label_that_pytorch_ignores_by_default_is_due_though_no_example_has_it():
    def report(labels, **setting):
        kernel = lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum", **setting) / len(labels)
        reference = lambda logits, labels: F.cross_entropy(logits, labels, **setting)
        return checks.verify(kernel, reference, randn(4, 16), torch.tensor(labels), cases=["random", "ignored"])

    unasked = report([3, 1, 4, 1])
    assert [(one.case, one.reach) for one in unasked.failures] == [("ignored", "ordinary")]
    assert not report([3, 1, 4, -100]).ok and not report([3, 1, 4, 1], ignore_index=-1).ok


def test_no_label_is_ignored_unless_the_reference_names_it():
    def reference(logits, labels):
        return -logits.log_softmax(-1)[torch.arange(len(labels)), labels]

    with pytest.raises(ValueError, match="No case is left"):
        checks.verify(reference, reference, randn(4, 128), torch.tensor([3, 1, 4, 1]), cases=["ignored"])


def test_two_masked_operands_meet_where_minus_infinity_is_a_mask():
    naive = lambda x, y: torch.maximum(x, y) + (-(x - y).abs()).exp().log1p()
    x, y = randn(64), randn(64, seed=1)
    assert checks.verify(torch.logaddexp, torch.logaddexp, x, y, cases=["masked"]).ok
    assert [one.case for one in checks.verify(naive, torch.logaddexp, x, y, cases=["masked"], order=0).failures] == [
        "masked.both"
    ]
    with pytest.raises(ValueError, match="No case is left"):
        checks.verify(torch.add, torch.add, x, y, cases=["masked"])


def test_erfc_keeps_its_tail_alone_and_need_not_inside_a_formula():
    x, cases = randn(256), ["random", "large", "large_mean"]
    assert checks.verify(torch.erfc, torch.erfc, x, cases=cases).ok
    assert not checks.verify(lambda x: 1 - torch.erf(x), torch.erfc, x, cases=cases).ok
    gelu = lambda x: x * torch.erfc(-x / 2**0.5) / 2
    assert checks.verify(lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2, gelu, x, cases=cases).ok


@pytest.mark.full_effort
def test_a_half_type_accumulator_stalls_in_a_huge_row():
    def kernel(x, dtype):
        lanes = x.new_zeros(len(x), 64, dtype=dtype)
        for block in x.split(64, -1):
            lanes[:, : block.shape[1]] += block
        return lanes.float().sum(-1).to(x.dtype)

    def check(dtype):
        reference, x = lambda x: x.float().sum(-1).to(x.dtype), randn(8, 64, dtype=torch.bfloat16)
        return checks.verify(lambda x: kernel(x, dtype), reference, x, cases=["huge+one_sign.x1.positive"], order=0)

    assert check(torch.float32).ok and not check(torch.bfloat16).ok
