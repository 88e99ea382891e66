"""The tests trace and compile thousands of programs, and run most of them once on a few numbers."""

import collections
import functools
import gc
import hashlib
import os
import re
import threading

import jax
import pytest
from jax._src import compiler
from jax._src.interpreters import mlir

from checks.frameworks.jax.devices import hasty_compilation as hasty_compilation_of

# These test refops' own reasoning. The others also vouch for the machine code that users get.
_HASTY_FOLDERS = ("cases", "cli", "gradients", "judge", "kernels", "laws", "models", "report", "truth")
_HASTY_FILES = (
    "test_adapters.py",
    "test_conformance.py",
    "test_corpus.py",
    "test_docs.py",
    "test_dynamo.py",
    "test_independence.py",
    "test_meshes.py",
    "test_modules.py",
    "test_one_judge.py",
    "test_random_programs.py",
    "test_power.py",
    "test_reproducers.py",
    "test_rule_corpus.py",
    "test_torch.py",
    "test_truth.py",
)
_MOST_PROGRAMS = 1500  # that are kept for later tests. Each holds a few of a process's 65,530 memory maps.
_USUAL_FLAGS = os.environ["XLA_FLAGS"]

_programs = collections.OrderedDict()
_lock = threading.Lock()
_has_been_hasty = False  # since JAX's caches were last cleared
_compile, _new_context = compiler.backend_compile_and_load, mlir.make_ir_context


def _compile_once(backend, module, devices, options, callbacks):
    """JAX compiles each new function, though an earlier test may have had the same program with the same options."""
    if callbacks or backend.platform != "cpu":
        return _compile(backend, module, devices, options, callbacks)
    text = re.sub(r"module @\S+", "", module.operation.get_asm(enable_debug_info=False), count=1)
    key = hashlib.sha256(text.encode()).digest(), tuple(devices), options.SerializeAsString()
    program = _programs.get(key) or _compile(backend, _for_this_thread(module), devices, options, callbacks)
    with _lock:
        _programs[key] = program
        _programs.move_to_end(key)
        if len(_programs) > _MOST_PROGRAMS:
            _programs.popitem(last=False)
    return program


@functools.lru_cache(maxsize=1)
def _context_of(test):
    return _new_context()


def _context():
    """Making one takes as long as lowering a small program. So the main thread keeps its own until the test ends."""
    is_main = threading.current_thread() is threading.main_thread()
    return _context_of(os.environ.get("PYTEST_CURRENT_TEST")) if is_main else _new_context()


def _for_this_thread(module):
    """The main thread may go on lowering in the module's context, while another one compiles."""
    if threading.current_thread() is threading.main_thread():
        return module
    return mlir.ir.Module.parse(mlir.module_to_bytecode(module), _new_context())


def pytest_configure():
    """Changes no result. Traces are many long-lived objects, which the collector would walk again and again."""
    gc.set_threshold(100_000, 20, 20)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    compiler.backend_compile_and_load = _compile_once
    mlir.make_ir_context = _context


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays


def _hasten(monkeypatch):
    """XLA still simplifies and fuses, but the machine code is not what users get. So it cannot certify a primitive.

    `jax.jit(compiler_options=...)` will not do: it is refused inside another trace, which is where `oracle` puts it.
    """
    global _has_been_hasty
    usual, known = compiler.get_compile_options, hasty_compilation_of("cpu", 0)

    def hasty(*args, env_options_overrides=None, **kwargs):
        return usual(*args, env_options_overrides=known | dict(env_options_overrides or {}), **kwargs)

    monkeypatch.setattr(compiler, "get_compile_options", hasty)
    monkeypatch.setattr("checks.frameworks.jax.cache.compiled", lambda key, device, compile: compile())
    flags = (f"--{name}={str(value).lower()}" for name, value in known.items())
    monkeypatch.setenv("XLA_FLAGS", " ".join([_USUAL_FLAGS, *flags]))  # for the processes that it starts
    _has_been_hasty = True


@pytest.fixture
def hasty_compilation(monkeypatch):
    _hasten(monkeypatch)


@pytest.fixture
def usual_compilation_in_workers(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", _USUAL_FLAGS)


@pytest.fixture(autouse=True, scope="module")
def compilation_of_the_file(request):
    global _has_been_hasty
    is_hasty = request.path.parent.name in _HASTY_FOLDERS or request.path.name in _HASTY_FILES
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_hasty and jax.default_backend() == "cpu":
            _hasten(monkeypatch)
        elif _has_been_hasty:
            jax.clear_caches()  # they are not keyed by these options
            _has_been_hasty = False
        yield
