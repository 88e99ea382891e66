"""mpmath certifies the oracle's float64 run. So the judge's own truth is held to that, for every op and quantity."""

import dataclasses
import operator

import jax
import numpy as np
import pytest

import refops
from checks.core.case import Case
from checks.core.words import Quantity
from checks.judge.held import held
from checks.kernels.job import Job
from checks.truth.expected import Expected
from refops.toolkit import declaration_of, in_float64

HARD = ["random", "large", "small", "zeros", "ties", "kinks", "nan", "masked", "large_mean", "constant", "ignored"]


def everything(function, arrays, cotangents, tangents):
    """Written without the adapter's own definitions."""
    floating = [i for i, x in enumerate(arrays) if x.dtype.kind in "fc"]
    moving = [i for i, t in enumerate(tangents) if t is not None]

    def of(chosen):
        def partial(*moved):
            given = dict(zip(chosen, moved, strict=True))
            outputs = jax.tree.leaves(function(*(given.get(i, x) for i, x in enumerate(arrays))))
            return [y for y in outputs if y.dtype.kind in "fc"]

        return partial, [arrays[i] for i in chosen]

    found = {"value": jax.tree.leaves(function(*arrays))}
    if cotangents:
        (all_of_them, primals), (partial, point), line = of(floating), of(moving), [tangents[i] for i in moving]
        found["grad"] = jax.vjp(all_of_them, *primals)[1](cotangents)
        found["jvp"] = jax.jvp(partial, point, line)[1]
        found["grad2"] = jax.vjp(lambda *xs: list(jax.vjp(partial, *xs)[1](cotangents)), *point)[1](line)
    return found


def by_the_oracle(function, cases):
    """Each case with its quantities. `oracle` studies the program at every call, so cases of one form share a call."""
    oracle = in_float64(jax.jit(lambda stack: jax.lax.map(lambda operands: everything(function, *operands), stack)))
    groups = {}
    for case in cases:
        operands = list(case.arrays), list(case.cotangents), list(case.tangents)
        leaves, tree = jax.tree.flatten(operands)
        groups.setdefault((tree, *((x.shape, x.dtype) for x in leaves)), []).append((case, operands))
    for group in groups.values():
        found = oracle(jax.tree.map(lambda *xs: np.stack(xs), *(operands for _, operands in group)))
        for i, (case, _) in enumerate(group):
            yield case, jax.tree.map(operator.itemgetter(i), found)


@pytest.mark.parametrize("name", refops.OPS)
def test_the_judges_truth_is_the_oracles(name):
    job = Job(reference=name, params=declaration_of(refops.OPS[name]).variants[0])
    suite = dataclasses.replace(job.suite, scope=dataclasses.replace(job.suite.scope, pinned=[job.suite.spec.shapes()]))
    for case, found in by_the_oracle(job.truth, suite.cases(HARD)):
        for quantity, arrays in found.items():
            expected = Expected(job.truth, case, Quantity(quantity))
            for index, (ours, theirs) in enumerate(zip(expected.truth, arrays, strict=True)):
                with np.errstate(all="ignore"):
                    same = (ours == theirs) | np.isnan(ours) & np.isnan(theirs)
                    gap = np.where(~same & held(expected)[index], np.abs(ours - theirs), 0)
                    if not (gap <= 2.0**-40 * np.abs(theirs) + 1e-300).all():  # it is ill-conditioned, or wrong
                        assert not (gap > 2.0**-17 * expected.units(index).loose).any(), (case.name, quantity)
                        assert not np.isnan(gap).any(), (case.name, quantity)


def test_a_result_that_cancels_in_the_textbook_formula_keeps_its_digits():
    job = Job(reference="log_softmax")
    (truth,) = Expected(job.truth, Case("given", (np.float32([0, -40]),))).truth
    assert truth[0] == pytest.approx(-np.exp(-40), rel=1e-12, abs=0)
