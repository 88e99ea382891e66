"""Imports point down, and each part knows only what it should."""

import ast
import graphlib
import pathlib
import re
import subprocess
import sys

import pytest

import refops
from refops.toolkit import declaration_of

ROOT = pathlib.Path(__file__).parents[2]
# A module may import from its own part and from those before it.
PARTS = [
    "core",
    "report",
    "program",
    "balls",
    "frameworks",
    "truth",
    "oracles",
    "cases",
    "judge",
    "differences",
    "laws",
    "kernels",
    "sweeps",
    "searches",
    "models",
    "gradients",
    "audits",
    "cli",
    "plot",
    "run",
    "__init__",
]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "checks").rglob("*.py")}


def imports_of(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            whole = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in whole)


def rank(module):
    return PARTS.index(f"{module}.__init__".split(".")[1])


@pytest.mark.parametrize("module", sorted(MODULES))
def test_imports_point_down(module):
    own = rank(module)
    for name in imports_of(MODULES[module]):
        package = name.partition(".")[0]
        assert package != "checks" or rank(name) <= own, name
        assert package != "refops" or name in ("refops", "refops.toolkit"), name
        if package in ("torch", "cupy", "cupyx", "tensorflow"):
            assert module.startswith(f"checks.frameworks.{package.removesuffix('x')}."), name


def test_there_is_no_circle():
    graph = {module: set(imports_of(path)) & set(MODULES) for module, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_references_import_no_checks_and_neither_imports_a_framework():
    code = "import sys, refops; print('checks' in sys.modules); import checks.run; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["False", "False"]


def test_only_the_jax_adapter_knows_a_jaxpr_and_nothing_reaches_into_an_op():
    for module, path in MODULES.items():
        text = path.read_text(encoding="utf-8")
        assert module.startswith("checks.frameworks.jax.") or not re.search(r"jaxpr|\.eqn", text), module
        assert not re.search(r"\._(declared|signature|usage)\b", text), module


def test_cases_and_judge_name_no_op_or_parameter():
    names = {*refops.OPS, *(name for op in refops.OPS.values() for name in declaration_of(op).defaults)}
    for module, path in MODULES.items():
        if module.startswith(("checks.cases.", "checks.judge.")):
            nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
            assert not names & {node.value for node in nodes if isinstance(node, ast.Constant)}, module
