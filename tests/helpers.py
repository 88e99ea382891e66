"""Shared by the tests."""

import json
import linecache
import pathlib

import jax
import numpy as np

import checks


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def half(*shape, seed=0):
    return normal(*shape, seed=seed).astype(jax.numpy.bfloat16)


def kinds(results):
    return {result.kind for result in results}


def with_gradient(function, gradient):
    """A JAX kernel whose reverse mode is `gradient(*arrays, cotangent)`."""
    kernel = jax.custom_vjp(lambda *xs: function(*xs))
    kernel.defvjp(lambda *xs: (function(*xs), xs), lambda xs, g: gradient(*xs, g))
    return kernel


def on_second_device():
    return getattr(jax.config.jax_default_device, "id", 0) == 1


def is_close(*args, **options):
    try:
        return checks.assert_close(*args, **options).ok
    except AssertionError:
        return False


def assert_blames(origin, primitive=None, phase=None):
    """The line must be marked as the guilty one."""
    assert "# guilty" in linecache.getline(origin.file, origin.line), str(origin)
    assert primitive in (None, origin.primitive) and phase in (None, origin.phase), str(origin)


def stored(name):
    return json.loads(pathlib.Path(name).read_text())
