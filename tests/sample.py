"""Keeps `make test` short. Of some long tables of cases it runs every third, unless it is given `--all`."""

import collections

_STRIDE = 3  # most of these tables alternate between two frameworks or dtypes, and an even stride would miss one
_SAMPLED = {
    "cli/test_command.py": ["test_what_cannot_run_exits_with_2"],
    "gradients/test_api.py": ["test_keeps_its_power_at_size", "test_sound_functions_pass_without_a_warning"],
    "gradients/test_as_run.py": ["test_no_direction_misses_a_uniform_error"],
    "gradients/test_differences.py": ["test_no_false_alarm"],
    "judge/test_float8.py": ["test_the_default_accumulator_passes_and_one_scale_three_percent_off_does_not"],
    "judge/test_sparing.py": ["test_a_half_result_that_is_rounded_once_needs_no_draws"],
    "kernels/test_exposing.py": ["test_a_mask_of_ones_gets_holes_and_padding_on_either_side"],
    "kernels/test_serving.py": ["test_a_leak_from_a_slot_without_a_token_fails"],
    "kernels/test_sizes.py": ["test_a_zero_in_a_gradient_that_all_rows_add_to_may_be_noise_unless_it_is_masked"],
    "laws/test_corpus.py": ["test_a_fault_is_named_and_its_twin_passes"],
    "quality/test_adapters.py": ["test_every_line_computes_its_op_with_each_variant_of_its_parameters"],
    "quality/test_conformance.py": ["test_rows_get_the_same_marks_on_host_and_device"],
    "quality/test_corpus.py": [
        "test_the_fault_is_caught_and_its_twin_passes",
        "test_one_fault_is_one_finding_with_its_cause",
    ],
    "quality/test_memory.py": ["test_no_array_is_left_in_a_cycle"],
    "quality/test_one_judge.py": ["test_a_value", "test_a_gradient"],
    "quality/test_power.py": ["test_in_a_value", "test_in_a_gradient"],
    "quality/test_random_programs.py": ["test_a_program_against_itself"],
    "quality/test_reproducers.py": ["test_a_printed_command"],
    "quality/test_truth.py": ["test_the_judges_truth_is_the_oracles"],
    "ranks/test_compare.py": ["test_a_model_trains_on_as_if_nothing_had_happened"],
    "ranks/test_one_function.py": ["test_models_of_the_engines_pass_and_train_on"],
    "references/test_elementwise.py": ["test_against_mpmath"],
    "references/test_points.py": ["test_edge_point"],
    "references/test_structured.py": ["test_against_mpmath"],
    "references/test_transformations.py": [
        "test_keeps_its_dtype_under_strict_promotion",
        "test_vmap_agrees_with_a_loop_in_value_and_gradient",
    ],
    "truth/test_reference.py": ["test_a_function_that_depends_on_its_dtype_is_its_own_reference"],
}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the long tables, and not every third")


def pytest_collection_modifyitems(config, items):
    """Cases that are chosen by name all run."""
    if config.getoption("all") or config.getoption("keyword"):
        return
    seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        path, _, name = test.removeprefix("tests/").partition("::")
        is_left_out = name in _SAMPLED.get(path, ()) and seen[test] % _STRIDE
        (left_out if is_left_out else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
