"""Tame examples hide faults, so integers, masks, buffers and scales are varied. Each wrong kernel has a sound twin."""

import copy
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import checks
from tests.helpers import normal, with_gradient


def assert_found(reference, wrong, *examples, **options):
    """The fault is one that the examples do not show. Returns its first finding."""
    options = {"order": 0, "effort": "quick"} | options
    sound = checks.verify(reference, reference, *examples, **options)
    assert sound.ok, str(sound)
    report = checks.verify(wrong, reference, *examples, **options)
    assert report.failures and report.failures[0].reach == "ordinary", str(report)
    assert "To paste, to accept" not in str(report) or report.failures[-1].reach == "edge"
    return report.failures[0]


@pytest.mark.parametrize("dtype", ["bool", "int64"])
@pytest.mark.parametrize("assumes", ["ones", "padding on the right", "padding on the left", "no holes"])
def test_a_mask_of_ones_gets_holes_and_padding_on_either_side(torch, dtype, assumes):
    def pooled(x, mask):
        return (x * mask[..., None]).sum(1)

    def wrong(x, mask):
        place, count = torch.arange(mask.shape[1]), mask.sum(1, keepdim=True)
        first = {"ones": 0, "padding on the right": 0, "padding on the left": mask.shape[1] - count}.get(assumes)
        first = mask.int().argmax(1, keepdim=True) if first is None else first
        return pooled(x, (place >= first) & (place < first + count) | (assumes == "ones"))

    found = assert_found(pooled, wrong, torch.randn(4, 12, 8), torch.ones(4, 12, dtype=getattr(torch, dtype)))
    assert "masked" in found.case


@pytest.mark.parametrize("reads", ["nothing", "the first"])
def test_positions_from_arange_are_shifted_and_shuffled(torch, reads):
    turned = lambda x, positions: x * torch.cos(positions[..., None] * 0.1)
    start = lambda positions: positions[:, :1] * (reads == "the first")
    wrong = lambda x, positions: turned(x, start(positions) + torch.arange(x.shape[1]))
    assert_found(turned, wrong, torch.randn(2, 12, 8), torch.arange(12).repeat(2, 1))


def test_small_ids_are_varied_up_to_the_tables_end(torch):
    looked_up = lambda table, ids: table[ids]
    wrong = lambda table, ids: table[ids.clamp(max=max(len(table) - 2, 0))]
    assert_found(looked_up, wrong, torch.randn(300, 8), torch.tensor([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]]))


def test_the_label_minus_100_is_ordinary_unless_it_is_ruled_out(torch):
    loss = lambda x, labels: torch.nn.functional.cross_entropy(x, labels)
    wrong = lambda x, labels: loss(x, labels.clamp(min=0))
    x, labels = torch.randn(12, 40), torch.randint(40, (12,))
    assert "ignored" in assert_found(loss, wrong, x, labels).case
    assert checks.verify(wrong, loss, x, checks.arg(labels, low=0), order=0, effort="quick").ok


def test_lengths_that_fill_their_rows_are_shortened(torch):
    summed = lambda x, lengths: (x * (torch.arange(x.shape[1]) < lengths[:, None])).sum(1)
    assert_found(summed, lambda x, lengths: x.sum(1), torch.randn(4, 24), torch.full((4,), 24))


@pytest.mark.parametrize("fails_on", ["an empty one", "more of them", "a single one", "a long one"])
def test_packed_sequences_get_more_fewer_empty_and_long(torch, fails_on):
    def running(x, offsets):
        return torch.cat([part.cumsum(0) for part in x.split(offsets.diff().tolist())])

    def wrong(x, offsets):
        lengths = offsets.diff()
        ways = [lengths.min() == 0, len(lengths) > 4, len(lengths) == 1, lengths.max() > 128]
        return running(x, offsets) * (
            1.1 if ways[["an empty one", "more of them", "a single one", "a long one"].index(fails_on)] else 1
        )

    examples = torch.randn(40, 8), torch.tensor([0, 10, 25, 40])
    assert checks.verify(running, running, *examples, order=0).ok
    assert not checks.verify(wrong, running, *examples, order=0).ok


def test_a_batch_of_one_is_varied():
    first_only = lambda x: np.broadcast_to(2 * x[:1], x.shape)
    assert_found(lambda x: 2 * x, first_only, normal(1, 12, 16), framework="numpy")


