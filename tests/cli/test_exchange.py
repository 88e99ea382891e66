"""Cases for other languages, and the outputs that come back."""

import pathlib
import shutil
import subprocess
import tomllib

import numpy as np
import pytest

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
    ],
)
def test_a_damaged_manifest(judge, tmp_path, old, new, said):
    manifest = tmp_path / "cases" / "cases.toml"
    manifest.write_text(manifest.read_text().replace(old, new))
    status, printed = judge("a")
    assert status == 2 and said in printed and "cases.toml" in printed


def test_an_export_overwrites_nothing(judge, tmp_path):
    assert main(["--export", str(tmp_path / "a"), "--op", "abs"]) == 2


def test_cases_of_version_1_still_open(judge, tmp_path):
    compute(ROOT / "tests/stored/cases-1", tmp_path / "old")
    assert judge("old", cases=ROOT / "tests/stored/cases-1")[0] == 0


def test_parameters_and_labels_survive_the_round_trip(tmp_path):
    import refops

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
    assert main(["--export", str(tmp_path / "both"), "--op", "relu,hypot"]) == 0
    for name in ("sound", "faulty"):
        subprocess.run(
            ["julia", ROOT / "examples/julia/kernels.jl", tmp_path / "both", tmp_path / name, name], check=True
        )
    assert judge("sound", cases="both")[0] == 0
    status, printed = judge("faulty", cases="both")
    assert status == 1 and "FAIL relu · value" in printed and "FAIL hypot · grad" in printed and "2 findings" in printed
