"""`configs`. The tests run on a stand-in for Triton's tuner, and on the real one too where that is installed."""

import collections
import functools
import importlib
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import checks
import refops
from checks.core.errors import UsageError
from checks.core.patching import intercepted
from checks.frameworks.autotuner import label_of
from checks.report import baseline, json_file
from checks.run import main
from tests.helpers import normal
from tests.kernels import tuners
from tests.kernels.tuners import Doubling, off_in

X = normal(4, 64)
FEW = {"framework": "numpy", "order": 0, "effort": "quick"}


def twice(x):
    return 2 * x


def label(block, warps):
    return f"BLOCK={block}, num_warps={warps}, num_stages=3"


def verify(kernel, **options):
    return checks.verify(kernel, twice, X, **FEW | options)


def blamed(report):
    return sorted(finding._blamed_config for finding in report.failures)


@pytest.fixture(params=["stand-in", "triton"])
def module(request, monkeypatch):
    if request.param == "triton":
        return pytest.importorskip(tuners.MODULE)
    monkeypatch.setitem(sys.modules, tuners.MODULE, tuners)
    return tuners


def test_only_the_examples_are_timed_and_each_shape_keeps_one_configuration(module):
    kernel = Doubling()
    report = verify(kernel, effort="default")
    assert report.ok and kernel.timed == [X.shape] * 12
    assert {r.configs["double"] for r in report.results if r.case == "example"} == {label(16, 2)}
    by_shape = collections.defaultdict(set)
    for shape, *config in kernel.launches[12:]:
        by_shape[shape].add(tuple(config))
    count = len({r.configs["double"] for r in report.results if r.configs})
    assert all(len(own) == 1 for own in by_shape.values()) and count > 2
    assert f'that ran: {count} of 12 for double. configs="all" runs each one.' in str(report)


def test_a_case_that_is_rerun_by_its_name_gets_the_same_configuration(module):
    kernel = Doubling()
    usual = {r.case: r.configs for r in verify(kernel, effort="default").results}
    for name in ("ragged.all", "single.all", "nan"):
        assert verify(kernel, effort="default", cases=[name]).results[0].configs == usual[name]


def test_the_tuner_is_left_as_it_was_and_a_choice_that_it_has_made_is_used(module):
    kernel, method = Doubling(), module.Autotuner.run
    before = dict(vars(kernel.tuner))
    verify(kernel, configs="all")
    assert vars(kernel.tuner) == before and not kernel.tuner.cache and module.Autotuner.run is method
    kernel(X)
    (key,), kernel.timed = kernel.tuner.cache, []
    chosen = kernel.tuner.cache[key] = kernel.tuner.best_config = kernel.tuner.configs[-1]
    assert verify(kernel).results[0].configs == {"double": label(64, 4)} and not kernel.timed
    assert kernel.tuner.cache == {key: chosen} and kernel.tuner.best_config is chosen


def test_a_run_times_only_so_many_configurations_and_says_so(module):
    stages = [Doubling(name=name) for name in ("first", "second", "third")]

    def kernel(x):
        return functools.reduce(lambda y, stage: stage(y), stages, x) / 4

    report = verify(kernel)
    assert report.ok and [len(stage.timed) for stage in stages] == [12, 12, 0]
    assert "Not checked: the tuner's own choice for third, with" in str(report)
    assert "own choice" not in str(verify(kernel, configs="all")) and len(stages[2].timed) == 12
    kernel(X)
    report = verify(kernel)
    assert report.results[0].configs["third"] == label(16, 2) and "own choice" not in str(report)


def test_the_cache_on_disk_is_read_and_not_written(monkeypatch):
    monkeypatch.setitem(sys.modules, tuners.MODULE, tuners)
    kernel = Doubling()
    kernel.tuner.cache_results = True
    assert verify(kernel).ok and kernel.timed and not kernel.tuner.disk
    kernel.tuner.disk[(64,)] = kernel.tuner.configs[0]
    assert verify(kernel).results[0].configs == {"double": label(8, 1)}


