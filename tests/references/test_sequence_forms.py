"""Attention, rotary embedding and recurrences in the forms that their declarations' usual shapes do not reach."""

import jax
import numpy as np
import pytest

import refops
from refops.toolkit import in_float64
from tests.references.certify import assert_certified, certify
from tests.references.small import normal, small_arguments

pytestmark = pytest.mark.usefixtures("hasty_compilation")
RECURRENCES = pytest.mark.parametrize(
    "op",
    [refops.gated_linear_attention, refops.gated_delta_rule, refops.selective_scan, refops.causal_conv1d],
    ids=lambda op: op.name,
)


class TestAttention:
    def test_a_floating_mask_is_added_after_the_cap_and_has_a_gradient(self):
        q, k, v, mask = normal((1, 2, 3, 2), (1, 1, 4, 2), (1, 1, 4, 3), (3, 4))
        mask[0] = mask[:, 2] = -np.inf
        k[:, :, 2] = v[:, :, 2] = np.nan
        certify(refops.attention, q, k, v, mask, softcap=1.5, return_lse=True)

    @pytest.mark.parametrize(
        ("queries", "keys", "params"),
        [
            (2, 5, {"causal": True, "align": "bottom_right"}),
            (5, 2, {"causal": True, "align": "bottom_right"}),
            (3, 6, {"window": (1, 1), "align": "bottom_right"}),
            (6, 3, {"window": (1, -1)}),
        ],
    )
    def test_unequal_lengths(self, queries, keys, params):
        arrays = normal((1, 4, queries, 3), (1, 2, keys, 3), (1, 2, keys, 2))
        certify(refops.attention, *arrays, return_lse=True, **params)


class TestVarlenAttention:
    @pytest.mark.parametrize(
        ("q_offsets", "k_offsets", "params"),
        [
            ([0, 0, 1, 4, 4, 6], None, {"causal": True}),
            ([0, 2, 2, 3, 6], [0, 0, 2, 5, 7], {"causal": True, "align": "bottom_right"}),
            ([1, 3, 6], [2, 6, 7], {"window": (0, 1), "scale": 0.3}),
        ],
    )
    def test_empty_and_short_sequences_with_nan_outside_them(self, q_offsets, k_offsets, params):
        q, k, v = normal((8, 4, 3), (8, 2, 3), (8, 2, 2))
        for x, offsets in ((q, q_offsets), (k, k_offsets or q_offsets), (v, k_offsets or q_offsets)):
            x[: offsets[0]] = x[offsets[-1] :] = np.nan
        offsets = [np.array(given) for given in (q_offsets, k_offsets) if given]
        certify(refops.varlen_attention, q, k, v, *offsets, return_lse=True, **params)


class TestPagedAttention:
    @pytest.mark.parametrize(
        ("q_shape", "params"), [((4, 4, 3), {"scale": 0.3}), ((4, 3, 4, 3), {}), ((4, 2, 4, 3), {"window": (2, None)})]
    )
    def test_shuffled_and_shared_pages_with_nan_in_unused_slots(self, q_shape, params):
        q, k, v = normal(q_shape, (6, 3, 2, 3), (6, 3, 2, 2))
        table, lengths = np.array([[4, 0, 2], [4, -1, 99], [1, 1, 1], [5, 3, 1]]), np.array([7, 3, 0, 2])
        for pages in (k, v):
            pages[[1, 3]] = pages[2, 1:] = pages[5, 2:] = np.nan
        certify(refops.paged_attention, q, k, v, table, lengths, return_lse=True, **params)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("tables", [(3, 6), (3, 2), (2, 1, 3, 3)], ids=["full", "partial", "batched"])
def test_rotary_tables(tables, interleaved):
    certify(refops.apply_rope, *normal((2, 2, 3, 6), tables, tables), interleaved=interleaved)


KEYS, VALUES, HEADS = (1, 4, 2, 3), (1, 4, 2, 2), (1, 4, 2)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        pytest.param(refops.gated_linear_attention, (KEYS, KEYS, VALUES, HEADS), id="a gate for each head"),
        pytest.param(refops.gated_delta_rule, (KEYS, KEYS, VALUES, KEYS, HEADS), id="a gate for each row"),
        pytest.param(refops.selective_scan, ((1, 4, 2, 1), HEADS, (2, 3), (1, 4, 1, 3), (1, 4, 1, 3)), id="Mamba-1"),
        pytest.param(refops.causal_conv1d, ((2, 2, 3), (3, 4)), id="fewer steps than weights"),
    ],
)
def test_recurrences_without_a_state(op, shapes):
    certify(op, *(x / 2 for x in normal(*shapes)))


@RECURRENCES
def test_two_halves_through_the_state_equal_one_run(op):
    *arrays, state = small_arguments(op, {}, np.random.default_rng(0))
    args = list(op._declared.inputs.args.values())[:-1]

    def during(steps):
        return [x[:, steps] if "T" in arg.dims.split() else x for x, arg in zip(arrays, args, strict=True)]

    run = in_float64(op)
    y, last = run(*arrays, state)
    early, between = run(*during(slice(2)), state)
    late, after = run(*during(slice(2, None)), between)
    assert_certified(np.concatenate([early, late], 1), y)
    assert_certified(after, last)

    nothing, unchanged = run(*during(slice(0)), state)
    assert nothing.shape == y[:, :0].shape
    np.testing.assert_array_equal(unchanged, state)


@RECURRENCES
def test_an_empty_batch_gives_empty_results_and_zero_gradients(op):
    pairs = zip(small_arguments(op, {}, np.random.default_rng(0)), op._declared.inputs.args.values(), strict=True)
    arrays = [x[:0] if arg.dims.startswith("B") else x for x, arg in pairs]
    assert [len(y) for y in op(*arrays)] == [0, 0]
    gradients = jax.jit(jax.grad(lambda arrays: sum(y.sum() for y in op(*arrays))))(arrays)
    assert not any(np.any(gradient) for gradient in gradients)
