"""`prepare`: one reference with its cases and truths, for many kernels."""

import concurrent.futures
import ctypes
import inspect
import multiprocessing
import os
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.kernels import gate as gates
from checks.truth.computation import Computation
from tests.helpers import normal

FEW = ["example", "random", "ragged.all", "nan"]


def norm(x, w):
    return x * ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5 * w


def wide_norm(x, w):
    return norm(x.float(), w.float()).to(x.dtype)


@pytest.fixture
def examples(torch):
    return torch.tensor(normal(96, 256)).bfloat16(), torch.tensor(normal(256, seed=1)).bfloat16()


@pytest.fixture
def walks(monkeypatch):
    """Grows by one for each truth, and for each group of draws."""
    found, walk = [], Computation._walk
    monkeypatch.setattr(Computation, "_walk", lambda *given: found.append(1) or walk(*given))
    return found


@pytest.fixture
def in_slices(sliced, monkeypatch):
    """For results too."""
    monkeypatch.setattr("checks.kernels.closeness.HOST_LIMIT", 2**12)


def test_prepare_takes_the_options_of_verify():
    own, of_verify = (dict(inspect.signature(f).parameters) for f in (checks.prepare, checks.verify))
    assert own.pop("memory") and of_verify.pop("fn") and own == of_verify


@pytest.mark.parametrize("reference", [wide_norm, refops.rms_norm])
def test_each_kernel_gets_the_report_of_verify(examples, reference):
    examples = examples[0][:4, :32].clone(), examples[1][:32].clone()
    gate = checks.prepare(reference, *examples, effort="quick")
    kernels = [wide_norm, lambda x, w: 1.02 * wide_norm(x, w), norm, lambda x, w: wide_norm(x.nan_to_num(), w)]
    reports = [gate(kernel) for kernel in kernels]
    assert [report.ok for report in reports] == [True, False, True, False]
    for kernel, report in zip(kernels, reports, strict=True):
        assert report.results == checks.verify(kernel, reference, *examples, effort="quick").results


def test_so_does_a_kernel_that_is_judged_in_slices(examples, sliced):
    gate = checks.prepare(wide_norm, *examples, cases=["example"])
    for kernel in (wide_norm, norm, lambda x, w: wide_norm(x, 1.02 * w), wide_norm):
        assert gate(kernel).results == checks.verify(kernel, wide_norm, *examples, cases=["example"]).results


def test_large_examples_are_measured_only_where_no_other_case_would_be(examples, sliced):
    examples = examples[0].reshape(-1, 32), examples[1][:32].clone()
    gate = checks.prepare(wide_norm, *examples, effort="quick", skip=["ragged", "full", "extreme"], order=0)
    whole, alone = gate(wide_norm), checks.verify(wide_norm, wide_norm, *examples, cases=["example"], order=0)
    assert whole.ok and whole.accuracy == alone.accuracy and whole.coverage.sensitivity < 0.02
    assert whole.results[0].sensitivity == 0 < alone.results[0].sensitivity
    assert gate(lambda x, w: 1.01 * wide_norm(x, w)).failures[0].case == "example"


def test_a_second_kernel_makes_no_truth_and_keeps_no_more(examples, walks):
    gate = checks.prepare(wide_norm, *examples, effort="quick", skip=["extreme"])
    assert gate(wide_norm).ok and walks and 0 < gate.kept < gate.memory
    kept, count = gate.kept, len(walks)
    assert all(gate(lambda x, w: wide_norm(x, w)).ok for _ in range(3))
    assert (gate.kept, len(walks)) == (kept, count)


