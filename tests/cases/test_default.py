"""A default run has few shapes, and cases that are awkward in several ways at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.core.words import Effort
from checks.kernels.job import Job
from tests.helpers import normal


def norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def attention(q, k, v):
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5) @ v


def short_filter(x, taps):
    padded = jnp.pad(x, ((0, 0), (taps.shape[1] - 1, 0), (0, 0)))
    return sum(padded[:, i : i + x.shape[1]] * taps[:, i] for i in range(taps.shape[1]))


CALLS = {
    "norm": (norm, normal(8, 64), normal(64)),
    "product": (jnp.matmul, normal(24, 32), normal(32, 48)),
    "attention": (attention, *(normal(2, 4, 48, 32, seed=seed) for seed in range(3))),
    "filter": (short_filter, normal(2, 96, 24), normal(24, 4)),
}


def planned(name, **fields):
    reference, *examples = CALLS[name]
    job = Job(kernel=reference, reference=reference, framework="numpy", examples=tuple(examples), **fields)
    return list(job.suite.planned((), ()))


@pytest.mark.full_effort
@pytest.mark.parametrize("name", CALLS)
def test_a_default_run_has_about_ten_shapes_and_still_passes_the_limit_of_a_grid(name):
    entries = planned(name)
    assert entries[0].name == "example" and len({entry.shapes for entry in entries}) <= 12
    assert max(entry.shapes[0][0] for entry in entries) > 2**16
    assert len({entry.shapes for entry in planned(name, effort=Effort.THOROUGH)}) > 18


@pytest.mark.full_effort
@pytest.mark.parametrize("name", ["norm", "product"])
def test_a_quick_run_has_three_shapes_and_one_is_odd_on_every_axis(name):
    shapes = {entry.shapes for entry in planned(name, effort=Effort.QUICK)}
    assert len(shapes) == 3 and any(all(n % 2 and n > 1 for shape in own for n in shape) for own in shapes)


@pytest.mark.full_effort
@pytest.mark.parametrize(
    ("reference", "shapes", "takes_the_path"),
    [
        (jnp.matmul, [(24, 32), (32, 48)], lambda a, b: a[0] > 16 and a[1] > 1024),
        (jnp.matmul, [(24, 32), (32, 48)], lambda a, b: a[0] > 1 and a[1] > 2**16),
        (jnp.matmul, [(24, 32), (32, 48)], lambda a, b: a[0] > 1 and b[1] > 1024),
        (norm, [(2, 16, 64), (64,)], lambda x, weight: x[2] > 1024 and x[2] % 8 == 0),
    ],
    ids=["split sum", "huge sum", "many columns", "long aligned row"],
)
def test_a_default_run_finds_a_fault_in_a_path_for_long_rows(reference, shapes, takes_the_path):
    def kernel(*arrays):
        return np.asarray(reference(*arrays)) * (1.01 if takes_the_path(*(x.shape for x in arrays)) else 1)

    examples = [normal(*shape) for shape in shapes]
    report = checks.verify(kernel, reference, *examples, framework="numpy", skip=["repeated", "pooled"])
    (finding,) = report.failures
    assert finding.case.startswith(("powers.along", "huge"))


@pytest.mark.full_effort
def test_examples_that_have_many_long_rows_need_no_other_such_shape():
    job = Job(kernel=norm, reference=norm, framework="numpy", examples=(normal(128, 4096), normal(4096)))
    names = {entry.name for entry in job.suite.planned((), ())}
    assert "powers.all" in names and "powers.along" not in names


@pytest.mark.parametrize(("groups", "width"), [(16, 128), (4, 128), (16, 64)])
def test_heads_give_way_before_the_queries_of_the_usual_shape_do(groups, width):
    """With two causal queries, hard values would reach only two keys."""
    examples = tuple(np.zeros((2, heads, 512, width), np.float16) for heads in (16, groups, groups))
    job = Job(kernel=attention, reference=refops.attention, framework="numpy", examples=examples)
    assert [shape[2:] for shape in job.suite.plan.bases[0]] == [(16, width)] * 3


@pytest.mark.full_effort
def test_a_filters_width_varies_modestly_and_its_length_passes_the_limit():
    shapes = [entry.shapes for entry in planned("filter")]
    assert {3, 4} <= {taps[1] for _, taps in shapes} <= set(range(17)) and max(x[1] for x, _ in shapes) > 2**16


@pytest.mark.full_effort
def test_a_loop_in_python_is_not_stretched(torch):
    def running(x):
        state, found = torch.zeros_like(x[:, 0]), []
        for t in range(x.shape[1]):
            found.append(state := state / 2 + x[:, t])
        return torch.stack(found, 1)

    skip = ["large", "small", "strided", "huge.x0", "huge.x2", "repeated"]
    report = checks.verify(running, running, torch.randn(2, 32, 8), order=0, skip=skip)
    assert report.ok and 64 < max(report.coverage.sizes["x[1]"]) < 600


def test_rows_beyond_the_last_whole_tile_are_found_by_a_quick_run():
    def whole_tiles(x):
        y, rows = np.zeros_like(x), max(len(x) // 8 * 8, min(len(x), 8))
        y[:rows] = x[:rows] * 2
        return y

    assert not checks.verify(whole_tiles, lambda x: x * 2, normal(16, 64), framework="numpy", effort="quick").ok


def ignores_strides(x):
    return (
        2 * np.lib.stride_tricks.as_strided(x, strides=np.empty_like(x, order="C").strides)
        if x.flags.f_contiguous
        else 2 * x
    )


def test_a_case_of_several_ways_is_taken_apart_only_after_a_failure():
    run = lambda kernel, **options: checks.verify(kernel, lambda x: 2 * x, normal(8, 64), framework="numpy", **options)
    sound = {result.case for result in run(lambda x: 2 * x).results}
    (finding,) = run(ignores_strides).failures
    assert finding.case.startswith("strided.") and finding.case not in sound
    assert any("+strided" in name for name in sound)
    assert [r.case for r in run(ignores_strides, cases=[finding.case]).failures] == [finding.case]


def test_a_fault_that_takes_both_ways_at_once_is_reported_for_the_whole_case():
    wrong = lambda x: not x.flags.c_contiguous and x.std() > 2
    kernel = lambda x: x * (2.5 if wrong(x) else 2)
    run = lambda **options: checks.verify(kernel, lambda x: 2 * x, normal(8, 64), framework="numpy", **options)
    (finding,) = run().failures
    assert finding.case.startswith("large+strided") and not run(cases=[finding.case]).ok


def test_the_cases_of_a_thorough_run_can_be_named_at_any_effort():
    names = ["ragged.33", "ragged+one_sign.7.negative", "strided.stepped", "single.all", "small.1e-7"]
    report = checks.verify(lambda x: x.sum(-1), refops.sum, framework="numpy", params={"axis": -1}, cases=names)
    assert report.ok and {result.case for result in report.results} >= set(names)


def test_a_kernel_that_is_far_off_on_plain_input_is_spared_the_cases_that_would_show_it_again():
    run = lambda **options: checks.verify(lambda x: 3 * x, lambda x: 2 * x, normal(8, 64), framework="numpy", **options)
    report = run()
    assert len(report.failures) == 1 and len(report.results) < 10 and "Not checked in full" in str(report)
    assert len(run(cases=["random", "large", "small"]).results) > 10  # those that are named do run
