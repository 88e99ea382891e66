"""The exact forms of complex and structured ops, and of all ops at their edges. test_elementwise.py has the rest."""

import functools
import math

import jax
import mpmath as mp
import numpy as np
import pytest

import refops
from benchmarks.float64_ops import compiled, with_gradient
from refops.toolkit import widen
from tests.references.certify import differenced, moved, random_steps
from tests.references.exact import exact_results, in_full
from tests.references.loops import LOOPS
from tests.references.small import small_arguments

COMPLEX = [op.name for op in refops.OPS.values() if op._declared.inputs.elementwise and op._declared.inputs.complex]
# Each has a number that it works out from a size or a parameter.
WITH_A_CONSTANT = {
    "std": {"correction": 1},
    "vector_norm": {"ord": 0.3},
    "layer_norm": {},
    "batch_norm_update": {},
    "adam_step": {"step": 5, "weight_decay": 0.1, "decoupled": True},
    "cross_entropy": {"label_smoothing": 0.1},
    "attention": {},
    "rope": {},
    "rfft": {"norm": "ortho", "n": 3},
}


@pytest.mark.parametrize("name", [*COMPLEX, *WITH_A_CONSTANT])
def test_value_and_slope_along_a_line(name):
    op, params = refops.OPS[name], WITH_A_CONSTANT.get(name, {})
    arrays = small_arguments(op, params, np.random.default_rng(1), name in COMPLEX)
    steps = random_steps(arrays)
    line = lambda s: jax.tree.leaves(op(*moved(s, *jax.tree.map(widen, (arrays, steps))), **params))[0]
    found = exact_results(lambda s: jax.jvp(line, (s,), (1.0,)), np.zeros(1))
    values, slopes, _ = differenced(functools.partial(LOOPS[name], **op._declared.defaults | params), arrays, steps)
    with mp.workprec(300):
        for known, due in zip(found, (values[0], np.asarray(slopes[0])), strict=True):
            for index, number in np.ndenumerate(due):
                assert abs(in_full(known, (0, *index)) - number) <= 1e-28 * abs(number) + 1e-50


@pytest.mark.usefixtures("hasty_compilation")
@pytest.mark.parametrize("name", ["digamma", "lgamma", "sinc", "erfinv", "log_ndtr", "angle", "gelu", "softsign"])
def test_poles_and_infinities_are_those_of_the_op(name):
    x, function = np.array([0.0, -0.0, 1, -1, -3, math.inf, -math.inf, math.nan]), with_gradient(refops.OPS[name])
    for known, due in zip(exact_results(function, x), compiled(function, x), strict=True):
        assert known.is_known.all()
        np.testing.assert_allclose(known.nearest, due, rtol=1e-14, atol=0)
