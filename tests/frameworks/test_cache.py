"""Compiled programs are reused only where they are the same."""

import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np

import checks
import refops
from checks.core.case import Case
from checks.core.words import QUANTITIES_OF_ORDER
from checks.frameworks.jax import cache
from checks.kernels.job import Job
from checks.kernels.runner import Runner


def test_a_sweep_runs_no_earlier_kernels_constants():
    with np.errstate(all="ignore"):
        table = np.tanh(np.arange(2**16, dtype="uint16").view(jnp.bfloat16).astype(float)).astype(jnp.bfloat16)

    def is_ok(table):
        lookup = lambda x: jnp.asarray(table)[x.view("uint16").astype("int32")]
        return checks.sweep(lookup, refops.tanh, dtype="bfloat16", order=0).ok

    assert is_ok(table) and not is_ok(np.zeros_like(table))


def test_forward_mode_is_compiled_only_at_the_shapes_where_it_is_checked(monkeypatch):
    compiled = []
    monkeypatch.setattr(cache, "compiled", lambda key, device, compile: compiled.append(key[1][0]) or compile())
    results = list(Runner(Job(reference=refops.square, only=("random", "long"), brief=True)).results())
    assert Counter(result.case.partition(".")[0] for result in results) == {"random": 3, "long": 2}
    assert compiled == [("value", "grad", "jvp"), ("value", "grad")]


def test_a_long_case_has_forward_mode_if_that_is_asked_for():
    x = np.arange(3, dtype="float32")
    case = Case("long.3", (x,), (np.ones_like(x),), (-np.ones_like(x),))
    with Job(reference=refops.square).function("cpu") as function:
        found = [function.run(case, quantity).of(quantity)[0].tolist() for quantity in QUANTITIES_OF_ORDER[1]]
    assert found == [[0, 1, 4], [0, 2, 4], [0, -2, -4]]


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
