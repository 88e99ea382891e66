import collections
import functools
import types

import pytest

from checks.core.closures import leaves_in, rebound

GLOBAL = 1j
Pair = collections.namedtuple("Pair", "first second")


def closure_over(thing, read):
    return lambda: read(thing)


class Holder:
    def __init__(self):
        self.inside = 1j

    def read(self):
        return self.inside


FUNCTIONS = {
    "GLOBAL": lambda: GLOBAL,
    "default": lambda default=1j: default,
    "keyword": lambda *, keyword=1j: keyword,
    "thing.key.0": closure_over({"key": [1j]}, lambda thing: thing["key"][0]),
    "thing.1": closure_over(Pair(0, 1j), lambda thing: thing.second),
    "thing.field": closure_over(types.SimpleNamespace(field=1j), lambda thing: thing.field),
    "inside": Holder().read,
    "bound": functools.partial(lambda a, bound: bound, 0, bound=1j),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_copy_has_the_new_thing_and_the_original_the_old(name):
    function, is_leaf = FUNCTIONS[name], lambda x: isinstance(x, complex)
    assert leaves_in("", function, is_leaf) == [(name, 1j)]
    assert rebound("", function, is_leaf, lambda name, x: 2 * x)() == 2j and function() == 1j
    assert rebound("", function, is_leaf, lambda name, x: x) is function