@pytest.mark.parametrize(("when", "case"), [(lambda y: True, "example"), (lambda y: y.shape[-1] > 99, "ragged.all")])
def test_a_fault_in_one_configuration_is_named_and_its_line_reproduces_it(module, when, case):
    kernel = Doubling(off_in((32, 4), when=when))
    report = verify(kernel, configs="all")
    (finding,) = report.failures
    assert finding.case == case and f"Faulty configuration: double with {label(32, 4)}" in str(finding)
    assert "12 of 12 for double." in str(report) and f"configs={{'double': '{label(32, 4)}'}}" in finding.reproduce
    kernel.launches.clear()
    with pytest.raises(AssertionError, match=f"Case {case}"):
        eval(finding.reproduce, {"checks": checks, "kernel": kernel, "twice": twice, "examples": [X]})
    assert {launch[1:] for launch in kernel.launches} == {(32, 4)}


@pytest.mark.parametrize("faulty", [[(8, 1), (64, 2)], [(16, 2), (64, 2)]], ids=["two others", "the tuner's own"])
def test_one_faulty_configuration_hides_no_other(module, faulty):
    report = verify(Doubling(off_in(*faulty)), configs="all")
    assert blamed(report) == sorted(f"double with {label(*config)}" for config in faulty)


def test_a_fault_of_every_configuration_is_one_finding_and_hides_no_worse_one(module):
    def spoil(y, *config):
        y *= 3 if config == (8, 4) else 1.001

    assert blamed(verify(Doubling(spoil), configs="all")) == ["", f"double with {label(8, 4)}"]


def test_a_configuration_that_raises_while_it_is_timed_is_named(module):
    kernel = Doubling(lambda y, *config: 1 / (config != (8, 4)))
    finding = verify(kernel).failures[0]
    assert (finding.case, finding.kind, finding.configs) == ("example", "raised", {"double": label(8, 4)})
    assert blamed(verify(kernel, configs="all")) == [f"double with {label(8, 4)}"]


def test_a_configuration_that_kills_the_device_while_a_shape_is_tried_is_named(module):
    def spoil(y, *config):
        if y.shape[-1] > 99:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    kernel = Doubling(spoil)
    (finding,) = verify(kernel).failures
    assert finding.configs == {"double": label(*kernel.launches[-1][1:])} and "configs=" in finding.reproduce


def test_a_backward_kernel_in_another_thread_is_reached_and_told_from_the_forward_one(module, torch):
    forward, backward = Doubling(off_in((16, 2)), "forward"), Doubling(off_in((8, 2)), "backward")

    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.from_numpy(forward(x.detach().numpy()))

        @staticmethod
        def backward(ctx, g):
            with ThreadPoolExecutor(1) as pool:
                return torch.from_numpy(pool.submit(backward, g.detach().numpy()).result())

    report = checks.verify(Twice.apply, twice, torch.tensor(X, requires_grad=True), effort="quick", configs="all")
    assert blamed(report) == [f"backward with {label(8, 2)}", f"forward with {label(16, 2)}"]
    assert set(backward.timed) == {X.shape} and "12 of 12 for forward, 12 of 12 for backward" in str(report)


def test_what_the_author_prunes_is_never_launched(module):
    def prune(configs, arguments, **keywords):
        return [own for own in configs if own.num_warps > 1 and own.kwargs["BLOCK"] <= max(arguments["width"], 8)]

    kernel = Doubling(prune=prune)
    report = verify(kernel, configs="all", effort="default")
    assert report.ok and "8 of 12 for double (its author prunes 4)" in str(report)
    assert all(warps > 1 and block <= max(shape[-1], 8) for shape, block, warps in kernel.launches)


def test_a_configuration_that_does_not_fit_is_a_gap(module):
    def spoil(y, block, warps):
        if block > 16:
            raise module.OutOfResources(block, 16, "shared memory")

    report = verify(Doubling(spoil), configs="all")
    assert report.ok and "6 of 12 for double" in str(report)
    assert "Not checked where it does not fit: double with BLOCK=" in str(report) and "and 5 more" in str(report)
    assert verify(Doubling(spoil), effort="default").ok
    pinned = verify(Doubling(spoil), configs={"double": "BLOCK=64"})
    assert not pinned.ok and "Not judged: double with BLOCK=64. It never ran." in str(pinned)


