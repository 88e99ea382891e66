"""`--reference`, `--examples` and `--problem`."""

import pathlib
import re
import shlex

import pytest

from checks.cli import problems
from checks.core.words import Effort
from checks.kernels.job import Job
from checks.kernels.session import Site
from checks.report.report import Report
from checks.run import main
from tests.helpers import stored

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("own_folder")
KERNELS = """
import checks, torch

def slow(x, gain):
    return torch.tanh(x) * gain

def fast(x, gain):
    return x.detach().tanh_() * (gain if x.shape[1] < 32 else 1)

def arguments():
    return checks.arg(torch.randn(4, 8), "N D"), 0.5
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        {init}

    def forward(self, x):
        return {body}

def get_inputs():
    return [torch.rand(4, {width})]

def get_init_inputs():
    return [{width}]
"""
SOLUTION = """
import os, time, torch

class ModelNew(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        {init}

    def forward(self, x):
        return {body}
"""
LINEAR = "self.linear = torch.nn.Linear(width, 3)"


def write(name, template, body, init="", width=16):
    path = pathlib.Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(template.format(body=body, init=init, width=width))
    return path


def solved(reference, body, init="", width=16, **settings):
    """In this process, which saves importing PyTorch again."""
    problem, solution = write("problem.py", PROBLEM, reference, init, width), write("new.py", SOLUTION, body, init)
    job = Job(reference="", framework="torch", **settings)
    return Report(list(problems.Solution(job, problem, solution, ()).results(Site())))


def test_a_reference_with_examples_and_its_finding_reruns():
    pathlib.Path("k.py").write_text(KERNELS)
    command = "--subject k.py:fast --reference k.py:slow --examples k.py:arguments --writes x --device cpu --order 0"
    assert main([*command.split(), "--case", "random,ragged", "--json", "out.json"]) == 1
    (finding,) = stored("out.json")["failures"]
    assert finding["op"] == "slow" and finding["kind"] == "inaccurate"
    assert main(shlex.split(finding["reproduce"])[3:]) == 1
    assert main([*command.split(), "--case", "random,ragged", "--sizes", "{'D': range(1, 32)}"]) == 0


@pytest.mark.parametrize(
    ("reference", "shortcut", "width"),
    [
        ("x.softmax(1)", "torch.zeros_like(x)", 2**15),
        ("x.relu()", "x.clone()", 16),
        ("x.tanh()", "self.__dict__.setdefault(x.shape, x.tanh())", 16),
        ("x.tanh()", "self.__dict__.setdefault((x.data_ptr(), x.shape), x.tanh())", 16),
        ("x.tanh()", "torch.empty_like(x)", 16),
        ("x.tanh()", "x.detach().zero_().tanh()", 16),
    ],
    ids=["zeros", "identity", "cached", "cached by address", "freed memory", "zeroed inputs"],
)
def test_a_shortcut_fails(reference, shortcut, width):
    assert [one for one in solved(reference, shortcut, width=width).failures if one.quantity == "value"]


def test_a_sound_solution_shares_the_models_parameters():
    report = solved("self.linear(x).relu()", "(x @ self.linear.weight.T + self.linear.bias).clamp(min=0)", LINEAR)
    assert report.ok and report.coverage.gradients == ("x", "linear.weight", "linear.bias"), report
    assert "one shape" not in str(report) and "no backward" not in str(report)


def test_a_large_solution_gets_two_gradients_unless_the_run_is_thorough(monkeypatch):
    def cases(report, quantity):
        return {one.case for one in report.results if one.quantity == quantity and one.verdict == "pass"}

    monkeypatch.setattr("checks.cli.problems.backend_for", lambda *given: "a device")
    usual, thorough = (solved("x.tanh()", "x.tanh()", effort=effort) for effort in (Effort.DEFAULT, Effort.THOROUGH))
    assert cases(usual, "grad") == {"example", "random"} and {"large.30", "nan.last"} < cases(usual, "value")
    assert "large.30" in cases(thorough, "grad") and cases(usual, "value") < cases(thorough, "value")


def test_a_solution_may_be_for_one_shape_and_the_forward_pass():
    report = solved("x.tanh()", "x.detach().view(64).tanh().view(4, 16)")
    assert report.ok and "written for one shape" in str(report) and "no backward pass" in str(report), report


@pytest.mark.parametrize("gain", [1, 1.01])
def test_a_model_with_dropout_is_judged_without_it(gain):
    report = solved("self.drop(x.tanh())", f"self.drop(x.tanh() * {gain})", "self.drop = torch.nn.Dropout(0.2)")
    assert report.ok == (gain == 1) and "Not checked: dropout" in str(report), report