@pytest.mark.parametrize("memory", [None, 0.02], ids=["with room to spare", "without"])
def test_a_second_faulty_kernel_gets_the_stronger_draws_of_the_first(examples, monkeypatch, memory):
    monkeypatch.setattr("checks.kernels.explain.Explainer.explained", lambda self, subject, attempt, seen: seen)
    examples, options = [x.float() for x in examples], {"cases": ["ragged.all"], "order": 0}
    gate = checks.prepare(norm, *examples, memory=memory, **options)
    wrong = lambda x, w: 1.03 * norm(x, w)
    assert gate(wrong).failures
    drawn, departures = [], Computation.departures
    monkeypatch.setattr(Computation, "departures", lambda *given: drawn.append(1) or departures(*given))
    report = gate(wrong)
    assert len(drawn) == (2 if memory else 0)  # one for each direction
    assert report.results == checks.verify(wrong, norm, *examples, **options).results


def test_kernels_of_several_frameworks_and_signatures_share_a_gate():
    gate = checks.prepare(refops.layer_norm, cases=["random"])
    assert gate(lambda x: refops.layer_norm(x)).coverage.gradients == ("x",)
    assert len(gate(lambda x, w, b: refops.layer_norm(x, w, b)).coverage.gradients) == 3
    gate = checks.prepare(refops.softmax, normal(4, 8), 0, cases=["random"], order=0)
    assert gate(lambda x, axis: jax.nn.softmax(x, axis)).ok
    assert gate(lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True)).ok
    assert not gate(lambda x, axis: np.exp(x) / np.exp(x).sum()).ok


def test_modules_share_their_truths_whatever_they_call_their_parameters(torch, walks):
    model = torch.nn.Linear(8, 3)
    gate = checks.prepare(model, torch.randn(4, 8), cases=["example", "random"])
    assert gate(torch.nn.Linear(8, 3)).ok
    count = len(walks)
    assert gate(torch.nn.Sequential(torch.nn.Linear(8, 3))).ok and len(walks) == count
    assert not gate(torch.nn.Sequential(torch.nn.Linear(8, 3), torch.nn.ReLU())).ok


@pytest.mark.parametrize("memory", [0, 0.002])
def test_what_does_not_fit_is_made_again(examples, memory):
    gate, whole = (checks.prepare(wide_norm, *examples, cases=FEW, memory=own) for own in (memory, None))
    for kernel in (norm, lambda x, w: 1.02 * wide_norm(x, w)):
        assert gate(kernel).results == whole(kernel).results
    assert gate.kept <= gate.memory == memory < whole.kept
    whole.close()
    assert whole.kept == 0 and whole(wide_norm).ok


def test_the_examples_are_those_of_the_moment_with_their_strides(torch):
    x = torch.tensor(normal(6, 8)).T
    gate, result, strides = checks.prepare(torch.tanh, x, cases=["example"]), x.tanh(), set()
    x.zero_()
    gate.check(result)
    assert gate(lambda x: strides.add(x.stride()) or x.tanh()).ok and strides == {(1, 8)}
    assert not gate(lambda x: 0 * x).ok


@pytest.mark.parametrize("framework", ["torch", "numpy", "jax.eager"])
def test_a_kernel_that_overwrites_its_argument_spoils_no_other(framework, torch):
    def overwrites(x):
        if framework == "jax.eager":
            return jax.jit(lambda x: 0 * x, donate_argnums=0)(x)
        x *= 0
        return x

    gate = checks.prepare(refops.square, normal(64, 64), framework=framework, cases=FEW, order=0)
    sound = gate(lambda x: x * x)
    assert sound.ok and not gate(overwrites).ok and gate(lambda x: x * x).results == sound.results


@pytest.mark.parametrize("on_a_device", [False, True])
def test_a_truth_that_a_stray_write_has_hit_is_made_again(examples, on_a_device, request):
    if on_a_device:
        request.getfixturevalue("in_slices")
    gate = checks.prepare(wide_norm, *examples, cases=["example"])

    def hit_every_truth():
        truths = [x for x, _ in gate._store._contents.checksums if x.dtype == np.float64]
        assert truths
        for x in truths:
            ctypes.memset(x.ctypes.data if isinstance(x, np.ndarray) else x.unsafe_buffer_pointer(), 0x40, 8)

    sound = gate(wide_norm)
    hit_every_truth()
    assert sound.ok and gate(wide_norm).results == sound.results
    gate.check(wide_norm(*examples))
    hit_every_truth()
    gate.check(wide_norm(*examples))