def test_fresh_running_statistics_are_varied(torch):
    class Forgetful(torch.nn.BatchNorm1d):
        def forward(self, x):
            return x / (1 + self.eps) ** 0.5 * self.weight + self.bias

    plain, x = torch.nn.BatchNorm1d(16).eval(), torch.randn(12, 16)
    assert checks.verify(copy.deepcopy(plain), plain, x, order=0, effort="quick").ok
    assert [r.case for r in checks.verify(Forgetful(16).eval(), plain, x, order=0, effort="quick").failures] == [
        "buffers"
    ]


def test_a_ladder_of_scales_reaches_a_branch_that_the_size_of_the_whole_input_chooses():
    def kernel(x):
        return x * (2.01 if 0.07 < np.sqrt(np.mean(x * x)) < 0.2 else 2) if x.size else x

    assert_found(lambda x: 2 * x, kernel, normal(12, 16), framework="numpy", effort="default")


@pytest.mark.parametrize("classes", [40, 8000])
def test_confident_rows_show_a_probability_that_is_rounded_before_one_is_subtracted(torch, classes):
    reference = lambda x, labels: torch.nn.functional.cross_entropy(x.float(), labels, reduction="none")

    def fused(rounds_early):
        class Loss(torch.autograd.Function):
            @staticmethod
            def forward(context, x, labels):
                context.save_for_backward(x, labels)
                return reference(x, labels)

            @staticmethod
            def backward(context, g):
                x, labels = context.saved_tensors
                weights = x.float().softmax(-1)
                weights = weights.to(x.dtype).float() if rounds_early else weights
                hot = torch.arange(x.shape[1]) == labels[:, None]
                return ((weights - hot.float()) * g[:, None]).to(x.dtype), None

        return Loss.apply

    stepwise = lambda x, labels: torch.nn.functional.cross_entropy(x, labels, reduction="none").float()
    examples = torch.randn(16, classes).bfloat16(), torch.randint(classes, (16,))
    run = lambda kernel: checks.verify(
        kernel, reference, *examples, cases=["random", "confident"], shapes=(16, classes)
    )
    assert run(fused(rounds_early=False)).ok and run(stepwise).ok
    assert [(r.case, r.quantity) for r in run(fused(rounds_early=True)).failures] == [("confident", "grad")]


@pytest.mark.full_effort
def test_an_error_that_grows_with_the_batch_shows_a_half_accumulator(torch):
    reference = lambda x, weight: (x.float() * weight.float()).to(x.dtype)

    def kept_in(dtype):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(context, x, weight):
                context.save_for_backward(x, weight)
                return reference(x, weight)

            @staticmethod
            def backward(context, g):
                x, weight = context.saved_tensors
                total = torch.zeros_like(weight, dtype=dtype)
                for block in (g.float() * x.float()).split(64):
                    total = (total + block.sum(0)).to(dtype)
                return reference(g, weight), total.to(weight.dtype)

        return Scaled.apply

    examples = torch.randn(32, 16).bfloat16(), torch.randn(16).bfloat16()
    assert checks.verify(kept_in(torch.float32), reference, *examples).ok
    report = checks.verify(kept_in(torch.bfloat16), reference, *examples)
    assert "accumulator" in report.failures[0].cause and report.failures[0].reach == "ordinary"
    assert "To paste" not in str(report)


def test_what_never_varied_is_printed(torch):
    layer = torch.nn.Linear(16, 8)
    report = checks.verify(copy.deepcopy(layer), layer, torch.randn(12, 16), order=0, effort="quick")
    assert "input[1]" in report.coverage.fixed and not {"input", "input[0]", "weight"} & set(report.coverage.fixed)
    assert "Never varied: input[1]" in str(report)


def test_ids_reach_the_end_of_a_table_that_is_too_large_to_be_drawn_whole(torch):
    table, ids = torch.randn(4096, 512), torch.tensor([7, 2, 9, 4])
    run = lambda kernel: checks.verify(
        kernel, lambda table, ids: table[ids], table, ids, cases="random", shapes=[(4096, 512), (4,)], order=0
    )
    assert run(lambda table, ids: table[ids]).ok
    assert not run(lambda table, ids: table[ids.clamp(max=4000)]).ok


