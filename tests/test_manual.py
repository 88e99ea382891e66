"""The tutorial, the worked tolerance, the glossary and the advice on findings say what the code does."""

import re
import runpy
import sys

import numpy as np
import pytest

import checks
from checks.core.case import GIVEN, Case
from checks.core.words import Kind
from checks.judge.marks import MESSAGES, Mark
from checks.kernels.binding import Given
from checks.kernels.closeness import binding_for
from checks.truth.expected import Expected
from checks.truth.noise import DRAWS
from tests.test_docs import ROOT, blocks

TUTORIAL, TOLERANCE = ROOT / "docs/tutorial.md", ROOT / "docs/tolerance.md"
# These numbers change with the processor's speed or last bits, or with each new case, and no sentence rests on them.
INCIDENTAL = r"[\d,]+(?= (?:launches|pass|more))|(?<=uniform error of 0\.[45])\d"


def steady(text):
    return re.sub(INCIDENTAL, "", text).strip()


@pytest.fixture
def folder(torch, tmp_path, monkeypatch):
    """With the tutorial's files in it. The first line of each names it."""
    for source in blocks(TUTORIAL, "python"):
        (tmp_path / source.split()[1]).write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("checks.kernels.launches.LAUNCHES", 4)
    with torch.random.fork_rng([]):
        yield tmp_path
    sys.modules.pop("swiglu", None)


def mend(kernel):
    old, new = (line[1:] for line in blocks(TUTORIAL, "diff")[0].splitlines())
    kernel.write_text(kernel.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def test_the_tutorials_finding(folder, capsys):
    report = runpy.run_path(str(folder / "check.py"))["report"]
    finding, note, _ = blocks(TUTORIAL, "text")
    assert steady(capsys.readouterr().out).startswith(steady(finding + note))
    assert {r.verdict for r in report.results if r.case == "example"} == {"pass"}


@pytest.mark.full_effort
def test_the_tutorials_mended_kernel(folder, capsys):
    mend(folder / "swiglu.py")
    report = runpy.run_path(str(folder / "check.py"))["report"]
    assert steady(capsys.readouterr().out) == steady(blocks(TUTORIAL, "text")[-1])
    assert not any(r.unjudged for r in report.results if "frozen" in r.case), "its gradient is not due"


def test_the_tutorials_test_passes(folder):
    mend(folder / "swiglu.py")
    test = runpy.run_path(str(folder / "test_swiglu.py"))["test_swiglu"]
    assert test(refops_device="cpu") is None  # it has assertions of its own


def tables(page):
    """For each table of the page, a dict from the first cell of each row to its other cells."""
    found = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page.read_text(encoding="utf-8")):
        _, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        found.append({first: others for first, *others in rows})
    return found


def assert_is_printed(table, numbers, scale=1):
    """Each cell is its number, rounded to the digits that it shows."""
    assert table.keys() == numbers.keys()
    for name, cells in table.items():
        digits = [len(cell.partition(".")[2]) for cell in cells]
        assert cells == [f"{x * scale:.{n}f}" for x, n in zip(numbers[name], digits, strict=True)], name


@pytest.fixture
def worked(torch):
    """The reference, x and y of the worked tolerance."""
    scope = {}
    exec(blocks(TOLERANCE, "python")[0], scope)
    return scope["reference"], scope["x"], scope["y"]


def expected_of(reference, x, y):
    binding = binding_for(x, reference, Given(args=(x, y)))
    return Expected(binding.reference, Case(GIVEN, tuple(map(np.asarray, binding.examples))))


def units_of(expected):
    (tight, loose, _), limit = expected.units(0), expected.precision.limit
    allowed = {f"{limit} tight units": limit * tight, f"{limit} loose units": limit * loose}
    return {"tight unit": tight, "loose unit": loose, **allowed}


def verdict_on(result, *call):
    try:
        return "note" if checks.assert_close(result, *call).notes else "pass"
    except AssertionError:
        return "fail"


def test_the_numbers_of_the_worked_tolerance(worked):
    (_, x, y), expected = worked, expected_of(*worked)
    steps, draws, units, _, _ = tables(TOLERANCE)
    assert expected.precision.eps == 2**-23 and len(expected.departures[0]) == DRAWS == 8
    assert_is_printed(steps, {"`x * x`": x * x, "`y * y`": y * y, "truth": expected.truth[0]})
    departures = {f"draw {n}": own for n, own in enumerate(expected.departures[0], 1)}
    assert_is_printed(draws, departures | {"wobble": expected.wobble[0]}, 1e6)
    own, (tight, loose, _) = expected.precision.eps * expected.truth[0], expected.units(0)
    assert_is_printed(units, units_of(expected) | {"eps times the truth": own, "the row's mean": loose - tight}, 1e6)
    assert tight == pytest.approx(own + expected.wobble[0]) and loose == pytest.approx(tight + tight.mean())


def test_the_verdicts_of_the_worked_tolerance(worked, torch, capsys):
    reference, x, y = worked
    for error, verdicts in tables(TOLERANCE)[3].items():
        results = reference(x, y) + torch.eye(2) * int(error) * 1e-6
        assert [verdict_on(result, *worked) for result in results] == verdicts
    exec("\n".join(blocks(TOLERANCE, "python")), {})
    assert capsys.readouterr().out.startswith(blocks(TOLERANCE, "text")[0])


def test_the_worked_tolerance_in_bfloat16(worked, torch):
    reference, x, y = worked[0], worked[1].bfloat16(), worked[2].bfloat16()
    expected = expected_of(reference, x, y)
    assert_is_printed(tables(TOLERANCE)[4], units_of(expected) | {"wobble": expected.wobble[0]})
    assert reference(x, y).tolist() == [2, 2.25] and verdict_on(reference(x, y), reference, x, y) == "pass"
    x, y = torch.randn(2, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    with pytest.raises(AssertionError, match=r"bfloat16\n  Case given: On average [\d.]+% too large"):
        checks.assert_close((1.01 * reference(x.float(), y.float())).bfloat16(), reference, x, y)


def test_every_kind_of_finding_has_advice():
    rows = {name: cells for table in tables(ROOT / "docs/how-to/act-on-a-finding.md") for name, cells in table.items()}
    kinds = {name.strip("`"): cells for name, cells in rows.items() if name.startswith("`")}
    assert kinds.keys() == set(Kind) - {Kind.NONE} and all(len(cells) == 3 and all(cells) for cells in kinds.values())
    for mark, message in MESSAGES.items():
        if mark is not Mark.INACCURATE:  # its message nearly always gives way to one with the size of the error
            assert message.partition(":")[0] in kinds[mark.kind][0]


def test_the_glossary_is_in_order_and_leads_on():
    _, *entries = re.split(r"(?m)^### ", (ROOT / "docs/glossary.md").read_text(encoding="utf-8"))
    words = [entry.partition("\n")[0].lower() for entry in entries]
    assert "wobble" in words and words == sorted(set(words))
    assert not [word for word, entry in zip(words, entries, strict=True) if not re.search(r"\]\([\w/-]+\.md", entry)]