def test_a_kernel_finds_no_answer_in_the_memory_that_it_allocates(torch, examples, sliced):
    last = []

    def recycles(x, w):
        """As a caching allocator would hand it the last kernel's result. It computes only other shapes."""
        if x.shape != examples[0].shape:
            return wide_norm(x, w)
        y = torch.empty_like(x)
        return y if y.isnan().all() else y.copy_(last[0])

    gate = checks.prepare(wide_norm, *examples, cases=["example"], order=0)
    assert gate(lambda x, w: last.append(wide_norm(x, w)) or last[-1].clone()).ok
    assert {finding.kind for finding in gate(recycles).failures} == {"nan"}


@pytest.mark.parametrize("reference", [wide_norm, refops.rms_norm])
@pytest.mark.parametrize("is_sliced", [False, True])
def test_check_gives_the_verdict_of_assert_close(examples, reference, is_sliced, request, walks):
    if is_sliced:
        request.getfixturevalue("in_slices")
    gate, right = checks.prepare(reference, *examples), wide_norm(*examples)
    one_element, one_row = right.clone(), right.clone()
    one_element[95, 7] += 0.5
    one_row[50] *= 1.04
    for wrong in (one_element, one_row, right * 1.01, right[:-1], right.half(), 0 * right):
        with pytest.raises(AssertionError) as own:
            gate.check(wrong)
        with pytest.raises(AssertionError) as usual:
            checks.assert_close(wrong, reference, *examples)
        assert str(own.value).split("\n")[0] == str(usual.value).split("\n")[0]
    count = len(walks)
    assert gate.check(right) is None and gate.check(norm(*examples)) is None and len(walks) == count


