"""Each faulty rule of the corpus fails `assert_gradients`, and its twin passes.

`benchmarks/rule_catch_rate.py` runs them all. These are the ones that each need another way of their law.
"""

import pytest

torch = pytest.importorskip("torch")

from corpus.rules import RULES  # noqa: E402

NAMED = {
    "jax_batch_axis_not_moved": "on the last axis.*(?s:.*)the batching rule of row_softmax",
    "jax_batched_guessed_from_shape": r"vmap of args\[0\] \(5 items on the first axis",
    "jax_backward_callback_counts_from_front": "law of batching.*around the derivative, the gradient",
    "torch_batch_folded_into_statistics": "the batching rule of rule_corpus.centre_columns",
    "torch_nested_batches_flattened": "around vmap of",
    "torch_vmap_rule_detaches": "inside the gradient, the gradient",
    "jax_unused_result_ends_backward": "With only output 1 used",
    "jax_zero_tangent_not_instantiated": "law of wanted gradients.*raises an error",
    "torch_frozen_weight_path": r"wanted only for args\[0\] and args\[2\]",
    "torch_missing_cotangent_added": "With only output 0 used, it raises",
    "jax_transpose_overwrites": "wrong by itself: transpose rule at",
    "torch_jvp_sign_wrong": "law of modes(?s:.*)forward-mode rule at",
    "torch_jvp_detaches_input": "forward mode over forward mode",
    "jax_cotangent_clipped": "law of linearity.*-65536 times",
    "torch_rescaling_not_undone": "law of linearity.*e-07 times",
    "jax_workspace_on_the_host": "In a scan",
    "jax_mask_skipped_when_traced": "Without jit",
    "jax_lowering_differs": "Without jit, the value(?s:.*)the lowering rule of standardize",
    "jax_abstract_shape_wrong": "Under jit, it raises",
    "torch_saved_buffer_filled_late": "Under checkpoint",
    "torch_alias_not_declared": "test_schema of torch.library.opcheck",
    "torch_fake_strides_wrong": "test_faketensor of torch.library.opcheck",
}
ON_A_GPU = [rule for rule in RULES if rule.needs_a_gpu]


@pytest.mark.parametrize("name", NAMED)
def test_a_fault_is_named_and_its_twin_passes(name):
    (rule,) = (rule for rule in RULES if rule.name == name)
    with pytest.raises(AssertionError, match=NAMED[name]):
        rule.check(rule.faulty)
    assert rule.law in (*rule.check(rule.sound).coverage.laws, "modes")


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ON_A_GPU, ids=lambda rule: rule.name)
def test_a_fault_of_capture(rule):
    with pytest.raises(AssertionError, match="law of capture is broken"):
        rule.check(rule.faulty, "gpu")
    assert "capture" in rule.check(rule.sound, "gpu").coverage.laws
