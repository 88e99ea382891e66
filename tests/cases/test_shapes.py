"""The shapes that a kernel is given."""

import numpy as np
import pytest

import checks
import refops


def shapes_seen(reference, *examples, arity=1, **options):
    seen = set()

    def kernel(*arrays):
        seen.add(tuple(x.shape for x in arrays))
        raise ArithmeticError

    checks.verify(
        [lambda x: kernel(x), lambda x, w: kernel(x, w)][arity - 1], reference, *examples, framework="numpy", **options
    )
    return seen


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ((2, 3, 8), {((2, 3, 8), (8,))}),
        ([(4, 8), (8,)], {((4, 8), (8,))}),
        ({"x": (4, 8)}, {((4, 8), (8,))}),
        ([[(4, 8), (8,)], [(2, 6), (6,)]], {((4, 8), (8,)), ((2, 6), (6,))}),
    ],
)
def test_pinned_shapes(shapes, expected):
    assert shapes_seen(refops.rms_norm, arity=2, shapes=shapes) == expected


def test_examples_fix_the_rank_and_skip_drops_families():
    seen = {
        shapes[0] for shapes in shapes_seen(refops.softmax, np.ones((2, 3, 8), "float32"), skip=("empty", "Size-1"))
    }
    assert len(seen) > 3 and all(len(shape) == 3 and min(shape) > 1 for shape in seen)
