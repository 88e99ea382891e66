"""The tests trace and compile thousands of programs, and run most of them once on a few numbers."""

import gc

import jax
import pytest
from jax._src import compiler

from checks.frameworks.jax.devices import hasty_compilation as hasty_compilation_of

# These test refops' own reasoning. The others also vouch for the machine code that users get.
_HASTY_FOLDERS = ("gradients", "judge", "kernels", "laws", "models", "report", "truth")
_HASTY_FILES = (
    "test_adapters.py",
    "test_conformance.py",
    "test_corpus.py",
    "test_modules.py",
    "test_one_judge.py",
    "test_random_programs.py",
    "test_power.py",
    "test_truth.py",
)


def pytest_configure():
    """Changes no result. Traces are many long-lived objects, which the collector would walk again and again."""
    gc.set_threshold(100_000, 20, 20)
    jax.config.update("jax_traceback_in_locations_limit", 0)


def _hasten(monkeypatch):
    """XLA still simplifies and fuses, but the machine code is not what users get. So it cannot certify a primitive.

    `jax.jit(compiler_options=...)` will not do: it is refused inside another trace, which is where `oracle` puts it.
    """
    usual, known = compiler.get_compile_options, hasty_compilation_of("cpu", 0)

    def hasty(*args, env_options_overrides=None, **kwargs):
        return usual(*args, env_options_overrides=known | dict(env_options_overrides or {}), **kwargs)

    monkeypatch.setattr(compiler, "get_compile_options", hasty)
    monkeypatch.setattr("checks.frameworks.jax.cache.compiled", lambda key, device, compile: compile())


@pytest.fixture
def hasty_compilation(monkeypatch):
    _hasten(monkeypatch)


@pytest.fixture(autouse=True, scope="module")
def compilation_of_the_file(request):
    is_hasty = request.path.parent.name in _HASTY_FOLDERS or request.path.name in _HASTY_FILES
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_hasty and jax.default_backend() == "cpu":
            _hasten(monkeypatch)
        else:
            jax.clear_caches()  # they are not keyed by these options
        yield
