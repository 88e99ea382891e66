"""A block that Triton would compile for minutes is refused. A stand-in for Triton lets this run without a GPU."""

import sys
import types

import pytest

from checks.core.case import Case
from checks.frameworks.refusal import is_refusal
from checks.frameworks.triton import SlowToCompile, without_huge_blocks


@pytest.fixture
def kernel(monkeypatch):
    class JITFunction:
        arg_names = ("width", "BLOCK")
        params = tuple(types.SimpleNamespace(name=name, is_constexpr=name.isupper()) for name in arg_names)

        def run(self, *args, **kwargs):
            return "launched"

    monkeypatch.setitem(sys.modules, "triton", types.SimpleNamespace(JITFunction=JITFunction))
    return JITFunction()


def test_only_a_block_that_is_too_large_for_its_threads_is_refused(kernel):
    with without_huge_blocks():
        assert kernel.run(2**17, 1024) == kernel.run(70_001, BLOCK=2**17, num_warps=32) == "launched"
        with pytest.raises(SlowToCompile, match="131,072 for 128 threads"):
            kernel.run(70_001, 2**17)
    assert kernel.run(70_001, 2**17) == "launched"


def test_a_static_assert_is_a_refusal_and_any_other_error_of_the_compiler_is_not():
    nested, case = RuntimeError("at 3:4"), Case("ragged.all", ())
    assert not is_refusal(nested, case)
    nested.__cause__ = type("CompileTimeAssertionFailure", (Exception,), {})("at 39:4")
    assert is_refusal(nested, case) and is_refusal(nested.__cause__, case)
