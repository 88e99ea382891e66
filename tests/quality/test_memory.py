"""Arrays go when they are done with. Python's collector counts objects, not bytes, so a GPU may fill before it runs."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import checks
import refops
from checks.kernels.job import Job
from checks.sweeps import driver, passes
from tests.helpers import normal
from tests.quality.both import in_both

pytestmark = pytest.mark.usefixtures("hasty_compilation", "no_collector")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_sweep_keeps_no_chunk_that_it_has_screened(torch, monkeypatch):
    chunk, chunks, counts = 2**15, 32, []
    monkeypatch.setitem(passes._CHUNK, "cpu", chunk)

    def kernel(x):
        counts.append(sum(y.shape == (chunk,) for y in jax.live_arrays()))
        return x.tanh()

    job = Job(kernel=kernel, reference=refops.tanh, framework="torch", dtype="float32", devices=("cpu",), sweep=True)
    assert driver.run(job, span=range(0x3F800000, 0x3F800000 + chunks * chunk)).ok
    assert len(counts) >= chunks > max(counts)


@pytest.mark.parametrize("scale", [1, 1.1], ids=["sound", "wrong"])
def test_assert_close_lets_go_of_a_result(scale, judged_on):
    x = jnp.linspace(-1, 1, 1024)
    y = scale * jnp.tanh(x)
    result = weakref.ref(y)
    try:
        checks.assert_close(y, refops.tanh, x)
    except AssertionError:
        assert scale != 1
    del y
    assert result() is None


@in_both
@pytest.mark.parametrize("entry_point", ["verify", "compare", "audit"])
def test_no_array_is_left_in_a_cycle(own, entry_point):
    norm = lambda x, w: own.softmax(x * w) * (x * x).mean(-1)[:, None] ** -0.5
    arrays = own.array(normal(64, 256), "bfloat16"), own.array(normal(256), "bfloat16")
    functions = [norm] if entry_point == "audit" else [norm, norm]
    options = {"cases": ["example"]} if entry_point == "verify" else {}
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        getattr(checks, entry_point)(*functions, *arrays, **options)
        gc.collect()
        held = [part for thing in gc.garbage for part in gc.get_referents(thing)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    wide = [x for x in held if type(x) in (np.ndarray, type(arrays[0])) and str(x.dtype).endswith("float64")]
    assert not [x.shape for x in wide if x.ndim > 1]
