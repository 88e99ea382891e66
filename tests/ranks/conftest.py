"""Each test here is run on every rank of a pool: of two, or of four if it is marked so. All must return the same."""

import functools
import importlib.util

import pytest

from benchmarks.ranks.pool import Pool

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_*.py"]
_POOLS = {2: Pool(2), 4: Pool(4)}


@pytest.fixture(scope="package", autouse=True)
def pools():
    with _POOLS[2], _POOLS[4]:
        yield


def pytest_pyfunc_call(pyfuncitem):
    pool = _POOLS[4 if pyfuncitem.get_closest_marker("four_ranks") else 2]
    parameters = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
    first, *others = pool.run(functools.partial(pyfuncitem.function, **parameters))
    assert all(other == first for other in others), (first, others)
    return True
