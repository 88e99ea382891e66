"""Stored files that are damaged, or that do not belong together."""

import json
import pathlib

import pytest

import checks
from checks.report import json_file, known, merging

OLD_REPORT = (pathlib.Path(__file__).parents[1] / "stored/report-1.json").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"complete": true', '"complete": "false"', "complete is 'false', where true or false is due"),
        ('"strict": false,', "", "strict is missing"),
        ('"version": 1', '"version": true', "version True, where a whole number is due"),
        ('"elements": 8}', '"elements": true}', "in result 1, elements is True"),
        ('"elements": 8}', '"units": NaN}', "units is nan"),
        ('"elements": 8}', '"elements": ' + "9" * 400 + "}", "a whole number"),
        ('"elements": 8}', '"elements": ' + "9" * 5000 + "}", "is not a report"),
        ('"elements": 8}', '"also": [1]}', "an item of also is 1"),
        ('"elements": 8}', '"sizes": {"N": "8"}}', "an item of sizes"),
        ('"verdict": "pass"', '"verdict": "good"', "its verdict is 'good'"),
        ('"verdict": "pass",', "", "lacks 'verdict'"),
        ('"results": [', '"results": [3,', "in result 1, it is 3"),
        ('{"cpu": "AMD EPYC"}', '"cpu"', "an item of environment"),
        ('"axis": -1', '"axis": ' + "[" * 500 + "]" * 500, "nested too deeply"),
        ('"axis": -1', '"axis": ' + "[" * 10**5 + "]" * 10**5, "nested too deeply"),
    ],
    ids=lambda text: text[:24],
)
def test_a_damaged_report_is_named_with_its_cause(tmp_path, old, new, said):
    (tmp_path / "r.json").write_text(OLD_REPORT.replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=f"r.json .*{said}"):
        json_file.load(tmp_path / "r.json")


@pytest.mark.parametrize("line", ["op = " + "[" * 5000 + "]" * 5000, "a." * 3000 + "b = 1"], ids=["lists", "keys"])
def test_known_findings_that_are_nested_too_deeply(tmp_path, line):
    (tmp_path / "k.toml").write_text(f"[[finding]]\n{line}")
    with pytest.raises(ValueError, match="nested too deeply"):
        known.load(tmp_path / "k.toml")


def test_a_known_finding_may_name_a_reference_of_ones_own(tmp_path):
    (tmp_path / "k.toml").write_text('[[finding]]\nop = "Slow"\nreason = "meant"')
    found = checks.Result(
        op="Slow", subject="k.py:fast", device="cpu", dtype="", case="nan", quantity="value", verdict="fail", kind="nan"
    )
    assert known.apply(known.load(tmp_path / "k.toml", names_ops=False), [found])[0][0].known == "meant"


def shards(tmp_path, labels, old="", new="", devices=None):
    for number, label in enumerate(labels):
        report = json.loads(OLD_REPORT)
        report["environment"]["run"]["shard"] = label
        report["environment"]["devices"] |= devices or {}
        text = json.dumps(report)
        (tmp_path / f"{number}.json").write_text(text.replace(old, new) if number else text)
    return [str(tmp_path / f"{number}.json") for number in range(len(labels))]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"jax": "0.10.2"', '"jax": "0.12.1"', "jax is 0.10.2 in .*0.json, and 0.12.1 in"),
        ("AMD EPYC", "Apple M2", "cpu is AMD EPYC"),
        ('"devices": {', '"devices": {"gpu": "H100", ', "different runs"),
        ('"seed": 0', '"seed": 1', "--seed is 0"),
        ("2/2", "2/3", "the same count"),
        ("2/2", "2/two", "its shard is"),
    ],
)
def test_shards_of_different_runs_are_not_joined(tmp_path, old, new, said):
    with pytest.raises(ValueError, match=said):
        merging.merge(shards(tmp_path, ["1/2", "2/2"], old, new))


def test_the_hosts_of_gpus_may_differ_and_so_may_whole_runs(tmp_path):
    joined = merging.merge(shards(tmp_path, ["1/2", "2/2"], "AMD EPYC", "Xeon", {"gpu": "H100"}))
    assert joined.environment["devices"] == {"cpu": "AMD EPYC, Xeon", "gpu": "H100"}
    joined = merging.merge(shards(tmp_path, ["1/1", "1/1"], '"jax": "0.10.2"', '"jax": "0.12.1"'))
    assert joined.environment["versions"]["jax"] == "0.10.2, 0.12.1"
