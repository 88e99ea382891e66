"""Generated inputs fit the kernel: a sound one passes with no contract, and its wrong twin still fails."""

import numpy as np
import pytest

import checks
from tests.helpers import kinds, normal


def test_a_size_that_the_kernel_refuses_elsewhere_is_kept_while_the_others_vary():
    def kernel(x, last_row=1):
        assert x.shape[-1] in (32, 64), "heads of 32 or 64"
        y = 2 * x
        y[:, x.shape[1] // 16 * 16 :] *= last_row
        return y

    run = lambda kernel: checks.verify(kernel, lambda x: 2 * x, normal(2, 48, 64), framework="numpy")
    report = run(kernel)
    assert report.ok and report.coverage.refused and set(report.coverage.sizes["x[2]"]) <= {32, 64}
    assert any(n % 2 and n > 16 for n in report.coverage.sizes["x[1]"])
    assert kinds(run(lambda x: kernel(x, 1.01)).failures) == {"inaccurate"}


def test_floats_that_serve_as_indices_stay_valid(torch):
    reference = lambda table, boxes: table[boxes[:, 0].long()] * boxes[:, 1:2]

    def kernel(table, boxes):
        which = boxes[:, 0]
        if not ((which >= 0) & (which < len(table)) & (which % 1 == 0)).all():
            raise SystemError("an illegal memory access")
        return reference(table, boxes)

    boxes = torch.cat([torch.tensor([[0.0], [2], [1], [2], [0]]), torch.randn(5, 4)], 1)
    report = checks.verify(kernel, reference, torch.randn(3, 24), boxes, order=0)
    assert report.ok and "table" not in report.coverage.fixed


def test_the_length_of_a_result_may_depend_on_the_data(torch):
    reference, x = lambda x: x[x > 0.5], torch.randn(40)
    assert checks.verify(lambda x: x.masked_select(x > 0.5), reference, x, effort="quick").ok
    assert "shape" in kinds(checks.verify(lambda x: x[x > 0.4], reference, x, effort="quick").failures)


def rotate(x, cos):
    return x * cos


def rotate_by_one_half(x, cos):
    """Right for a table whose halves are equal."""
    half = cos.shape[-1] // 2
    return x * np.concatenate([cos[:, :half], cos[:, : cos.shape[-1] - half]], -1)


def test_a_fixed_argument_keeps_its_values_and_is_offered_when_only_it_is_in_the_way():
    x, cos = normal(12, 16), np.tile(np.cos(normal(12, 8, seed=1)), 2)
    first = checks.verify(rotate_by_one_half, rotate, x, cos, framework="numpy")
    assert "To paste" in str(first) and "checks.arg(cos, fixed=True)" in str(first) and len(first.failures) == 1
    run = lambda kernel: checks.verify(kernel, rotate, x, checks.arg(cos, fixed=True), framework="numpy")
    pasted = run(rotate_by_one_half)
    assert pasted.ok and "cos" in pasted.coverage.fixed and "x" not in pasted.coverage.fixed
    assert not run(lambda x, cos: np.minimum(rotate_by_one_half(x, cos), 20)).ok


def test_no_argument_is_offered_to_be_fixed_if_the_examples_fail():
    report = checks.verify(lambda x, cos: x * cos * 1.01, rotate, normal(12, 16), normal(12, 16), framework="numpy")
    assert not report.ok and "To paste" not in str(report)


def test_gates_are_drawn_as_the_examples_are_spread(torch):
    def decayed(x, gate):
        state, found = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            found.append(state := state * gate[t].exp() + x[t])
        return torch.stack(found)

    largest = []
    kernel = lambda x, gate: largest.append(float(gate.max())) or decayed(x, gate)
    gate = torch.nn.functional.logsigmoid(torch.randn(24, 32)) / 8
    report = checks.verify(kernel, decayed, torch.randn(24, 32), gate, order=0, cases=["large.30", "ties", "ragged.33"])
    assert report.ok and max(largest) <= 0


def test_an_example_whose_axes_lie_in_another_order_passes_that_order_on(torch):
    def kernel(x):
        assert x.stride(0) == 1 or 1 in x.shape or not x.numel(), "columns must be contiguous"
        return 2 * x

    report = checks.verify(kernel, lambda x: 2 * x, torch.randn(24, 16).T, order=0)
    assert report.ok and len(report.coverage.sizes["x[0]"]) > 2 and "strided.dense" in report.coverage.refused


@pytest.mark.parametrize(
    "words",
    [
        "Backward is not supported for this op",
        "no backward pass: inference only",
        "derivative not implemented",
        "doubled is inference-only and does not implement autograd",
        "Call this under torch.no_grad()",
    ],
)
def test_a_derivative_that_nobody_asked_for_and_the_kernel_lacks_is_a_gap(torch, words):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)

        @staticmethod
        def backward(context, g):
            raise RuntimeError(words)

    run = lambda x: checks.verify(Doubled.apply, lambda x: 2 * x, x, cases=["example", "random"])
    assert run(torch.randn(4, 8)).ok and not run(torch.randn(4, 8)).coverage.gradients
    assert kinds(run(torch.randn(4, 8, requires_grad=True)).failures) == {"missing"}


