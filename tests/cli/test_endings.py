"""However a run ends, nothing is lost, stale or left running."""

import os
import pathlib
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import stored

OLD_REPORT = pathlib.Path(__file__).parents[1] / "stored/report-1.json"
KERNELS = """
import os, pathlib, signal, subprocess, time
import numpy as np

def start_a_child():
    pathlib.Path("draft").write_text(f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}")
    os.replace("draft", "pids")

def stuck(x):
    if len(x) == 0:
        start_a_child()
        time.sleep(600)
    return np.maximum(x, 0)

def crashing(x):
    if len(x) == 0:
        start_a_child()
        os.kill(os.getpid(), signal.SIGRTMIN + 1)
    return np.maximum(x, 0)
"""


@pytest.fixture(autouse=True)
def kernels(own_folder):
    pathlib.Path("kernels.py").write_text(KERNELS)


def is_running(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def assert_all_have_ended():
    pids = pathlib.Path("pids").read_text().split()
    for _ in range(300):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.1)
    pytest.fail(f"{pids} live on")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_signal_ends_the_workers_and_their_children(stop):
    pathlib.Path("r.json").write_text('{"ok": true}')
    line = [sys.executable, "-m", "checks.run", "--subject", "kernels:stuck", "--framework", "numpy", "--op", "relu"]
    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    process = subprocess.Popen([*line, "--json", "r.json"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    signal.signal(signal.SIGHUP, usual)
    with process:
        while not os.path.exists("pids") and process.poll() is None:
            time.sleep(0.1)
        if stop == signal.SIGHUP:
            process.stdout.close()  # the terminal is gone too
        process.send_signal(stop)
        assert process.stdout.closed or b"Traceback" not in process.stdout.read()
    assert_all_have_ended()
    report = stored("r.json")
    assert not report["complete"] and not report["ok"]
    if stop != signal.SIGKILL:
        assert process.returncode == 2 and any(r["verdict"] == "pass" for r in report["results"])


def test_a_job_that_is_given_up_after_known_crashes_is_not_complete(run, monkeypatch):
    monkeypatch.setattr("checks.kernels.session.Work.most_crashes", 1)
    pathlib.Path("known.toml").write_text('[[finding]]\nop = "relu"\nkind = "crashed"\nreason = "it aborts"')
    status, printed = run("--subject kernels:crashing --framework numpy --op relu --known known.toml --json r.json")
    report = stored("r.json")
    assert status == 2 and "INCOMPLETE" in printed and not report["complete"] and not report["ok"]
    assert any(f"killed by signal {signal.SIGRTMIN + 1}" in r.get("message", "") for r in report["results"])
    assert_all_have_ended()


def test_an_import_that_hangs_is_timed_and_leaves_no_old_report(run):
    pathlib.Path("sleepy.py").write_text("import time\ntime.sleep(600)")
    for name in ("r.json", "r.xml"):
        pathlib.Path(name).write_text('{"ok": true}')
    status, printed = run("--subject sleepy.py:f --op relu --timeout 0.5 --json r.json --junit r.xml")
    assert status == 2 and "sleepy.py:f did not load within 0.5 s (--timeout)" in printed
    assert not stored("r.json")["ok"] and "did not load" in stored("r.json")["results"][0]["message"]
    assert 'errors="1"' in pathlib.Path("r.xml").read_text()


def test_a_misspelt_op_leaves_no_old_report(run):
    pathlib.Path("r.json").write_text('{"ok": true}')
    assert run("--op rleu --json r.json")[0] == 2 and not stored("r.json")["ok"]
    status, printed = run(f"--merge {OLD_REPORT} r.json")
    assert status == 2 and "r.json is of a run that ended before it had any result" in printed


def test_no_solution_is_blamed_if_jax_cannot_start(run, monkeypatch):
    """As on a GPU that others have filled."""
    pytest.importorskip("torch")
    pathlib.Path("problem.py").write_text(
        "import torch\nModel = torch.nn.Tanh\nget_init_inputs = list\nget_inputs = lambda: [torch.rand(4, 16)]"
    )
    pathlib.Path("solution.py").write_text("import torch\nModelNew = torch.nn.Tanh")
    monkeypatch.setenv("JAX_PLATFORMS", "absent")
    status, printed = run("--problem problem.py --subject solution.py")
    assert status == 2 and "JAX could not start" in printed and "Traceback" not in printed, printed


def test_jax_without_a_cpu_is_refused(run, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    status, printed = run("--op relu --device cpu")
    assert status == 2 and "Add cpu to JAX_PLATFORMS" in printed and "Traceback" not in printed, printed


def test_one_unwritable_report_costs_no_other(run):
    status, printed = run(f"--merge {OLD_REPORT} --json /dev/full --html r.html --junit r.xml")
    assert status == 2 and "Cannot write /dev/full" in printed and "FAIL vector_norm" in printed
    assert all("vector_norm" in pathlib.Path(name).read_text() for name in ("r.html", "r.xml"))


def test_a_baseline_outlasts_a_run_that_was_to_replace_it(run):
    shutil.copy(OLD_REPORT, "r.json")
    pathlib.Path("part.json").write_text(OLD_REPORT.read_text().replace('"complete": true', '"complete": false'))
    assert run("--op rleu --baseline r.json --json r.json")[0] == 2
    assert run("--merge part.json --baseline r.json --json r.json")[0] == 2
    assert stored("r.json") == stored(OLD_REPORT) and not stored("r.json.incomplete")["complete"]


def test_a_local_module_wins_over_an_installed_one():
    pathlib.Path("gfloat.py").write_text("import numpy as np\ndef relu(x): return np.maximum(x, 0)")
    line = [sys.executable, "-P", "-m", "checks.run", "--subject", "gfloat:relu", "--case", "random"]
    assert subprocess.run(line, capture_output=True).returncode == 0
