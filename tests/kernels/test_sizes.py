"""Default runs cross real tiles, large cases are judged on a device, and the effort can be chosen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.cases import sizes
from checks.core.words import Effort
from checks.judge import slices
from checks.kernels.job import Job
from tests.helpers import normal

pytestmark = pytest.mark.full_effort


def planned(reference, *examples, **fields):
    """The shapes of each case, without running any."""
    job = Job(
        reference=reference, framework="numpy", examples=examples, dtype=None if examples else "float32", **fields
    )
    return job, {entry.name: entry.shapes for entry in job.suite.entries()}


def longest(shapes, argument, axis):
    return max(own[argument][axis] for own in shapes.values())


def test_each_dimension_of_a_product_passes_the_grid_limit():
    _, shapes = planned(refops.matmul)
    assert min(longest(shapes, 0, 0), longest(shapes, 0, 1), longest(shapes, 1, 1)) > 2**16
    assert min(*shapes["tiled.all"][0], *shapes["tiled.all"][1]) > 256 and shapes["powers.all"] == ((512, 512),) * 2


def test_attention_gets_long_unequal_wide_and_grouped_inputs():
    _, shapes = planned(refops.attention, params={"causal": True})
    found = [(*q, k[1], k[2]) for q, k, _ in shapes.values()]
    batches, heads, queries, widths, groups, keys = zip(*found, strict=True)
    assert min(map(max, (batches, heads, queries, keys))) > 2**16 and {32, 64, 128} <= set(widths)
    assert {np.sign(n - m) for n, m in zip(queries, keys, strict=True) if min(n, m) > 128} == {-1, 0, 1}
    assert {h // g for h, g in zip(heads, groups, strict=True)} == {1, 2, 3, 4}


def test_every_axis_of_a_composition_grows_and_none_grows_into_gigabytes():
    _, shapes = planned(lambda x: jnp.cumsum(x, 1), normal(2, 80, 3, 32))
    assert [longest(shapes, 0, axis) > 2**16 for axis in range(4)] == [True, True, False, True]  # 3 may be heads
    job, shapes = planned(lambda x: (x[:, None, None] * x[:, None] * x).sum(), normal(6))
    assert max(job.suite.cost(own).largest for own in shapes.values()) < 2**23


def test_sizes_shrink_to_one_beside_labels_which_stay_in_range():
    loss = lambda x, w, labels: refops.cross_entropy(refops.linear(x, w), labels)
    job, shapes = planned(loss, normal(6, 32), normal(96, 32), np.array([3, 1, -100, 3, 95, 0]))
    assert shapes["single.all"] == ((1, 1), (1, 1), (1,)) and longest(shapes, 1, 0) > 2**16
    for case in job.suite.cases(["single", "ragged"]):
        _, w, labels = case.arrays
        assert ((labels == -100) | (labels >= 0) & (labels < len(w))).all()


def test_offsets_divide_their_dimension_at_any_size():
    reference = lambda x, ends: jnp.cumsum(x, 0)[ends[1:] - 1]
    job, _ = planned(reference, normal(12, 5), np.array([0, 3, 7, 12]))
    made = [case.arrays for case in job.suite.cases(["random", "ragged", "single", "tall"])]
    assert len({len(x) for x, _ in made}) > 2 and len({len(ends) for _, ends in made}) > 2
    assert all(ends[0] == 0 and ends[-1] == len(x) and (np.diff(ends) > 0).all() for x, ends in made)


def test_large_examples_run_as_they_are_and_the_other_cases_stay_small():
    job, shapes = planned(refops.rms_norm, normal(1024, 1024), normal(1024))
    assert shapes["example"] == shapes["full"] == ((1024, 1024), (1024,))
    assert shapes["nan"][0][1] == 1024 and job.suite.cost(shapes["nan"]).work <= sizes.USUAL.work


@pytest.mark.parametrize("reference", [refops.softmax, refops.attention, refops.relu], ids=lambda op: op.name)
def test_a_quick_run_has_three_shapes(reference):
    shapes = {entry.shapes for entry in planned(reference, effort=Effort.QUICK)[0].suite.planned()}
    assert len(shapes) == 3 and any(all(n % 16 for shape in own for n in shape) for own in shapes)
    with pytest.raises(ValueError, match="Did you mean 'thorough'"):
        checks.verify(reference, reference, effort="thorogh")


def test_the_examples_run_beside_pinned_shapes():
    a = normal(6, 6)
    report = checks.verify(
        lambda a: 2 * jnp.linalg.cholesky(a),
        jnp.linalg.cholesky,
        a @ a.T + np.eye(6, dtype="f"),
        shapes=(6, 6),
        order=0,
    )
    assert "example" in {result.case for result in report.results if result.verdict == "fail"}


@pytest.mark.parametrize("bits", [32, 64])
def test_a_thorough_run_has_offsets_above_2_to_the_31(torch, bits):
    def kernel(x):
        offsets = torch.arange(len(x), dtype=getattr(torch, f"int{bits}")) * x.stride(0)
        return x.softmax(-1) * (offsets >= 0)[:, None]

    options = {"framework": "torch", "dtypes": "bfloat16", "order": 0, "cases": ["offset"]}
    assert checks.verify(kernel, refops.softmax, **options).ok
    assert checks.verify(kernel, refops.softmax, effort="thorough", **options).ok == (bits == 64)


def test_a_giant_case_needs_a_gpu():
    with pytest.raises(ValueError, match="needs a GPU"):
        checks.verify(jax.nn.relu, refops.relu, cases="giant")
    report = checks.verify(np.abs, refops.abs, framework="numpy", effort="thorough", skip=["offset"])
    assert report.ok and "giant could not run" in str(report)


def test_slices_add_up_to_a_shared_gradient_and_place_a_wrong_element(torch, sliced):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, g: 1.02 * g)

    def run(weigh=lambda w: w, spoil=False):
        def kernel(x, w):
            y = torch.nn.functional.rms_norm(x.float(), w.shape, weigh(w.float()), 1e-6)
            if spoil:
                y = y + (torch.arange(y.numel()).view(y.shape) == 100 * 256 + 7)
            return y.to(x.dtype)

        options = {"framework": "torch", "dtypes": "bfloat16", "shapes": (128, 256), "order": int(not spoil)}
        return checks.verify(kernel, refops.rms_norm, cases=["random.rising"], **options)

    report = run()
    assert report.ok and report.coverage.gradients == ("x", "weight")
    assert {result.elements for result in report.results} == {128 * 256, 129 * 256}
    assert [(finding.quantity, finding.argument) for finding in run(Scaled.apply).failures] == [("grad", "weight")]
    assert [(finding.at, finding.wrong) for finding in run(spoil=True).failures] == [((0, 100, 7), 1)]


def test_a_batch_norm_is_judged_in_slices_of_its_channels(torch, sliced, monkeypatch):
    monkeypatch.setattr("checks.frameworks.torch.formulas._LONG_CHANNEL", 2**12)
    model, x = torch.nn.BatchNorm1d(4), torch.from_numpy(1 + 2 * normal(8, 4, 512))
    parts, part = [], slices._Slicer.part
    monkeypatch.setattr(slices._Slicer, "part", lambda *given: parts.append(part(*given)) or parts[-1])
    report = checks.verify(torch.nn.BatchNorm1d(4), model, x, cases=["example"])
    assert report.ok and report.coverage.gradients == ("input", "weight", "bias")
    assert {own.case.arrays[0].shape for own in parts} == {(8, 2, 512)}
    (finding,) = checks.verify(torch.nn.BatchNorm1d(4, momentum=0.101), model, x, cases=["example"], order=0).failures
    assert finding.wrong == 8  # the running means and variances


def test_tf32_may_lose_more_of_a_filters_gradient_the_longer_its_sum(torch, sliced, monkeypatch):
    def failing(length, loss):
        kernel = lambda x, w: torch.conv1d(x, (1 - loss) * w + loss * w.detach())
        x, w = torch.from_numpy(normal(8, 1, length)), torch.ones(1, 1, 16)
        return {one.quantity for one in checks.verify(kernel, torch.conv1d, x, w, cases=["example"]).failures}

    monkeypatch.setattr("checks.judge.slices.LARGEST_ON_A_CPU", 2**12)
    monkeypatch.setattr("checks.frameworks.torch.reference.is_gpu", lambda device: True)
    monkeypatch.setattr("checks.kernels.explain.Explainer.explained", lambda self, subject, attempt, seen: seen)
    monkeypatch.setattr("checks.truth.sums._TRUNCATION_PER_TERM", 2**5 / 12)  # as if the sums were 32 times as long
    assert not failing(2**12, 0.012)
    assert "grad" in failing(2**12, 0.1) and "grad" in failing(2**8, 0.012)


def test_the_mean_of_slices_counts_the_rows_that_are_kept(sliced, monkeypatch):
    monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", 0)
    x, labels = normal(64, 512), np.where(np.arange(64) < 30, -100, np.arange(64))
    loss = refops.cross_entropy(x, labels, reduction="mean")
    checks.assert_close(loss, refops.cross_entropy, x, labels, params={"reduction": "mean"})
    with pytest.raises(AssertionError):
        checks.assert_close(loss * 1.001, refops.cross_entropy, x, labels, params={"reduction": "mean"})


def test_rows_that_depend_on_each_other_are_not_sliced(sliced, monkeypatch):
    monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", 0)
    x, reference = normal(64, 512), lambda x: x / jnp.abs(x).max()
    assert checks.assert_close(reference(x), reference, x).ok


def test_a_long_recurrence_is_judged_on_a_device(sliced):
    def recurrence(x, forgets=10**6):
        step = lambda state, now: (state := 0.9 * state * (now[1] % forgets > 0) + now[0], state)
        return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, jnp.arange(len(x))))[1]

    options = {"shapes": (200, 4), "cases": ["random.rising"], "order": 0}
    assert checks.verify(recurrence, recurrence, normal(3, 4), **options).ok
    (finding,) = checks.verify(lambda x: recurrence(x, 128), recurrence, normal(3, 4), **options).failures
    assert finding.at[1] >= 128


def test_a_recurrence_need_not_read_a_gate_that_meets_only_zeros():
    def recurrence(x, gate):
        step = lambda state, now: (state * jnp.tanh(now[1]) + now[0],) * 2
        return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, gate))[1]

    x, gate = normal(4, 3), normal(4, 3)
    gate[0, 1] = np.nan
    checks.assert_close(recurrence(x, np.nan_to_num(gate)), recurrence, x, gate)
    gate[1, 2] = np.nan
    with pytest.raises(AssertionError, match="where NaN is due"):
        checks.assert_close(recurrence(x, np.nan_to_num(gate)), recurrence, x, gate)


def test_a_recurrence_is_also_given_a_long_memory():
    def recurrence(x, gate, forgets=10**6):
        def step(state, now):
            x, gate, time = now
            state = jnp.where(time == forgets, 0, state) * jnp.exp(jax.nn.log_sigmoid(gate) / 12) + x
            return state, state

        return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, gate, jnp.arange(len(x))))[1]

    _, shapes = planned(recurrence, normal(8, 4), normal(8, 4), effort=Effort.QUICK)
    assert {"tiled+one_sign.all.positive", "tiled+one_sign.all.negative"} <= set(shapes)
    options = {"cases": ["tiled+one_sign.all.positive"], "order": 0}
    assert checks.verify(recurrence, recurrence, normal(8, 4), normal(8, 4), **options).ok
    assert not checks.verify(lambda x, g: recurrence(x, g, 128), recurrence, normal(8, 4), normal(8, 4), **options).ok


def test_the_examples_are_also_tried_with_an_odd_batch():
    def in_chunks(x, w):
        """A wide result is made in four chunks of rows, and the remainder is forgotten."""
        rows = len(x) // 4 * 4 if len(w) > 3 * w.shape[1] and len(x) > 8 else len(x)
        return np.concatenate([x[:rows] @ w.T, np.zeros((len(x) - rows, len(w)), x.dtype)])

    report = checks.verify(in_chunks, lambda x, w: x @ w.T, normal(8, 32), normal(100, 32), cases=["tall"])
    assert [finding.case for finding in report.failures] == ["tall.odd"]


@pytest.fixture
def small_giant(monkeypatch):
    """The last case of a default run on a GPU, at a size that the CPU can hold."""
    monkeypatch.setattr(sizes, "GIANT", 2**21 + 2**14)
    monkeypatch.setattr(slices, "LARGEST_ON_A_CPU", 2**16)
    monkeypatch.setattr(Job, "is_judged_on_a_gpu", lambda job, device: True)
    monkeypatch.setattr("checks.frameworks.torch.arrays.TorchArrays.free_gpu_memory", lambda arrays: 2**27)
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)


def test_the_last_rows_of_a_giant_case_are_judged_in_value_and_gradient(torch, small_giant):
    def wrapping(x, weight):
        is_beyond = torch.arange(x.numel()).view(x.shape) >= 2**21
        return torch.where(is_beyond, x.detach(), x) * weight

    examples = torch.randn(8, 64).bfloat16(), torch.randn(64).bfloat16()
    assert checks.verify(torch.mul, lambda x, weight: x * weight, *examples, cases="giant.end").ok
    (finding,) = checks.verify(wrapping, lambda x, weight: x * weight, *examples, cases="giant.end").failures
    assert (finding.quantity, finding.argument, finding.reach) == ("grad", "x", "edge")


@pytest.mark.parametrize("wraps", [False, True])
def test_a_giant_case_whose_rows_cannot_be_judged_apart_still_shows_an_unwritten_end(torch, small_giant, wraps):
    def kernel(x):
        y = torch.empty_like(x)
        written = 2**21 if wraps else None
        y.view(-1)[:written] = x.flip(0).view(-1)[:written]
        return y

    report = checks.verify(kernel, lambda x: x.flip(0), torch.randn(8, 64).bfloat16(), cases=["random", "giant.end"])
    assert [(one.case, one.kind, one.reach) for one in report.failures] == [("giant.end", "nan", "edge")] * wraps
    assert wraps or "Not checked: the numbers of more than 2^31 elements" in str(report)


def test_a_cache_is_made_giant_if_the_batch_cannot_be(torch, small_giant):
    def kernel(k, slots, cache):
        if slots.max() * cache.stride(0) >= 2**21:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return reference(k, slots, cache)

    reference = lambda k, slots, cache: cache.index_copy(0, slots, k)
    examples = torch.randn(24, 4, 32), torch.randperm(1024)[:24], torch.randn(1024, 4, 32)
    report = checks.verify(kernel, reference, *examples, cases=["random", "giant.end"], order=0)
    assert [(one.case, one.kind) for one in report.failures] == [("giant.end", "raised")]


def test_a_giant_case_is_left_out_if_its_workers_share_of_the_gpu_is_too_small(torch, small_giant, monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", "8")
    report = checks.verify(torch.tanh, torch.tanh, torch.randn(8, 64), cases=["random", "giant.end"], order=0)
    assert report.ok and "of free memory on the GPU for each of 8 workers" in str(report)


@pytest.mark.parametrize("rows", [8, 512], ids=["whole", "in slices"])
@pytest.mark.parametrize("reduce", [lambda y: y, jnp.mean], ids=["rows", "mean"])
def test_a_zero_in_a_gradient_that_all_rows_add_to_may_be_noise_unless_it_is_masked(sliced, rows, reduce):
    times_zero, masked = np.arange(8)[:, None] < 3, np.arange(8)[:, None] >= 5  # too many to carry a row
    reference = lambda x, w: reduce(jnp.where(masked, 0, jnp.square(x) * w * (~times_zero).astype(x.dtype)))

    def failures(where, share):
        noisy = jax.custom_vjp(lambda w: w)
        noisy.defvjp(lambda w: (w, None), lambda _, g: (g + where * share * abs(g).max(),))
        kernel = lambda x, w: reference(x, noisy(w))
        return checks.verify(kernel, reference, normal(rows, 8, 8), normal(8, 8), cases=["example"]).failures

    assert not failures(times_zero, 5e-7)
    assert [finding.at for finding in failures(times_zero, 1e-5)] == [(1, 0, 0)]
    assert [finding.at for finding in failures(masked, 5e-7)] == [(1, 5, 0)]