def test_written_slots_stay_distinct_in_a_large_cache(torch):
    def kernel(cache, rows, slots):
        assert len(slots.unique()) == len(slots)
        return cache.index_put((slots,), rows)

    examples = torch.randn(256, 8192), torch.randn(200, 8192), torch.randperm(256)[:200]
    report = checks.verify(
        kernel, lambda cache, rows, slots: cache.index_put((slots,), rows), *examples, cases="random"
    )
    assert report.ok and any(r.case == "random" and r.verdict == "pass" for r in report.results)


def test_indices_that_repeat_are_named_where_their_gradients_overwrite_each_other():
    lookup = lambda table, ids: table[ids]
    kernel = with_gradient(lookup, lambda table, ids, g: (jnp.zeros_like(table).at[ids].set(g), None))
    (found,) = checks.verify(kernel, lookup, jnp.ones((50, 8)), jnp.array([7, 2, 7, 4]), cases="example").failures
    assert "indices that repeat" in found.cause


def test_offsets_that_are_read_without_their_strides_are_a_fault_of_layout(torch):
    def reference(x, starts):
        return torch.cat([x[a:b].cumsum(0) for a, b in zip(starts.tolist(), starts[1:].tolist(), strict=False)])

    def kernel(x, starts):
        return reference(x, starts) * (1 if starts.is_contiguous() else 2)

    report = checks.verify(kernel, reference, torch.randn(12, 8), torch.tensor([0, 5, 12]), cases="strided", order=0)
    assert [found.kind for found in report.failures] == ["inaccurate"] and "strides" in report.failures[0].cause


def test_the_source_of_an_index_add_grows_with_its_target(torch):
    add = lambda x, index, source: x.index_add(0, index, source)
    report = checks.verify(add, add, torch.randn(16, 24), torch.tensor([7, 2, 9]), torch.randn(3, 24), effort="quick")
    assert report.ok and "Outside the reference's domain" not in str(report)


def test_values_fall_exactly_on_a_threshold_of_one_half(torch):
    shrink = torch.nn.functional.hardshrink
    above = lambda x: torch.nn.functional.threshold(x, 0.5, 0)
    assert_found(above, lambda x: x * (x >= 0.5), torch.randn(8, 64), effort="default", skip=["nan"])
    found = assert_found(
        lambda x: shrink(x), lambda x: x * (x.abs() >= 0.5), torch.randn(8, 64), effort="default", skip=["nan"]
    )
    assert found.case == "ties.halves"


def test_a_sequence_is_tried_that_is_shorter_than_the_filter(torch):
    def convolve(x, weight):
        padded = torch.nn.functional.pad(x.mT, (weight.shape[1] - 1, 0))
        return torch.nn.functional.conv1d(padded, weight[:, None], groups=len(weight)).mT

    kernel = lambda x, weight: convolve(x, weight) * (1 + (x.shape[1] < weight.shape[1] - 1))
    report = checks.verify(kernel, convolve, torch.randn(2, 64, 32), torch.randn(32, 4), order=0)
    assert report.failures[0].case == "single.one_step"
    assert not checks.verify(kernel, convolve, torch.randn(2, 64, 32), torch.randn(32, 4), cases="single.one_step").ok


