"""Compiled programs are reused only where they are the same."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import checks
import refops
from checks.frameworks.jax import cache


def test_a_sweep_runs_no_earlier_kernels_constants():
    with np.errstate(all="ignore"):
        table = np.tanh(np.arange(2**16, dtype="uint16").view(jnp.bfloat16).astype(float)).astype(jnp.bfloat16)

    def is_ok(table):
        lookup = lambda x: jnp.asarray(table)[x.view("uint16").astype("int32")]
        return checks.sweep(lookup, refops.tanh, dtype="bfloat16", order=0).ok

    assert is_ok(table) and not is_ok(np.zeros_like(table))


def test_an_edited_jax_has_another_cache(tmp_path, monkeypatch):
    source = tmp_path / "jax" / "deep" / "rules.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setenv("REFOPS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(jax, "__file__", str(tmp_path / "jax" / "__init__.py"))
    folders = []
    for text in ("a = 1", "a = 1", "a = 2"):
        source.write_text(text)
        folders.append(cache._folder.__wrapped__(jax.devices("cpu")[0]))
    assert folders[0] == folders[1] != folders[2]


def test_a_cached_program_calls_lapack_in_a_process_that_has_compiled_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("REFOPS_CACHE", str(tmp_path))
    script = """if True:
        import jax, numpy as np
        from checks.frameworks.jax import cache
        with jax.default_device(device := jax.devices("cpu")[0]):
            x = np.full((1, 1), 9, "float32")
            build = lambda: print("compiled") or jax.jit(jax.numpy.linalg.cholesky).lower(x).compile()
            print(cache.compiled("cholesky", device, build)(x).item())
    """
    printed = [subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(2)]
    assert printed == [["compiled", "3.0"], ["3.0"]]
