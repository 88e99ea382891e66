"""The manual's examples, the notebooks, and the generated pages.

python -m tests.test_docs   writes those pages anew.
"""

import collections
import inspect
import pathlib
import re
import shlex
import subprocess
import sys

import pytest

import checks
import refops
from checks.cli import options
from checks.judge.allowances import ALLOWANCES

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The examples of these pages are run by tests that also check what they print.
RUN_ELSEWHERE = {
    "docs/findings.md",  # tests/test_findings.py
    "docs/tolerance.md",  # tests/test_manual.py
    "docs/tutorial.md",  # tests/test_manual.py
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def op_table():
    lines = [
        "# Ops",
        "",
        "Generated from `refops.OPS` by `python -m tests.test_docs`. ℂ marks the ops that take complex input.",
        "The dimensions are those of each array in turn, under the names that `sizes` takes.",
    ]
    families = {}
    for op in refops.OPS.values():
        families.setdefault(op.__module__.rpartition(".")[2].replace("_", " ").capitalize(), []).append(op)
    for family, ops in sorted(families.items()):
        lines += ["", f"## {family}", "", "| Call | Dimensions | Definition |", "|---|---|---|"]
        for op in ops:
            text = " ".join(inspect.cleandoc(op.__doc__).split()).replace("|", r"\|")
            dims = ", ".join(f"({arg.dims})" for arg in op._declared.inputs.args.values())
            lines.append(f"| `{op._usage()}`{' ℂ' * op._declared.inputs.complex} | {dims} | {text} |")
    return "\n".join(lines) + "\n"


def allowance_table():
    lines = [
        "# Allowances",
        "",
        "Generated from `checks/judge/allowances.py` by `python -m tests.test_docs`.",
        "",
        "An *allowance* is a reason for which a result that misses its [tolerance](verdicts.md) is still no fault.",
        "What it covers becomes a note, or is counted as not judged. Allowances are tried only after a miss, in the",
        "order below, and `report.results[i].allowances` names those that a check needed.",
        "[Verdicts](verdicts.md#misses-that-become-notes) gives their limits in full.",
        "",
        "| Name | What it covers | Why |",
        "|---|---|---|",
        *(f"| `{one.name}` | {one.covers} | {one.reason} |" for one in ALLOWANCES),
    ]
    return "\n".join(lines) + "\n"


GENERATED = {"docs/ops.md": op_table, "docs/allowances.md": allowance_table}


@pytest.mark.parametrize("page", GENERATED)
def test_a_generated_page_is_current(page):
    assert (ROOT / page).read_text(encoding="utf-8") == GENERATED[page](), "run python -m tests.test_docs"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """What GitHub makes of each heading: lower case, no punctuation, hyphens for spaces, and a number if it repeats."""
    found, seen = set(), collections.Counter()
    for heading in re.findall(r"(?m)^#+ +(.*?) *$", prose(page)):
        words = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading)
        anchor = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and name_of(page) not in RUN_ELSEWHERE], ids=name_of
)
def test_examples_run(page, tmp_path, monkeypatch):
    source = "\n".join(blocks(page, "python"))
    if "torch" in source:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(source, encoding="utf-8")
    scope = {"__name__": "example"}
    exec(compile(source, str(tmp_path / "example.py"), "exec"), scope)
    assert {"checks", "refops"} & set(scope)


@pytest.mark.parametrize(
    ("library", "launcher"),
    [
        ("torch.distributed", ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]),
        ("transformers", []),
    ],
)
def test_examples_that_are_files_of_their_own_run(library, launcher, tmp_path):
    pytest.importorskip(library)
    (source,) = [one for one in blocks(ROOT / "docs/how-to/find-a-difference.md", "py") if f"from {library}" in one]
    (tmp_path / "example.py").write_text(source, encoding="utf-8")
    assert subprocess.run([sys.executable, *launcher, tmp_path / "example.py"], timeout=300).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "\n".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if command := re.match(r"(?:refops|python -m checks\.run) (.*)", line):
            assert options.checked(options.read(shlex.split(command[1], comments=True))).flags
    assert not broken_links(page)


def test_a_link_to_a_missing_page_or_heading_is_found(tmp_path):
    (tmp_path / "other.md").write_text(
        "# Is `it` right?\n## Twice\n## Twice\n```sh\n# comment\n```\n", encoding="utf-8"
    )
    sound = ["other.md", "other.md#is-it-right", "other.md#twice-1", "#here"]
    broken = ["gone.md", "other.md#comment", "other.md#twice-2", "#twice"]
    links = " ".join(f"[text]({link})" for link in sound + broken)
    (tmp_path / "page.md").write_text(f"# Here\n{links} `table[0](x)`", encoding="utf-8")
    assert broken_links(tmp_path / "page.md") == broken


def test_every_flag_and_public_name_is_documented():
    assert not [
        name
        for name in options._flags()
        if len(name) > 1 and f"--{name}" not in (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    ]
    assert not [name for name in checks.__all__ if name not in (ROOT / "docs/interface.md").read_text(encoding="utf-8")]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.name)
def test_notebooks_run(path, monkeypatch):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbclient.NotebookClient(nbformat.read(path, 4), timeout=600).execute()
    assert any(cell.get("outputs") for cell in notebook.cells)


if __name__ == "__main__":
    for page, text in GENERATED.items():
        (ROOT / page).write_text(text(), encoding="utf-8")
