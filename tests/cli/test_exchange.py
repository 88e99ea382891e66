"""Cases for other languages, and the outputs that come back."""

import pathlib
import re
import shutil
import subprocess
import tomllib

import numpy as np
import pytest

import refops
from checks.run import main

ROOT = pathlib.Path(__file__).parents[2]


def compute(cases, outputs, slope_at_zero=0):
    """A client for abs that knows the format and nothing of refops."""
    outputs.mkdir()
    for case in tomllib.loads((cases / "cases.toml").read_text())["case"]:
        x, g = (np.fromfile(cases / case[key][0]["file"], "<f4") for key in ("inputs", "cotangents"))
        np.abs(x).tofile(outputs / case["values"][0]["file"])
        (g * np.where(x == 0, slope_at_zero, np.sign(x))).astype("<f4").tofile(outputs / case["gradients"][0]["file"])


@pytest.fixture
def judge(tmp_path, capsys):
    def judge(*outputs, cases="cases"):
        status = main(["--judge", str(tmp_path / cases), *(f"--outputs={tmp_path / name}" for name in outputs)])
        return status, "".join(capsys.readouterr())

    assert main(["--export", str(tmp_path / "cases"), "--op", "abs", "--skip", "long"]) == 0
    compute(tmp_path / "cases", tmp_path / "a")
    return judge


def test_two_sets_of_outputs_are_judged_and_compared(judge, tmp_path):
    compute(tmp_path / "cases", tmp_path / "b", slope_at_zero=1)
    assert judge("a")[0] == judge("b")[0] == 0
    status, printed = judge("a", "b")
    assert status == 1 and "different subgradients" in printed


@pytest.mark.parametrize("file", ["00000-abs.value0.bin", "00002-abs.grad0.bin"])
@pytest.mark.parametrize("size", [None, 100, 2**40])
def test_a_missing_truncated_or_huge_output_is_named(judge, tmp_path, file, size):
    if size is None:
        (tmp_path / "a" / file).unlink()
    else:
        with open(tmp_path / "a" / file, "wb") as output:
            output.truncate(size)
    status, printed = judge("a")
    assert status == 1 and file in printed


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[1024]", "[99999999999]", "at most"),
        ('"00000-abs.input', '"../00000-abs.input', "plain file name"),
        ("version = 1", "version = 2", "version"),
        ("op =", "po =", "lacks 'op'"),
        ("extreme = false", 'extreme = "false"', "extreme is 'false', where true or false is due"),
        ('op = "abs"', "op = 3", "op is 3"),
        ("unset = []", 'unset = "x"', "where a list is due"),
        ("shape = [1024]", 'shape = ["1024"]', "a whole number"),
        ('gradients = [{name = "x"', 'gradients = [{name = "y"', "the gradients should be those of x"),
        ("unset = []", "unset = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_damaged_manifest(judge, tmp_path, old, new, said):
    manifest = tmp_path / "cases" / "cases.toml"
    manifest.write_text(manifest.read_text().replace(old, new))
    status, printed = judge("a")
    assert status == 2 and said in printed and "cases.toml" in printed


@pytest.mark.parametrize("has_a_count", [True, False])
def test_a_manifest_that_is_cut_short(judge, tmp_path, has_a_count):
    manifest = tmp_path / "cases" / "cases.toml"
    text = manifest.read_text().rpartition("[[case]]")[0]
    manifest.write_text(text if has_a_count else re.sub(r"count = \d+", "", text))
    status, printed = judge("a")
    assert status == 2 and "were exported" in printed


@pytest.mark.parametrize("flag", ["--op abs,gelu", "--case random,masked", "--dtype bfloat16", "--order 2"])
def test_what_was_never_exported_is_no_pass(judge, tmp_path, capsys, flag):
    assert main(["--judge", str(tmp_path / "cases"), "--outputs", str(tmp_path / "a"), *flag.split()]) == 2
    assert "has no case for" in capsys.readouterr().err


@pytest.mark.parametrize("order", ["0", "1"])
def test_an_error_counts_beside_old_outputs(judge, tmp_path, order):
    assert main(["--export", str(tmp_path / order), "--op", "abs", "--skip", "long", "--order", order]) == 0
    assert judge("a", cases=order)[0] == 0
    (tmp_path / "a" / "00000-abs.error").write_text("boom")
    status, printed = judge("a", cases=order)
    assert status == 1 and "boom" in printed


def test_an_output_that_could_not_be_read_back_is_not_exported(tmp_path, capsys):
    assert main(["--export", str(tmp_path / "c"), "--op", "matmul", "--shapes", "[(8200, 1), (1, 8200)]"]) == 2
    assert "reads at most" in capsys.readouterr().err and not (tmp_path / "c").exists()


def test_a_window_with_an_open_side_is_exported_as_toml(tmp_path):
    line = ["--op", "attention", "--params", "window=(1, None)", "--case", "random"]
    assert main(["--export", str(tmp_path / "c"), *line]) == 0
    case = tomllib.loads((tmp_path / "c/cases.toml").read_text())["case"][0]
    arrays = [np.fromfile(tmp_path / "c" / x["file"], x["dtype"]).reshape(x["shape"]) for x in case["inputs"]]
    exported = refops.attention(*arrays, window=tuple(case["params"]["window"]))
    np.testing.assert_array_equal(exported, refops.attention(*arrays, window=(1, None)))


def test_an_export_overwrites_nothing(judge, tmp_path):
    assert main(["--export", str(tmp_path / "a"), "--op", "abs"]) == 2


def test_cases_of_version_1_still_open(judge, tmp_path):
    compute(ROOT / "tests/stored/cases-1", tmp_path / "old")
    assert judge("old", cases=ROOT / "tests/stored/cases-1")[0] == 0


def test_parameters_and_labels_survive_the_round_trip(tmp_path):
    assert (
        main(
            [
                "--export",
                str(tmp_path / "c"),
                "--op",
                "cross_entropy,vector_norm,topk",
                "--thorough",
                "--order",
                "0",
                "--case",
                "random",
            ]
        )
        == 0
    )
    (tmp_path / "o").mkdir()
    for case in tomllib.loads((tmp_path / "c/cases.toml").read_text())["case"]:
        arrays = [np.fromfile(tmp_path / "c" / x["file"], x["dtype"]).reshape(x["shape"]) for x in case["inputs"]]
        outputs = refops.OPS[case["op"]](*arrays, **case["params"], **dict.fromkeys(case["unset"]))
        for y, entry in zip(outputs if case["op"] == "topk" else [outputs], case["values"], strict=True):
            np.asarray(y).tofile(tmp_path / "o" / entry["file"])
    assert main(["--judge", str(tmp_path / "c"), "--outputs", str(tmp_path / "o")]) == 0


@pytest.mark.skipif(not shutil.which("julia"), reason="needs Julia")
def test_the_julia_client(judge, tmp_path):
    assert main(["--export", str(tmp_path / "both"), "--op", "relu,hypot,add_rms_norm"]) == 0
    for name in ("sound", "faulty"):
        subprocess.run(
            ["julia", ROOT / "examples/julia/kernels.jl", tmp_path / "both", tmp_path / name, name], check=True
        )
    assert judge("sound", cases="both")[0] == 0
    status, printed = judge("faulty", cases="both")
    assert status == 1 and "FAIL relu · value" in printed and "FAIL hypot · grad" in printed and "2 findings" in printed
