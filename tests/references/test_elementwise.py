"""Value, first and second derivative of every elementwise op, against differences of an mpmath formula.

Each result g must lie within a bound times |g| + Σ |x ∂g/∂x|. The exact forms are held to a share of |g| alone.
"""

import functools
import itertools
import math
import os

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import refops
from refops.toolkit import enable_x64, widen
from tests.references.exact import exact_results, in_full
from tests.references.formulas import FORMULAS

BITS = 720
SINGLE_BOUND = 2**-19
DOUBLE_BOUNDS = (2**-50, 2**-50, 2**-46)  # for the value, and for each order of derivative
EXACT_BOUND = 1e-28
SAMPLES = int(os.environ.get("REFOPS_TEST_SAMPLES", 24))
LANDMARKS = [0, 0.5, 1, 2, 1 - 2**-24, 1 + 2**-23, 0.5 + 2**-24, 1.4616321, 0.6, 0.63, 2.9, 3.1, 7, 10.5, 20, 40, 88]
SAWTOOTH = ("fmod", "remainder", "floor_divide")  # a step must be shorter than a tooth
CHECKED = [
    pytest.param(op, params, id=f"{op.name}-{i}")
    for op in refops.OPS.values()
    for i, params in enumerate(op._declared.variants)
    if op._declared.inputs.elementwise and "reduction" not in params
    if op is not refops.round_to  # its gradient is not that of its value, and test_low_precision.py has both
]


def samples(arg, rng):
    """float32 numbers over the whole normal range, the everyday range and the usual trouble spots."""
    signs = rng.choice([-1, 1], (3, SAMPLES))
    spread = signs * [2 ** rng.uniform(-126, 127, SAMPLES), 2 ** rng.uniform(-8, 7, SAMPLES), rng.random(SAMPLES)]
    values = np.float32([*spread.ravel(), *LANDMARKS, *(-x for x in LANDMARKS)])
    if arg.role == "mask":
        return values > 0
    inside = values[(values >= arg.low) & (values <= arg.high)]
    return rng.permutation(np.resize(inside, len(values)))


class Differences:
    """Central differences of a formula around one point, with the rounding noise that they carry."""

    def __init__(self, formula, point, fineness):
        self.point = [mp.mpf(float(x)) for x in point]
        self.steps = [mp.ldexp(min(abs(x), 1) or 1, -fineness) for x in self.point]
        self.at = functools.cache(
            lambda offsets: mp.mpf(
                formula(*(x + k * h for x, k, h in zip(self.point, offsets, self.steps, strict=True)))
            )
        )
        self._known = {}

    def __call__(self, axes):
        if axes not in self._known:
            self._known[axes] = self._difference(axes)
        return self._known[axes]

    def _difference(self, axes):
        total = noise = 0
        for signs in itertools.product([-1, 1], repeat=len(axes)):
            value = self.at(
                tuple(sum(s for s, a in zip(signs, axes, strict=True) if a == i) for i in range(len(self.point)))
            )
            total, noise = total + math.prod(signs) * value, noise + abs(value)
        width = mp.fprod(2 * self.steps[axis] for axis in axes)
        return total / width, mp.ldexp(noise, 40 - BITS) / width

    def is_rough(self, order, floating):
        """Whether there is a jump or kink here in any derivative up to this order."""
        return any(
            abs(self((*axes, a))[0]) * self.steps[a] > 2**-30 * abs(self(axes)[0]) + 2**-40 + self(axes)[1]
            for n in range(order + 1)
            for axes in itertools.combinations_with_replacement(floating, n)
            for a in floating
        )


def derivatives(function, floating):
    """All derivatives up to the second, keyed by the arguments that they are taken for."""

    def along(f, axis):
        return lambda *xs: jax.grad(lambda *xs: f(*xs).sum(), axis)(*xs)

    wanted = [axes for n in range(3) for axes in itertools.combinations_with_replacement(floating, n)]
    return jax.jit(lambda *xs: {axes: functools.reduce(along, axes, function)(*xs) for axes in wanted})


def misses_exactly(exact, axes, floating, actual):
    expected, noise = exact(axes)
    if not abs(expected) < 2**1000:
        return False
    is_close = abs(actual - expected) <= EXACT_BOUND * abs(expected) + noise + math.ulp(0)
    return not is_close and not (axes and exact.is_rough(len(axes), floating))


def misses(exact, axes, floating, actual, bound, info):
    expected, noise = exact(axes)
    if not mp.isfinite(expected) or abs(expected) > float(info.max) / 2**10:
        return False
    # Derivatives are products of several factors, and the CPU flushes any that falls below the normal range.
    error = abs(mp.mpf(float(actual)) - expected) - noise - float(info.tiny) * 2**24
    if error <= bound * abs(expected):
        return False
    condition = abs(expected) + sum(abs(exact.point[a] * exact((*axes, a))[0]) for a in floating)
    return not error <= bound * condition and not (axes and exact.is_rough(len(axes), floating))


@pytest.mark.parametrize(("op", "params"), CHECKED)
def test_against_mpmath(op, params):
    assert op.name in FORMULAS, f"add a formula for {op.name} to tests/references/formulas.py"
    rng, args = np.random.default_rng(0), list(op._declared.inputs.args.values())
    arrays = [samples(arg, rng) for arg in args]
    floating = [i for i, arg in enumerate(args) if arg.floating]
    settings = {k: v for k, v in {**op._declared.defaults, **params}.items() if k != "reduction"}
    function = derivatives(functools.partial(op, **params), floating)
    single, wide = jax.device_get(function(*arrays)), list(map(widen, arrays))
    with enable_x64(True):  # `oracle` would mend what float64 gets wrong
        double = jax.device_get(function(*wide))
    known = exact_results(function, *wide)
    wrong, judged = [], 0
    with mp.workprec(BITS):
        for i, point in enumerate(zip(*arrays, strict=True)):
            exact = Differences(
                functools.partial(FORMULAS[op.name], **settings), point, 330 if op.name in SAWTOOTH else 100
            )
            for axes in double:
                try:
                    value = exact(())[0]
                    if not abs(value) < 2**1000:
                        continue
                    if misses(exact, axes, floating, double[axes][i], DOUBLE_BOUNDS[len(axes)], np.finfo("float64")):
                        wrong.append(f"float64 d{axes} at {point}: {double[axes][i]}, not {float(exact(axes)[0])}")
                    is_in_range, found = abs(value) < 2**127, single[axes][i]
                    if is_in_range and misses(exact, axes, floating, found, SINGLE_BOUND, jnp.finfo("float32")):
                        wrong.append(f"float32 d{axes} at {point}: {found}, not {float(exact(axes)[0])}")
                    if misses_exactly(exact, axes, floating, in_full(known[axes], i)):
                        wrong.append(f"exact d{axes} at {point}: {known[axes].nearest[i]}, not {float(exact(axes)[0])}")
                    judged += 1
                except (TypeError, ValueError, ZeroDivisionError):
                    continue  # a pole, or a step out of the real domain: the edge tables cover these
    assert not wrong, "\n".join(wrong[:8])
    assert judged > len(double) * len(arrays[0]) / 4
