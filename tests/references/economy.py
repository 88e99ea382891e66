"""Fixtures for tests that trace and compile hundreds of programs, and run each of them once on a few numbers."""

import contextlib
import functools
import gc

import jax
import pytest
from jax._src import compiler

# XLA's default CPU code generator takes longer over each fusion than its older one does, whatever LLVM is asked to do.
_HASTY = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}


@pytest.fixture(scope="module")
def lean_tracing():
    """Changes no result. Traces are many long-lived objects, which the collector would walk again and again."""
    thresholds, frames = gc.get_threshold(), jax.config.jax_traceback_in_locations_limit
    gc.set_threshold(100_000, 20, 20)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    yield
    jax.clear_caches()  # they are not keyed by these settings, nor by those of `hasty_compilation`
    jax.config.update("jax_traceback_in_locations_limit", frames)
    gc.set_threshold(*thresholds)


@functools.cache
def _known_options():
    """XLA refuses an option that it has retired."""
    known = {}
    for name, value in _HASTY.items():
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known


@pytest.fixture
def hasty_compilation(lean_tracing, monkeypatch):
    """XLA still simplifies and fuses, but the machine code is not what users get. So it cannot certify a primitive.

    `jax.jit(compiler_options=...)` will not do: it is refused inside another trace, which is where `oracle` puts it.
    """
    usual, known = compiler.get_compile_options, _known_options()

    def hasty(*args, env_options_overrides=None, **kwargs):
        return usual(*args, env_options_overrides=known | dict(env_options_overrides or {}), **kwargs)

    monkeypatch.setattr(compiler, "get_compile_options", hasty)
