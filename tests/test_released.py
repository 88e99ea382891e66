"""Programs that were written against the first release keep working. `stored/interface-1.json` was taken from it."""

import dataclasses
import hashlib
import importlib
import inspect
import json
import pathlib
import pickle

import numpy as np
import pytest

import checks
import refops
from checks.cases.arrays import LADDER
from checks.cli import options
from checks.kernels.job import Job
from checks.report import json_file

RELEASED = json.loads((pathlib.Path(__file__).parent / "stored/interface-1.json").read_text(encoding="utf-8"))


def public(name):
    module, _, attribute = name.rpartition(".")
    if module == "checks.plot":
        pytest.importorskip("matplotlib")
    assert attribute in importlib.import_module(module).__all__
    return getattr(importlib.import_module(module), attribute)


def test_every_call_is_still_possible():
    for name, released in RELEASED["signatures"].items():
        function = public(name)
        if released:
            parameters = inspect.signature(function).parameters.values()
            now = [
                f"{p.name} {p.kind.name.lower()}" + ("" if p.default is p.empty else f" = {p.default!r}")
                for p in parameters
            ]
            assert [one for one in now if one in released] == released, name
            assert all("keyword_only = " in one for one in now if one not in released), name


def test_every_attribute_and_flag_is_still_there():
    for name, attributes in RELEASED["attributes"].items():
        assert set(attributes) <= set(dir(public(name))), name
    assert set(RELEASED["flags"]) <= set(options._flags())


@pytest.mark.parametrize("name", RELEASED["cases"])
def test_cases_keep_their_names_and_values(name):
    """Users' baselines and known findings depend on them."""
    digest = hashlib.sha256()
    newer = [
        "tiled",
        "powers",
        "huge",
        "grouped",
        "offset",
        "overlapped",
        "refilled",
        "twice",
        "frozen",
        "repeated",
        "pooled",
        "alone",
        "confident",
        *LADDER,
    ]
    for case in Job(reference=name, dtype="bfloat16", framework="numpy").suite.cases(skip=newer):
        digest.update(case.name.encode())
        for x in (*case.arrays, *case.cotangents, *case.tangents):
            digest.update(b"" if x is None else x.tobytes())
    assert digest.hexdigest()[:16] == RELEASED["cases"][name]


def test_the_words_of_a_result_are_still_strings():
    (finding,) = checks.verify(lambda x: np.fmax(x, 0), refops.relu, framework="numpy", cases=["nan"]).failures
    words = finding.verdict, finding.kind, finding.quantity
    assert repr(words) == "('fail', 'nan_dropped', 'value')" and f"{words[0]:>5}" == " fail"
    assert json.loads(json.dumps(dataclasses.asdict(finding)))["verdict"] == {"fail": "fail"}[finding.verdict]
    assert pickle.loads(pickle.dumps(finding)) == finding
    own = dataclasses.replace(finding, verdict="note", kind="my own", quantity="grad3")
    assert checks.Report([own]).notes == [own] and (own.kind, own.quantity) == ("my own", "grad3")


def test_a_report_of_the_first_release_folds_as_it_did(tmp_path):
    where = {"op": "relu", "subject": "torch", "device": "cpu", "dtype": "float32", "quantity": "value"}
    results = [
        {"case": "inf", "verdict": "note", "kind": "nan", "message": "On an extreme input: NaN."},
        {"case": "range", "verdict": "note", "kind": "inaccurate", "message": "On an extreme input: Off."},
        {"case": "empty.batch", "verdict": "error", "kind": "raised", "message": "IndexError: no row"},
        {"case": "single.all", "verdict": "error", "kind": "raised", "message": "ValueError: one row"},
        {"case": "ragged.7", "verdict": "error", "kind": "raised", "message": "ValueError: seven rows"},
    ]
    stored = {"format": "refops-report", "version": 1, "strict": False, "complete": True, "environment": {}}
    (tmp_path / "old.json").write_text(json.dumps(stored | {"results": [where | one for one in results]}))
    report = json_file.load(tmp_path / "old.json")
    assert (len(report.notes), len(report.failures)) == (1, 2)