def test_a_read_past_the_end_shows_though_it_is_multiplied_by_zero(torch):
    def kernel(x):
        width = -(-x.shape[1] // 16) * 16
        tile = x.as_strided((len(x), width), (x.shape[1], 1))
        return (tile * (torch.arange(width) < x.shape[1])).sum(1)

    (found,) = checks.verify(kernel, lambda x: x.sum(1), torch.randn(8, 64), cases="ragged.all", order=0).failures
    assert found.kind == "nan"


def test_experts_that_a_plain_number_counts_stay_distinct(torch):
    def reference(experts, weights, count):
        return ((experts[..., None] == torch.arange(count)) * weights[..., None]).sum(1)

    kernel = lambda experts, weights, count: weights.new_zeros(len(weights), count).scatter(1, experts, weights)
    weights, experts = torch.rand(128, 16).topk(4)
    assert checks.verify(kernel, reference, experts, weights, 16, cases=["single", "ragged"], order=0).ok


def test_rows_stay_as_long_as_the_parts_that_are_cut_from_them(torch):
    def kernel(x, starts):
        assert starts.diff().max() <= x.shape[1] and len(starts) == len(x) + 1
        return reference(x, starts)

    reference = lambda x, starts: torch.cat([x[n, :length] for n, length in enumerate(starts.diff().tolist())])
    report = checks.verify(kernel, reference, torch.randn(4, 64, 24), torch.tensor([0, 64, 84, 131, 140]), order=0)
    assert report.ok and "Refused" not in str(report)


def test_a_convolutions_bias_follows_its_filters_and_its_failure_is_shrunk(torch):
    convolve = lambda x, weight, bias: torch.nn.functional.conv2d(x, weight, bias, padding=1)
    examples = torch.randn(2, 4, 16, 16), torch.randn(8, 4, 3, 3), torch.randn(8)
    sound = checks.verify(convolve, convolve, *examples, effort="quick", order=0)
    assert sound.ok and "Outside the reference's domain" not in str(sound)
    report = checks.verify(lambda *xs: 2 * convolve(*xs), convolve, *examples, cases="random")
    assert [found.kind for found in report.failures] == ["inaccurate"]


@pytest.mark.parametrize("slips_at", [0, 1])
def test_offsets_beside_their_longest_part_get_short_parts_and_no_longer_one(torch, slips_at):
    def reference(x, offsets, longest):
        return torch.cat([rows.cumsum(0) for rows in x.split(offsets.diff().tolist())])

    def kernel(x, offsets, longest, slips_at=None):
        y = torch.zeros_like(x)
        for start, end in itertools.pairwise(offsets.tolist()):
            if end - start == slips_at:
                break
            end = min(end, start + longest)
            y[start:end] = x[start:end].cumsum(0)
        return y

    examples = torch.randn(150, 16), torch.tensor([0, 40, 104, 117, 150]), 64
    sound = checks.verify(kernel, reference, *examples, order=0)
    assert sound.ok and "offsets" not in sound.coverage.fixed, str(sound)
    report = checks.verify(lambda *args: kernel(*args, slips_at), reference, *examples, order=0)
    (finding,) = report.failures
    assert ["empty", "single"][slips_at] in finding.case and finding.case.endswith(".parts")


def test_what_is_made_into_a_gate_gets_large_values_of_the_sign_that_its_example_lacks(torch):
    reference = lambda x, step: x * torch.nn.functional.softplus(step)
    wrong = lambda x, step: x * torch.nn.functional.softplus(step).clamp(max=20)
    assert_found(reference, wrong, torch.randn(8, 32), torch.randn(8, 32) / 2 - 4)


def test_the_ragged_case_takes_a_recurrence_through_three_chunks(torch):
    def recurrence(q, k, v, forgets=False):
        state, own, rows = 0, 0, []
        for t in range(q.shape[1]):
            if forgets and t % 64 == 0:  # it hands on only what the last chunk has added
                state, own = own, 0
            update = k[:, t, :, :, None] * v[:, t, :, None, :]
            state, own = 0.99 * state + update, 0.99 * own + update
            rows.append((q[:, t, :, :, None] * state).sum(-2))
        return torch.stack(rows, 1)

    examples = torch.randn(2, 64, 3, 16), torch.randn(2, 64, 3, 16), torch.randn(2, 64, 3, 32)
    wrong = lambda q, k, v: recurrence(q, k, v, forgets=True)
    assert_found(recurrence, wrong, *examples, cases=["ragged.all"])


@pytest.mark.parametrize("allocate", ["full", "cast"])
def test_a_write_past_the_end_shows_in_a_result_that_was_filled_or_cast(torch, allocate):
    def kernel(x, strays=True):
        y = torch.full(x.shape, 1.0) if allocate == "full" else torch.empty_like(x, dtype=torch.uint8).float()
        if strays and y.untyped_storage().size() > y.nbytes:
            y.as_strided((y.numel() + 1,), (1,))[-1] = 0
        return y.mul_(x) if allocate == "full" else y.copy_(x)

    run = lambda f: checks.verify(f, lambda x: x.clone(), torch.randn(5, 12), cases="random", order=0)
    assert run(lambda x: kernel(x, strays=False)).ok
    assert [one.kind for one in run(kernel).failures] == ["overwritten"]