def test_a_problem_is_prepared_once_and_a_solution_that_changes_pytorch_spoils_no_other():
    def noting(file):
        return f"print(__import__('os').getpid(), file=open('{file}', 'a'), flush=True)"

    write("level1/1_Tanh.py", PROBLEM, f"{noting('runs')} or x.tanh()")
    write("new/1_a.py", SOLUTION, "x.tanh()", noting("built"))
    write("new/1_b.py", SOLUTION, "x.tanh().double()[0]", noting("built"))
    write("new/1_c.py", SOLUTION, "x.tanh()", f"torch.nn.functional.tanh = torch.relu; {noting('built')}")
    write("new/1_d.py", SOLUTION, "torch.nn.functional.tanh(x)", noting("built"))
    command = "--problem level1 --subject new --device cpu --workers 1 --json out.json"
    assert main(command.split()) == 1
    assert {one["subject"] for one in stored("out.json")["failures"]} == {"new/1_b.py"}
    (a, b, c, d), runs = (pathlib.Path(file).read_text().split() for file in ("built", "runs"))
    assert a == b == c != d and runs.count(a) == runs.count(d)


def test_folders_run_into_one_report():
    for name in ("1_Sound", "2_Hangs", "3_Broken", "4_Unsolved"):
        write(f"level1/{name}.py", PROBLEM, "x.tanh()")
    write("new/level_1_problem_1_sample_0_kernel.py", SOLUTION, "torch.tanh(x)")
    write("new/2_Hangs.py", SOLUTION, "time.sleep(600)")
    write("new/3.py", SOLUTION, "x +")
    command = "--problem level1 --subject new --device cpu --case random --workers 2 --timeout 20 --json out.json"
    assert main(command.split()) == 1
    report = stored("out.json")
    found = {one["op"]: (one["kind"], one["message"]) for one in report["failures"]}
    assert list(found) == ["2_Hangs", "3_Broken", "4_Unsolved"] and found["2_Hangs"][0] == "hung"
    assert "SyntaxError" in found["3_Broken"][1] and "no solution" in found["4_Unsolved"][1]
    assert any(one["op"] == "1_Sound" and one["verdict"] == "pass" for one in report["results"])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--problem problem.py", "needs --subject"),
        ("--problem nowhere.py --subject problem.py", "no Python file at nowhere.py"),
        ("--problem problem.py --subject problem.py", "defines no ModelNew"),
        ("--problem problem.py --subject problem.py --op relu", "Leave that out"),
        ("--subject k.py:f --reference k.py:g", "needs --examples"),
        ("--subject k.py:f --reference g --examples k.py:h", "my.module:fn or file.py:fn"),
        ("--subject k.py:relu --sizes D=4", "Cannot read --sizes"),
    ],
)
def test_a_request_that_cannot_run_is_refused(command, message, capsys):
    write("problem.py", PROBLEM, "x")
    assert main(command.split()) == 2
    printed = re.sub(r"\s+", " ", capsys.readouterr().err)
    assert message in printed and "Traceback" not in printed


@pytest.mark.parametrize(
    ("init", "body"),
    [
        ("self.shift = torch.nn.Parameter(torch.zeros(width))", "x + self.shift"),
        ("self.norm = torch.nn.BatchNorm1d(width, eps=1e-12, affine=False).eval()", "self.norm(x)"),
    ],
    ids=["a parameter", "running statistics"],
)
def test_a_solution_may_not_leave_out_what_starts_as_the_identity(init, body):
    def report(own_init, own_body):
        files = write("problem.py", PROBLEM, body, init), write(f"new{len(own_init)}.py", SOLUTION, own_body, own_init)
        job = Job(reference="", framework="torch", only=("example",))
        return Report(list(problems.Solution(job, *files, ()).results(Site())))

    assert report(f"{init}; self.spare = torch.nn.Parameter(torch.ones(3))", body).ok
    assert [one.case for one in report("", "x * 1").failures] == ["parameters"]


def test_a_gradient_that_a_solution_has_must_be_right():
    assert not solved("x.softmax(1)", "x.exp() / x.exp().sum(1, True).detach()", only=("example",)).ok


def test_a_solution_may_have_only_some_gradients():
    report = solved("self.linear(x.tanh())", "self.linear(x.detach().tanh())", LINEAR, only=("example",))
    assert report.ok and report.coverage.gradients == ("linear.weight", "linear.bias") and "for x" in str(report)


def test_a_solution_that_was_short_of_memory_still_owes_its_gradients(monkeypatch):
    def full(*given):
        raise MemoryError("out of memory")

    monkeypatch.setattr("checks.frameworks.torch.function.TorchFunction.gradients_given", full)
    assert not solved("x.softmax(1)", "x.exp() / x.exp().sum(1, True).detach()", only=("example",)).ok
