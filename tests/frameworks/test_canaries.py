"""A change in PyTorch's insides breaks loudly."""

import contextlib
import importlib
import re

import pytest

import checks
from tests.quality.test_imports import MODULES


@pytest.fixture
def hooks(torch):
    """With no hook proved yet."""
    module = importlib.import_module("checks.frameworks.torch.hooks")
    yield importlib.reload(module)
    importlib.reload(module)


@pytest.mark.parametrize("name", ["module_calls", "handouts", "autocasts", "backward_calls"])
def test_a_hook_that_notices_nothing_is_refused(hooks, monkeypatch, name):
    monkeypatch.setattr(hooks, "intercepted", lambda *given: contextlib.nullcontext())
    with pytest.raises(ValueError, match="refops cannot see"):
        getattr(hooks, name)(print)


def test_an_audit_that_cannot_see_custom_functions_is_refused(torch, hooks, monkeypatch):
    monkeypatch.setattr(hooks.private, "applied_functions", lambda *given: contextlib.nullcontext())
    with pytest.raises(ValueError, match="cannot see hand-written backward passes"):
        checks.audit(torch.tanh, torch.ones(3))


def test_an_op_that_has_been_renamed_is_refused(torch):
    from checks.frameworks.torch import ops

    with pytest.raises(ValueError, match=r"aten\.old_name"):
        ops.require_known(["sum", "old_name"])


def test_private_names_are_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch\S* import _|\._(schema|overloadname)\b|_orig_mod")
    users = [name for name, path in MODULES.items() if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["checks.frameworks.torch.private"]