def test_check_finds_a_wrong_factor_before_a_softmax_in_slices(in_slices):
    x = jnp.asarray(normal(512, 256), "bfloat16")
    gate = checks.prepare(lambda x: jax.nn.softmax((x - x.mean(-1, keepdims=True)) * 0.3), x)

    def kernel(factor):
        scores = (x - x.mean(-1, keepdims=True)).astype("float32") * 0.3 * factor
        return jax.nn.softmax(scores.astype("bfloat16"))

    gate.check(kernel(1))
    with pytest.raises(AssertionError, match="as if the argument of a softmax"):
        gate.check(kernel(1.02))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: checks.prepare(refops.relu, memory=2**30), "number of GiB"),
        (lambda: checks.prepare(refops.relu, memory="8 GB"), "number of GiB"),
        (lambda: checks.prepare(refops.relu, budget=-1), "number of seconds"),
        (lambda: checks.prepare(3, normal(4)), "must be a refops op"),
        (lambda: checks.prepare(refops.relu).check(normal(4)), "its arguments"),
        (lambda: checks.prepare(jnp.sum, normal(4), checks.one_of(0, None)).check(normal(4)), "one call"),
        (lambda: checks.prepare(refops.relu, normal(4)).check(jnp.tanh), "not PjitFunction"),
        (lambda: checks.prepare(refops.relu, normal(4))(normal(4)), "`check`"),
    ],
)
def test_a_request_that_cannot_be_met_says_why(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_interrupt_ends_a_loop_over_kernels_and_spoils_no_later_one():
    def interrupted(x):
        if np.isnan(x).any():
            raise KeyboardInterrupt
        return x * x * x

    gate = checks.prepare(refops.square, framework="numpy", cases=["random", "nan"])
    with pytest.raises(KeyboardInterrupt, match="FAIL"):
        gate(interrupted)
    assert gate(squares).ok


def squares(x):
    return x * x


def cubes(x):
    return x * x * x


def with_what_it_kept(gate, kernel):
    return gate.kept, gate(kernel)


def test_a_gate_goes_to_another_process_and_prepares_there_once():
    gate = checks.prepare(lambda x: jnp.square(x), normal(4, 8), framework="numpy", cases=FEW)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (at_first, sound), (later, faulty) = pool.map(with_what_it_kept, [gate] * 2, [squares, cubes])
    assert at_first == 0 < later and sound.ok and not faulty.ok and sound.results == gate(squares).results


def test_only_the_latest_gates_that_have_arrived_are_kept():
    copies = [pickle.loads(pickle.dumps(checks.prepare(refops.square, seed=seed))) for seed in range(4)]
    assert len(set(copies)) == 4 and gates._received.cache_info().currsize == gates._RECEIVED


def test_a_worker_stays_warm_until_a_kernel_takes_it_down(tmp_path):
    def noting(name, kernel):
        return lambda x: (tmp_path / name).write_text(str(os.getpid())) and kernel(x)

    with checks.prepare(refops.square, framework="numpy", cases=["random"], isolate=True) as gate:
        assert gate(noting("first", squares)).ok and not gate(noting("second", cubes)).ok
        assert gate(lambda x: os.abort()).failures[0].kind == "crashed"
        assert gate(noting("third", squares)).ok
    first, second, third = (int((tmp_path / name).read_text()) for name in ("first", "second", "third"))
    assert first == second != third != os.getpid() and not multiprocessing.active_children()


@pytest.mark.gpu
@pytest.mark.parametrize("reference", [wide_norm, refops.rms_norm])
def test_on_a_gpu_a_kernel_that_writes_nothing_fails_after_a_sound_one(torch, reference):
    x, w = torch.randn(4096, 4096, device="cuda").bfloat16(), torch.randn(4096, device="cuda").bfloat16()
    gate, right = checks.prepare(reference, x, w, cases=["example"], order=0), wide_norm(x, w)
    assert gate(wide_norm).results == checks.verify(wide_norm, reference, x, w, cases=["example"], order=0).results
    assert not gate(lambda x, w: torch.empty_like(x)).ok and gate(norm).ok
    gate.check(right), gate.check(norm(x, w))
    right[-1, -1] += 0.5
    for wrong in (right, 1.01 * wide_norm(x, w)):
        with pytest.raises(AssertionError):
            gate.check(wrong)
    assert pickle.loads(pickle.dumps(gate))(wide_norm).ok


AFTER_A_FATAL_KERNEL = """
import torch, checks, refops

x = torch.randn(2048, 1024, device="cuda")
gate, result = checks.prepare(torch.relu, x, cases=["random"]), x.relu()
gate.check(result)
assert not gate(lambda x: x[torch.tensor([2**20], device=x.device)]).ok
for call in (
    lambda: gate(torch.relu),
    lambda: gate.check(result),
    lambda: checks.verify(torch.relu, torch.relu, x),
    lambda: checks.verify(torch.relu, refops.relu, framework="torch", device="gpu"),
):
    try:
        print(call())
    except ValueError as error:
        print(str(error).partition(":")[0])
"""


@pytest.mark.gpu
def test_no_kernel_is_blamed_for_a_gpu_that_the_one_before_has_killed(torch):
    ran = subprocess.run([sys.executable, "-c", AFTER_A_FATAL_KERNEL], stdout=subprocess.PIPE, text=True, check=False)
    assert ran.stdout.splitlines() == ["An earlier kernel has left the GPU of no more use to this process"] * 4


def test_a_check_on_a_dead_gpu_names_the_cause_and_the_remedy(examples, monkeypatch):
    def dead(*args, **options):
        raise RuntimeError("CUDA error: misaligned address")

    monkeypatch.setattr(gates.closeness, "judged", dead)
    with pytest.raises(ValueError, match=r"(?s)An earlier kernel.*misaligned address.*isolate=True"):
        checks.prepare(norm, *examples).check(norm(*examples))