class Adding(Doubling):
    def store(self, y, values):
        y += values


def test_a_kernel_that_accumulates_needs_reset_to_zero_or_a_hook(module):
    assert verify(Adding(reset=["y"]), configs="all").ok
    assert verify(Adding(hook=lambda arguments: arguments["y"].zero_()), configs="all").ok
    kernel = Adding()
    (finding,) = verify(kernel, configs="all").failures
    assert "reset_to_zero" in finding.cause and not finding.blamed
    with pytest.raises(AssertionError, match="reset_to_zero"):
        eval(finding.reproduce, {"checks": checks, "kernel": kernel, "twice": twice, "examples": [X]})


def test_a_subclass_is_taken_over_whether_or_not_it_calls_its_base(module):
    class Calling(module.Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    class Copied(module.Autotuner):
        run = module.Autotuner.run

    for kind in (Calling, Copied):
        kernel = Doubling(off_in((8, 2)), kind=kind)
        assert blamed(verify(kernel, configs="all")) == [f"double with {label(8, 2)}"] and len(kernel.timed) == 12


def test_the_host_code_sees_the_configuration_that_was_launched(module):
    kernel = Doubling()

    def reading(x):
        y = kernel(x)
        return y * (kernel.tuner.best_config.kwargs["BLOCK"] == kernel.launches[-1][1])

    assert verify(reading, configs="all").ok


def test_without_examples_the_plain_case_gets_every_configuration(module):
    kernel = Doubling(off_in((8, 2)))
    report = checks.verify(lambda x: kernel(np.abs(x)) / 2, refops.abs, cases=["random"], configs="all", **FEW)
    assert blamed(report) == [f"double with {label(8, 2)}"] and not kernel.timed


def test_a_pin_may_name_some_settings_and_a_wrong_one_never_passes(module):
    kernel = Doubling()
    assert verify(kernel, configs={"double": "num_warps = 4"}).ok and {own[2] for own in kernel.launches} == {4}
    with pytest.raises(UsageError, match="double has no configuration with BLOCK=7"):
        verify(kernel, configs={"double": "BLOCK=7"})
    report = verify(kernel, configs={"triple": "BLOCK=8"})
    assert not report.ok and "The tuned kernels that were launched: double." in str(report)


def test_a_gate_keeps_nothing_of_one_kernels_tuner_for_the_next(module):
    gate = checks.prepare(twice, X, configs="all", **FEW)
    assert blamed(gate(Doubling(off_in((8, 2))))) == [f"double with {label(8, 2)}"]
    report = gate(Doubling())
    assert report.ok and "12 of 12 for double" in str(report) and not gate(twice).ok


def test_all_configurations_of_a_kernel_without_a_tuner_are_not_ok():
    report = verify(twice, configs="all")
    assert not report.ok and not report.failures and "launched nothing through Triton's tuner" in str(report)
    assert "tuner" not in str(verify(twice))


@pytest.mark.parametrize("given", ["first", 3, {}, {"double": 3}, {"double": "fast"}, ["all"]])
def test_bad_configs(given):
    with pytest.raises(UsageError, match="`configs` is"):
        verify(twice, configs=given)


def test_a_stored_report_keeps_the_blame_and_a_baseline_excuses_only_that_configuration(module, tmp_path):
    report = verify(Doubling(off_in((8, 2))), configs="all", cases=["example"])
    report.save(tmp_path / "report.json")
    stored = json_file.load(tmp_path / "report.json")
    assert stored.failures == report.failures
    now = verify(Doubling(off_in((8, 2), (8, 4))), configs="all", cases=["example"])
    assert blamed(checks.Report(baseline.compare(now, stored).results)) == [f"double with {label(8, 4)}"]


def test_a_library_that_wraps_an_intercepted_method_keeps_its_wrapper():
    class Tuner:
        def run(self):
            return "own"

    with intercepted(Tuner, "run", lambda run, tuner: "intercepted"):
        Tuner.run = functools.partialmethod(lambda self, run: f"locked {run(self)}", Tuner.run)
    assert Tuner().run() == "locked own"


KERNEL_FILE = """
import os
import numpy as np
from tests.kernels import tuners

tuners.install()

def spoil(y, *config):
    if config == (64, 4):
        y *= 1.5
    if config == (32, 1) and y.shape[-1] > 99 and os.environ.get("TUNED_KERNEL_CRASHES"):
        os._exit(3)
    if config == (64, 1) and y.shape[-1] > 99:
        y *= 1.5

_kernel = tuners.Doubling(spoil)

def kernel(x):
    return _kernel(x)

def reference(x):
    return 2 * x

def examples():
    return np.ones((4, 64), "float32")
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "tuned_kernel.py").write_text(KERNEL_FILE, encoding="utf-8")
    return tmp_path / "tuned_kernel.py"


def run_command(file, *flags):
    names = [word for name in ("reference", "examples") for word in (f"--{name}", f"{file}:{name}")]
    status = main(["--subject", f"{file}:kernel", *names, "--order", "0", *flags, "--json", f"{file}.json"])
    return status, json_file.load(f"{file}.json")


def test_the_command_pins_its_finding(file):
    status, report = run_command(file, "--configs", "all", "--case", "example", "--device", "cpu")
    assert status == 1 and blamed(report) == [f"double with {label(64, 4)}"]
    assert main([*shlex.split(report.failures[0].reproduce)[3:], "--json", f"{file}.json"]) == 1
    assert json_file.load(f"{file}.json").failures[0].configs == {"double": label(64, 4)}


def test_a_configuration_that_kills_its_worker_hides_no_later_one(file, monkeypatch):
    monkeypatch.setenv("TUNED_KERNEL_CRASHES", "1")
    _, report = run_command(file, "--configs", "all", "--effort", "quick", "--device", "cpu")
    (crash,) = [finding for finding in report.failures if finding.kind == "crashed"]
    assert report.complete and crash.configs == {"double": label(32, 1)} and label(32, 1) in crash.reproduce
    assert {f"double with {label(64, 1)}", f"double with {label(64, 4)}"} <= set(blamed(report))


@pytest.mark.parametrize("flags", ["--subject torch --op relu --configs all", "--subject k.py:relu --configs {1"])
def test_bad_flags(flags, capsys):
    assert main(flags.split()) == 2 and "--configs" in capsys.readouterr().err


@pytest.fixture
def tuned(torch):
    pytest.importorskip("triton")
    return importlib.import_module("examples.tuned_kernel")


@pytest.mark.gpu
@pytest.mark.parametrize("isolate", [False, True])
def test_a_fault_in_one_configuration_of_a_real_kernel(tuned, isolate):
    examples = tuned.examples()
    report = checks.verify(tuned.faulty, tuned.reference, *examples, configs="all", effort="quick", isolate=isolate)
    assert blamed(report) == ["_forward with ROWS=4, BLOCK=128, num_warps=4, num_stages=3"], report
    assert "12 of 12 for _forward, 12 of 12 for _backward" in str(report)
    assert not tuned._forward.cache and not tuned._backward.cache
    names = {"checks": checks, "kernel": tuned.faulty, "reference": tuned.reference, "examples": examples}
    with pytest.raises(AssertionError, match="ROWS=4, BLOCK=128"):
        eval(report.failures[0].reproduce, names)


@pytest.mark.gpu
def test_tritons_cache_on_disk_is_read_and_not_written(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuned._forward, "cache_results", True)
    monkeypatch.setattr(tuned._forward, "cache", {})
    (x,) = tuned.examples()
    check = functools.partial(checks.assert_matches, tuned.sound, tuned.reference, x, cases=["example"], order=0)
    check()
    assert not list(tmp_path.rglob("*.autotune.json"))
    tuned.sound(x)
    assert list(tmp_path.rglob("*.autotune.json"))
    tuned._forward.cache.clear()
    monkeypatch.setattr(type(tuned._forward), "_bench", None)
    assert check().results[0].configs == {"_forward": label_of(tuned._forward.best_config)}