def test_a_backward_pass_that_crashes_is_no_gap(torch):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)
        backward = staticmethod(lambda context, g: g @ g)

    assert kinds(checks.verify(Doubled.apply, lambda x: 2 * x, torch.randn(4, 8), cases="example").failures) == {
        "raised"
    }


def routed(torch):
    def experts(x, weights, chosen):
        found = torch.zeros_like(x)
        for expert, weight in enumerate(weights):
            (tokens,) = torch.where(chosen == expert)
            found = found.index_add(0, tokens, x[tokens] * weight)
        return found

    return experts, torch.randn(40, 16), torch.randn(4, 16), torch.randint(4, (40,))


def test_tokens_and_their_experts_stay_equally_many(torch):
    reference, *examples = routed(torch)

    def kernel(x, weights, chosen):
        return x * (weights[chosen.clamp(max=len(weights) - 1)] * (chosen < len(weights))[:, None])

    report = checks.verify(kernel, reference, *examples, order=0, effort="quick")
    assert report.ok and len(report.coverage.sizes["x[0]"]) > 1 and not report.coverage.outside


def test_a_shape_whose_integers_the_reference_refuses_never_reaches_the_kernel(torch):
    reference, x, weights, chosen = routed(torch)
    named = checks.arg(x, "N D"), weights, checks.arg(chosen, "M")
    report = checks.verify(reference, reference, *named, order=0, effort="quick")
    assert report.ok and report.coverage.outside


def test_the_number_of_choices_in_a_row_stays(torch):
    reference = lambda x, table, chosen, gates: x * (table[chosen] * gates[..., None]).sum(1)
    top_2 = lambda x, table, chosen, gates: reference(x, table, chosen.reshape(-1, 2), gates.reshape(-1, 2))
    gates, chosen = torch.randn(40, 6).topk(2)
    report = checks.verify(top_2, reference, torch.randn(40, 16), torch.randn(6, 16), chosen, gates, order=0)
    assert report.ok and "chosen[1]" in report.coverage.fixed and "chosen" not in report.coverage.fixed


