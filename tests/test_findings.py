"""The ten findings that lead docs/findings.md: each snippet prints what the page says, on the versions it names."""

import contextlib
import dataclasses
import importlib.metadata
import pathlib
import re
import subprocess
import sys

import pytest

PAGE = pathlib.Path(__file__).parents[1] / "docs/findings.md"
DISTRIBUTIONS = {"PyTorch": "torch", "JAX": "jax", "Liger": "liger-kernel"}
ENTRY = re.compile(r"(?ms)^### (\d+)\. [^\n]+\n\n\*\*(\w+) ([^*]+), on the (CPU|GPU)\.\*\*.*?^```python\n(.*?)^```")


@dataclasses.dataclass
class Finding:
    number: str
    library: str
    versions: str
    device: str
    source: str

    @property
    def printed(self):
        """What the library gives and what is due, from the comments beside the two calls of `print`."""
        return re.findall(r"(?m)^print\(.*\)  # (.+)$", self.source)

    def names(self, version):
        """2.13 stands for 2.13.0+cpu, and 0.10.2 does not stand for 0.10.20."""
        return any(re.match(rf"{re.escape(named)}(?!\d)", version) for named in re.findall(r"\d[\d.]+", self.versions))


FINDINGS = [Finding(*parts) for parts in ENTRY.findall(PAGE.read_text(encoding="utf-8"))]


def each_on(device):
    chosen = [finding for finding in FINDINGS if finding.device == device]
    return pytest.mark.parametrize("finding", chosen, ids=lambda finding: f"{finding.number}-{finding.library}")


def skip_unless_named(finding):
    try:
        installed = importlib.metadata.version(DISTRIBUTIONS[finding.library])
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"{finding.library} is not installed")
    if not finding.names(installed):
        pytest.skip(f"finding {finding.number} names {finding.library} {finding.versions}, and this is {installed}")


@contextlib.contextmanager
def on_the_cpu(library):
    """JAX would choose a GPU, and a snippet may set PyTorch's threads."""
    with contextlib.ExitStack() as stack:
        if library == "JAX":
            import jax

            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        else:
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
        yield


def test_ten_findings_each_state_a_wrong_result_without_refops():
    assert [finding.number for finding in FINDINGS] == [str(n) for n in range(1, 11)]
    assert PAGE.read_text(encoding="utf-8").count("```python") == len(FINDINGS), "no test runs the other snippets"
    for finding in FINDINGS:
        got, due = finding.printed
        assert got != due
        assert finding.library in DISTRIBUTIONS
        assert not re.search(r"\b(refops|checks)\b", finding.source)
        compile(finding.source, f"finding {finding.number}", "exec")


@pytest.mark.parametrize(
    ("version", "named"), [("2.11.0", True), ("2.13.0+cpu", True), ("2.12.1", False), ("2.130.0", False)]
)
def test_a_finding_names_a_release_with_its_patches_and_builds(version, named):
    assert Finding("1", "PyTorch", "2.11 and 2.13", "CPU", "").names(version) == named


@each_on("CPU")
def test_a_finding_shows_on_the_cpu(finding, capsys):
    skip_unless_named(finding)
    with on_the_cpu(finding.library):
        exec(finding.source, {})
    assert capsys.readouterr().out.splitlines() == finding.printed


@pytest.mark.gpu
@each_on("GPU")
def test_a_finding_shows_on_the_gpu(finding, torch):
    """In a process of its own, since cuDNN's plans outlive a call."""
    skip_unless_named(finding)
    run = subprocess.run([sys.executable, "-c", finding.source], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == finding.printed


@pytest.mark.parametrize(("factor", "status"), [(1, "confirmed"), (2, "DIFFERS")])
def test_mpmath_confirms_a_gradient_only_if_it_agrees(factor, status, monkeypatch):
    """Of an op with two outputs, whose cotangents both count."""
    pytest.importorskip("mpmath")
    from benchmarks import confirm
    from checks.core.result import Result

    loop = confirm.LOOPS["add_rms_norm"]
    monkeypatch.setitem(confirm.LOOPS, "add_rms_norm", lambda *a, **k: (loop(*a, **k)[0], factor * (a[0] + a[1])))
    where = {"op": "add_rms_norm", "subject": "torch", "device": "cpu", "dtype": "float32", "case": "random"}
    assert confirm.confirm(Result(**where, quantity="grad", verdict="fail", at=(0, 1, 2)))[0] == status
