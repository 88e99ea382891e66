"""The command line, from flags to exit status."""

import pathlib
import shlex
import subprocess
import sys

import pytest

from tests.helpers import stored

KERNELS = """
import os, time
import numpy as np

def dropping(x):
    return np.fmax(x, 0)

def fragile(x):
    if len(x) == 0:
        os.abort()
    if len(x) == 257:
        time.sleep(600)
    return np.maximum(x, 0)
"""


@pytest.fixture(autouse=True)
def kernels(own_folder):
    pathlib.Path("kernels.py").write_text(KERNELS)


def test_the_references_on_two_devices(run, usual_compilation_in_workers):
    status, printed = run(
        "--op ReLU,softmax --device CPU,cpu:1 --dtype fp32,bf16 --case random,nan --order 2 --json out/r.json"
    )
    report = stored("out/r.json")
    assert status == 0 and "\x1b" not in printed and report["ok"] and report["version"] == 1
    assert {r["device"] for r in report["results"]} == {"cpu", "cpu:1", "cpu vs cpu:1"}
    assert {r["quantity"] for r in report["results"]} == {"value", "grad", "jvp", "grad2"}
    assert report["environment"]["versions"]["jax"] and report["environment"]["devices"]["cpu"]


def test_stock_jax(run):
    status, printed = run("--subject jax --op abs,vector_norm --dtype float32 --case zeros")
    assert status == 1 and "no GPU was found" in printed
    assert (
        "FAIL vector_norm(axis=-1) · grad" in printed
        and "NOTE abs · grad" in printed
        and "expected 0.0   cpu 1.0" in printed
    )


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--device gpu --op relu", "sees no GPU"),
        ("--op sofmax", "Did you mean 'softmax'"),
        ("--op relu --case ignored", "No check was executed"),
        ("--subject numpy --op relu", "No check was executed"),
        ("--op relu --dtype complex64", "real dtype"),
        ("--opp relu", "--help"),
        ("relu", "--op"),
        ("--subject pytorh", "Did you mean 'torch'"),
        ("--subject kernels:droping --op relu", "Did you mean 'dropping'"),
        ("--subject nowhere.py:f --op relu", "no file nowhere.py"),
        ("--subject kernels:dropping", "--op relu"),
        ("--subject kernels:dropping --op hypot", "takes 1 array"),
        ("--op sum --params axis", "axis=-1"),
        ("--op relu --json .", "Cannot write"),
        ("--op relu --json r --html ./r", "--json and --html both name"),
        ("--op relu --known kernels.py --json kernels.py", "--known and --json both name"),
        ("--op relu --baseline kernels.py --html kernels.py", "--baseline and --html both name"),
        ("--op matmul --shapes [(999999,1),(1,999999)]", "their outputs would need"),
        pytest.param(f"--op sum --params axis={'-' * 9000}1", "Cannot read --params", id="deep"),
        ("--shard 0/2", "count from 1"),
        ("--op softmax --sweep", "cannot be swept"),
        ("--op hypot --sweep --dtype float32", "2^64"),
        ("--baseline kernels.py", "kernels.py, line 2"),
    ],
)
def test_what_cannot_run_exits_with_2(run, line, said):
    status, printed = run(line)
    assert status == 2 and said in printed and "Traceback" not in printed


def test_list_and_help(run):
    assert all(word in run("--list")[1] for word in ("gelu(x, *, approximate=False)", "large_mean"))
    assert run("--help")[0] == 0 and "--thorough" in run("-h")[1]


def test_a_printed_command_runs_as_printed(run):
    status, printed = run("--subject kernels.py:dropping --op relu")
    command = printed.partition("Reproduce: python ")[2].splitlines()[0]
    again = subprocess.run([sys.executable, *shlex.split(command)], capture_output=True, text=True)
    assert status == again.returncode == 1 and "x = nan   expected nan   cpu 0.0" in again.stdout


def test_an_abort_and_a_hang_each_cost_one_case(run):
    assert run("--subject kernels:fragile --op relu --timeout 2 --json r.json")[0] == 1
    report = stored("r.json")
    assert {(r["case"], r["kind"]) for r in report["failures"]} == {("empty.batch", "crashed"), ("ragged.all", "hung")}
    assert {"random", "single.all", "long.70001"} <= {r["case"] for r in report["results"] if r["verdict"] == "pass"}


def test_known_findings_and_a_baseline(run):
    line = "--subject kernels:dropping --op relu --case nan,random"
    pathlib.Path("known.toml").write_text(
        '[[finding]]\nop = "relu"\ncase = "nan"\nreason = "fmax"\n'
        '[[finding]]\nop = "relu"\ncase = "random"\nreason = "gone"\n'
    )
    status, printed = run(f"{line} --known known.toml --json old.json")
    assert status == 0 and "KNOWN relu" in printed and "STALE known.toml, line 5" in printed
    status, printed = run(f"{line} --baseline old.json")
    assert status == 0 and "0 new, 0 fixed, 1 unchanged" in printed
    pathlib.Path("kernels.py").write_text(
        "import numpy as np\ndef dropping(x):\n    return np.maximum(x, 0) * (1 if np.isnan(x).any() else 2)\n"
    )
    status, printed = run(f"{line} --baseline old.json")
    assert status == 1 and "1 new, 1 fixed, 0 unchanged" in printed


def test_shards_merge_into_the_whole(run):
    line = "--subject numpy --op exp,abs,sum --dtype float32 --case random"
    assert [run(f"{line} --shard {i}/2 --json {i}.json")[0] for i in (1, 2)] == [0, 0]
    assert run("--merge 1.json 2.json --json all.json")[0] == 0
    assert sorted(r["op"] for r in stored("all.json")["results"] if r["verdict"] == "pass") == [
        "abs",
        "exp",
        "sum",
        "sum",
    ]
    status, printed = run("--merge 1.json 1.json")
    assert status == 2 and "2/2 is missing" in printed


def test_the_cache_is_used_and_survives_damage(run, tmp_path, monkeypatch):
    line = "--op exp --dtype float32 --case random"
    assert run(line)[0] == 0
    (entry,) = (tmp_path / "cache").glob("programs/*/*")
    written = entry.stat().st_mtime_ns
    assert run(line)[0] == 0 and entry.stat().st_mtime_ns == written
    entry.write_bytes(entry.read_bytes()[:100])
    assert run(line)[0] == 0 and entry.stat().st_size > 100
    monkeypatch.setenv("REFOPS_CACHE", str(tmp_path / "kernels.py" / "no folder can be made here"))
    assert run(line)[0] == 0


def test_a_sweep(run):
    status, printed = run("--subject numpy --op exp --sweep --dtype half")
    assert status == 0 and "exp · value · float16: at most 0.5" in printed


def test_files_that_are_about_another_subject_get_a_warning(run):
    old = pathlib.Path(__file__).parents[1] / "stored/report-1.json"
    pathlib.Path("other.json").write_text(old.read_text().replace('"subject": "jax"', '"subject": "torch"'))
    pathlib.Path("k.toml").write_text('[[finding]]\nop = "relu"\nsubject = ["jaxx", "torch", "k.py:f"]\nreason = "x"')
    status, printed = run(f"--merge {old} --baseline other.json --known k.toml")
    assert status == 1 and "The baseline has checks of 'torch'" in printed
    assert printed.count("Unknown subject") == 1 and "line 1: Unknown subject 'jaxx'. Did you mean 'jax'?" in printed