def test_the_slots_that_a_cache_is_written_at_stay_distinct(torch):
    def reference(x, cache, slots):
        cache[slots // cache.shape[1], slots % cache.shape[1]] = x

    def last_first(x, cache, slots, shift=0):
        reference(x.flip(0), cache, slots.flip(0) ^ shift)

    examples = torch.randn(20, 8), torch.randn(8, 16, 8), 1 + torch.randperm(127)[:20]
    assert checks.verify(last_first, reference, *examples, order=0).ok
    assert not checks.verify(lambda *xs: last_first(*xs, 1), reference, *examples, order=0).ok


def test_coefficients_of_which_the_reference_reads_three_stay_three(torch):
    reference = lambda x, c: (c[2] * x + c[1]) * x + c[0]
    kernel = lambda x, c: sum(own * x**power for power, own in enumerate(c))
    examples, options = (torch.randn(8, 64), torch.randn(3)), {"order": 0, "skip": ["extreme", "nan"]}
    assert checks.verify(kernel, reference, *examples, **options).coverage.sizes["c[0]"] == (3,)
    assert len(checks.verify(kernel, kernel, *examples, **options).coverage.sizes["c[0]"]) > 1


@pytest.mark.parametrize("rows", [16, 4096])
def test_the_largest_few_may_come_in_any_order_of_ties_but_must_be_the_largest(torch, rows):
    def last_first(x, skipped=0):
        values, places = x.flip(-1).sort(descending=True, stable=True)
        return values[:, :2], x.shape[1] - 1 - places[:, [0, 1 + skipped]]

    options = {"cases": ["random", "ties", "zeros.all", "constant"], "shapes": (rows, 16), "order": 0}
    run = lambda kernel: checks.verify(kernel, lambda x: x.topk(2), torch.randn(16, 16).bfloat16(), **options)
    assert run(last_first).ok and not run(lambda x: last_first(x, 1)).ok


def test_a_product_that_overflows_float16_is_outside_but_a_factor_that_overflows_is_a_fault(torch):
    reference = lambda x, w: (x.float() @ w.float()).half()
    gives_nan = lambda x, w: reference(x, w).nan_to_num(posinf=torch.nan)
    examples, options = (torch.randn(8, 64).half(), torch.randn(64, 16).half()), {"order": 0}
    report = checks.verify(gives_nan, reference, *examples, cases=["random", "large.300"], **options)
    assert report.ok and list(report.coverage.outside) == ["large.300"]
    scaled_first = lambda x, w: reference(x * 1024, w / 1024)
    assert "large.30" in {
        r.case for r in checks.verify(scaled_first, reference, *examples, cases="large", **options).failures
    }


def test_a_row_that_is_written_keeps_the_shape_of_its_place(torch):
    def reference(x, places, table):
        table[places] = x

    report = checks.verify(
        reference, reference, torch.randn(6, 4, 32), torch.randperm(20)[:6], torch.zeros(20, 4, 32), order=0
    )
    assert report.ok and not report.coverage.outside and "table[2]" not in report.coverage.sizes


def test_a_nan_that_the_reference_makes_and_hides_in_a_position_is_outside_its_domain(torch):
    reference = lambda x: x.log().argmax(-1)
    run = lambda kernel: checks.verify(kernel, reference, torch.rand(8, 40), skip="nan", effort="quick")
    assert run(lambda x: x.argmax(-1)).ok and not run(lambda x: x[:, :128].argmax(-1)).ok


def test_a_kernel_may_take_integers_alone(torch):
    reference, ids = lambda ids: ids.cumsum(-1), torch.randint(9, (8, 40))
    assert checks.verify(lambda ids: ids.flip(0).cumsum(-1).flip(0), reference, ids).ok
    in_blocks = lambda ids: torch.cat([block.cumsum(-1) for block in ids.split(64, -1)], -1)
    assert [r.reach for r in checks.verify(in_blocks, reference, ids).failures] == ["ordinary"]


def test_a_float8_gradient_that_pytorch_cannot_add_up_is_a_gap(torch):
    x = torch.randn(8, 16).to(torch.float8_e4m3fn)
    report = checks.verify(lambda x: x.float() + x.float(), lambda x: 2 * x.float(), x, cases=["example", "random"])
    assert report.ok and not report.coverage.gradients


def test_a_second_backward_pass_gets_cotangents_as_long_as_the_first(torch):
    def windows(x, offsets):
        return torch.cat(
            [part[: len(part) // 8 * 8].view(-1, 8, x.shape[1]).sum(1) for part in x.split(offsets.diff().tolist())]
        )

    examples = torch.randn(120, 6, requires_grad=True), torch.tensor([0, 13, 50, 77, 91, 120])
    assert all(checks.verify(windows, windows, *examples, cases=["twice"], seed=seed).ok for seed in range(3))


def test_offsets_stay_beside_numbers_that_count_inside_their_parts(torch):
    def reference(x, steps_back, offsets):
        places = torch.arange(len(x))
        starts = offsets[torch.bucketize(places, offsets, right=True) - 1]
        is_read = (places[:, None, None] - steps_back[..., None] == places).any(1) & (places >= starts[:, None])
        return is_read.float() @ x

    kernel = lambda x, steps_back, offsets: reference(x, steps_back, offsets[[0, -1]])  # it trusts the steps
    offsets = torch.tensor([0, 20, 48])
    own = torch.cat([torch.arange(20), torch.arange(28)])
    steps_back = torch.stack([own // 2, own], 1)
    assert checks.verify(kernel, reference, torch.randn(48, 6), steps_back, offsets, effort="quick", order=0).ok


def test_a_report_prints_though_the_line_to_paste_changes_the_dimensions(torch):
    def reference(x, table):
        return x * table[:, None]

    def kernel(x, table):
        half = table[:, : table.shape[1] // 2]
        return x * torch.cat([half, half], 1)[:, None]

    table = torch.randn(12, 8).repeat(1, 2)
    report = checks.verify(kernel, reference, torch.randn(2, 12, 4, 16), table, effort="quick", order=0)
    assert "checks.arg(table, fixed=True)" in str(report)


def test_a_table_keeps_one_entry_for_each_block(torch):
    reference = lambda x, scales: x * scales[:, torch.arange(x.shape[1]) // 32]
    kernel = lambda x, scales: x * scales.flatten()[: x.numel() // 32].view(len(x), -1).repeat_interleave(32, 1)
    examples = torch.randn(30, 256), torch.randn(30, 8)
    report = checks.verify(kernel, reference, *examples, order=0, skip=["empty"])
    assert report.ok and max(report.coverage.sizes["x[1]"]) > 256, str(report)


def test_a_table_keeps_enough_rows_for_distinct_choices(torch):
    reference = lambda table, chosen: table[chosen].sum(1)
    kernel = lambda table, chosen: table.new_zeros(len(chosen), len(table)).scatter(1, chosen, 1) @ table
    examples = torch.randn(10, 10), torch.rand(40, 10).topk(4).indices
    report = checks.verify(kernel, reference, *examples, order=0, cases=["single", "ragged.all"])
    assert report.ok, str(report)


def test_a_table_keeps_one_row_for_each_position_that_a_sort_gives(torch):
    def reference(rows, chosen):
        return rows[chosen.flatten().argsort(stable=True).argsort().view_as(chosen)].sum(1)

    def kernel(rows, chosen):
        order = chosen.flatten().argsort(stable=True)
        return torch.empty_like(rows).index_copy(0, order, rows).view(*chosen.shape, -1).sum(1)

    report = checks.verify(kernel, reference, torch.randn(48, 10), torch.rand(24, 8).topk(2).indices, effort="quick")
    assert report.ok and "rows[0]" not in report.coverage.fixed, str(report)


@pytest.mark.full_effort
def test_a_gated_convolution_is_not_taken_for_attention(torch):
    def gated(before, after, x, taps, bias):
        past = torch.nn.functional.pad(before * x, (taps.shape[-1] - 1, 0))
        return after * torch.conv1d(past, taps, bias, groups=len(taps))

    examples = *torch.randn(3, 2, 12, 50), torch.randn(12, 1, 7), torch.randn(12)
    sizes = checks.verify(gated, gated, *examples, order=0, cases=["tiled", "huge"]).coverage.sizes
    assert max(sizes["taps[2]"]) <= 28 and max(sizes["before[2]"]) > 2**16


def test_a_kernel_that_keeps_the_id_zero_for_itself_gets_the_line_to_paste(torch):
    reference = lambda table, ids: table[ids]
    kernel = lambda table, ids: table[ids] * (ids > 0)[..., None]
    examples = torch.randn(32, 6), torch.tensor([[5, 30, 7, 7], [9, 2, 11, 31], [4, 3, 2, 1]])
    assert "checks.arg(ids, low=1)" in str(checks.verify(kernel, reference, *examples, order=0, effort="quick"))
    assert checks.verify(kernel, reference, examples[0], checks.arg(examples[1], low=1), order=0, effort="quick").ok


def test_the_line_to_paste_is_offered_though_a_later_case_kills_the_device(torch):
    def kernel(x, rate):
        if not len(x):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x * rate.clamp(max=0).exp()

    examples = torch.randn(8, 16), -1 - torch.rand(16)
    report = checks.verify(kernel, lambda x, rate: x * rate.exp(), *examples, order=0)
    assert "of no more use" in str(report) and "checks.arg(rate, high=0)" in str(report)


def test_a_head_stays_a_tile_wide_where_nothing_else_can_give_way(torch):
    def attention(q, k, v, chosen):
        blocks = torch.arange(q.shape[2]) // 64
        is_chosen = chosen.new_zeros(*chosen.shape[:3], chosen.shape[2]).scatter(-1, chosen, 1).bool()
        scores = (q.float() @ k.float().mT / 8).masked_fill(~is_chosen[:, :, blocks][..., blocks], -torch.inf)
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    examples = *(torch.randn(2, 4, 256, 64).bfloat16() for _ in range(3)), torch.rand(2, 4, 4, 4).topk(2).indices
    sizes = checks.verify(attention, attention, *examples, cases=["zeros.all"], order=0).coverage.sizes
    assert list(sizes["q[3]"]) == [16] and list(sizes["q[2]"]) == [128]


@pytest.mark.parametrize(
    ("words", "is_a_gap"),
    [("cutlassF: no kernel found to launch!", True), ("query is not correctly aligned", True), ("bad stride", False)],
)
def test_a_library_that_says_it_has_no_kernel_for_an_odd_address_refuses_it(torch, words, is_a_gap):
    def kernel(x):
        torch._check(x.storage_offset() == 0, lambda: words)  # raised inside the framework, as from C++
        return x.tanh()

    report = checks.verify(kernel, torch.tanh, torch.randn(4, 8), cases=["random", "offset.odd"], order=0)
    assert report.ok == bool(report.coverage.refused) == is_a_gap
