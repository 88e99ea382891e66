"""Files that refops writes and reads, and what a notebook shows."""

import dataclasses
import html.parser
import pathlib
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import checks
import refops
from checks import plot
from checks.report import json_file, junit, known, page, terminal

STORED = pathlib.Path(__file__).parents[1] / "stored"
MARKUP = "</pre><script>document.title='run'</script><img src=x onerror=alert(1)>[bold red]]]>&amp;$x$\x1b[2J\x00"


def result(**fields):
    usual = {"op": "relu", "subject": "jax", "device": "cpu", "dtype": "float32", "case": "nan", "quantity": "value"}
    return checks.Result(**usual | {"verdict": "fail", "kind": "nan_dropped"} | fields)


@pytest.fixture
def marked_up():
    text = dict.fromkeys(["op", "subject", "device", "message", "cause", "reproduce"], MARKUP)
    results = [
        result(**text, evidence=(MARKUP,)),
        result(op="exp", verdict="pass"),
        result(verdict="unsupported", message=MARKUP),
    ]
    return checks.Report(results, environment={"devices": {MARKUP: MARKUP}})


def tags_and_text(document):
    tags, text, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), text.append
    parser.feed(document)
    return tags, "".join(text)


def test_markup_stays_text_everywhere(marked_up, capsys):
    shown = MARKUP.replace("\x1b", "\\x1b").replace("\x00", "\\x00")
    for document, scripts in ((page.document(marked_up), 1), (marked_up._repr_html_(), 0)):
        tags, text = tags_and_text(document)
        assert tags.count("script") == scripts and "img" not in tags and shown in text
    assert shown in ElementTree.fromstring(junit.dumps(marked_up)).find(".//failure").text
    for printed in (str(marked_up), str(marked_up.failures[0])):
        assert shown in printed and "\x1b" not in printed
    terminal.show(marked_up, notes_in_full=True)
    printed = capsys.readouterr().out
    assert shown in printed and "\x1b" not in printed


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize(
    ("action", "hidden"), [("filter.value = 'exp'; filter", 3), ("failing.checked = true; failing", 2)]
)
def test_the_page_filters_in_a_browser(marked_up, tmp_path, action, hidden):
    events = "for (const name of ['input', 'change']) target.dispatchEvent(new Event(name))"
    *setup, control = action.split("; ")
    script = f"<script>{setup[0]}; const target = {control}; {events}</script>"
    (tmp_path / "page.html").write_text(page.document(marked_up) + script)
    flags = "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run"
    flags += " --disable-background-networking --disable-component-update --disable-sync --dump-dom"
    line = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "page.html").as_uri()]
    shown = subprocess.run(line, capture_output=True, text=True, timeout=120).stdout
    assert len(re.findall(r'class="item"[^>]* hidden=""', shown)) == hidden and "<title>refops: 1 finding" in shown


def test_junit_counts_and_never_passes_what_did_not_run(marked_up):
    suite = ElementTree.fromstring(junit.dumps(marked_up))[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]
    assert ElementTree.fromstring(junit.dumps(dataclasses.replace(marked_up, complete=False)))[0].get("errors") == "1"


def test_json_keeps_everything(marked_up, tmp_path):
    report = dataclasses.replace(
        marked_up, results=[*marked_up.results, result(params={"ord": np.inf, "axis": (0, 1)}, at=(0, 3))]
    )
    (tmp_path / "r.json").write_text(json_file.dumps(report))
    assert json_file.load(tmp_path / "r.json") == report
    (tmp_path / "r.json").write_text(json_file.dumps(report).replace('"version": 1', '"version": 9'))
    with pytest.raises(ValueError, match="Upgrade"):
        json_file.load(tmp_path / "r.json")


def test_files_of_version_1_still_open():
    report = json_file.load(STORED / "report-1.json")
    marked, stale = known.apply(known.load(STORED / "known-1.toml"), report.results)
    assert [f.kind for f in report.failures] == ["nan"] and not stale and checks.Report(marked).ok


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_known_findings_as_windows_writes_them(tmp_path, encoding):
    text = (
        '[[Finding]]\r\nOp = "ReLU"\r\nDevice = ["CUDA:0", "CPU"]\r\ndtype = "FP32"\r\nREASON = "Müller\'s kernel"\r\n'
    )
    (tmp_path / "k.toml").write_bytes(text.encode(encoding))
    marked, stale = known.apply(known.load(tmp_path / "k.toml"), [result(), result(dtype="bfloat16")])
    assert [r.known for r in marked] == ["Müller's kernel", ""] and not stale


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[[finding]]\nop = relu\n", "line 2"),
        ('\n\n[[finding]]\nop = "relu"\n', "line 3: each entry needs"),
        ('[[finding]]\nop = "rleu"\nreason = "x"', "line 1: Unknown op"),
        ('[[finding]]\nop = "relu"\ndtyp = "f32"\nreason = "x"', "Did you mean 'dtype'"),
        ('\n[finding]\nop = "relu"', r"line 2: .*\[\[finding\]\]"),
        ("version = 2", "reads version 1"),
    ],
)
def test_a_malformed_file_of_known_findings(tmp_path, text, said):
    (tmp_path / "k.toml").write_text(text)
    with pytest.raises(ValueError, match=said):
        known.load(tmp_path / "k.toml")


def test_an_op_and_a_sweep_show_themselves():
    assert "The gradient at the origin" in tags_and_text(refops.hypot._repr_html_())[1]
    swept = checks.sweep(np.exp, refops.exp, dtype="float16", framework="numpy")
    assert "img" in tags_and_text(swept._repr_html_())[0]
    assert plot.ulp({r"$\bad": swept})._repr_png_().startswith(b"\x89PNG")


def test_kinks_are_marked():
    derivative = plot.op(refops.relu6, span=(-1, 7)).axes[1]
    assert derivative.lines[1].get_xydata().tolist() == [[0, 0], [6, 0]]


def test_one_wrong_column_survives_the_shrinking_of_a_map():
    x = np.ones((3, 5000), "float32")
    image = plot.errors(x * (np.arange(5000) < 4999), refops.relu, x).axes[0].images[0].get_array()
    assert image[:, -1].all() and not image[:, :-1].any()
