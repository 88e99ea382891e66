"""How far the elementwise ops are from the truth in float64, in value and gradient, on JAX's default device.

python -m benchmarks.float64_ops [op ...]

The truth is each op's exact form, which the tests hold to mpmath. Errors are in ULP. "Scaled" ones are divided by the
condition number, where that is above 1.
"""

import functools
import math
import sys
from typing import NamedTuple

import jax
import numpy as np

import refops
from refops.toolkit import declaration_of, enable_x64
from tests.references.exact import exact_results

COUNT = 20_000
# Zeros, extremes, and the thresholds at which refops or XLA goes from one formula to another.
LANDMARKS = [0.25, 1 / math.e, 2**0.5 - 1, 0.5, 0.625, 0.75, 1, 1.2784645, 1.4616321449683623, 1.5, 2, 2.5, 2.61, 3, 10]
LEAST = 1e-304  # a smaller result may have a subnormal factor, which the CPU flushes
MODERATE = 1e30  # with several arguments, one factor could otherwise leave the range while the product stays in it


class Errors(NamedTuple):
    ulp: np.ndarray
    condition: np.ndarray

    @property
    def scaled(self):
        return self.ulp / np.maximum(self.condition, 1)


def samples(arg, count, rng, largest=math.inf):
    """Evenly spread in the bit patterns, and dense in the everyday range, in the tails and around the landmarks."""
    signs = lambda: rng.choice([-1, 1], count)
    sizes = [
        rng.integers(1 << 52, 0x7FF << 52, count).view(float),
        2 ** rng.uniform(-60, 60, count),
        2 ** rng.uniform(-8, 10, count),
        *(rng.uniform(0, end, count) for end in (1, 4, 12, 40)),
        rng.choice(LANDMARKS, count) * (1 + signs() * 2 ** rng.uniform(-52, -2, count)),
    ]
    x = np.concatenate([size * signs() for size in sizes])
    x = x[(x > arg.low) & (x < arg.high) & (abs(x) < largest) & (abs(x) > 1 / largest)]
    return np.resize(rng.permutation(x), count)


def inputs_of(op, count):
    rng, args = np.random.default_rng(0), declaration_of(op).inputs.args.values()
    return [samples(arg, count, rng, MODERATE if len(args) > 1 else math.inf) for arg in args]


def with_gradient(function):
    """The value, and then the derivative for each argument."""
    return lambda *xs: [function(*xs), *jax.grad(lambda *xs: function(*xs).sum(), tuple(range(len(xs))))(*xs)]


def compiled(function, *arrays):
    with enable_x64(True):
        return jax.device_get(jax.jit(function)(*arrays))


def errors_of(function, arrays, run=compiled):
    """For each result of `with_gradient`, when `run` computes it."""

    def with_slopes(*xs):
        return [with_gradient(lambda *xs, i=i: with_gradient(function)(*xs)[i])(*xs) for i in range(1 + len(xs))]

    found, least = [], LEAST * (MODERATE if len(arrays) > 1 else 1)
    results = run(with_gradient(function), *arrays)
    for result, (due, *slopes) in zip(results, exact_results(with_slopes, *arrays), strict=True):
        assert due.is_known.all()
        with np.errstate(all="ignore"):
            ulp = abs((result - due.nearest) - due.rest) / np.spacing(abs(due.nearest))
            moves = sum(abs(x * slope.nearest) for x, slope in zip(arrays, slopes, strict=True))
            condition = np.nan_to_num(moves / abs(due.nearest), nan=1, posinf=1)
        is_alike = (result == due.nearest) & np.isinf(result) | np.isnan(result) & np.isnan(due.nearest)
        is_alike |= np.maximum(abs(result), abs(due.nearest)) < least
        found.append(Errors(np.where(is_alike, 0, np.nan_to_num(ulp, nan=math.inf)), condition))
    return found


def main(names):
    print(f"| Op, on {jax.devices()[0].device_kind} | Value, scaled | Gradient, scaled | Value | Gradient |")
    print("|---|--:|--:|--:|--:|")
    for op in map(refops.OPS.get, names or refops.OPS):
        declared = declaration_of(op)
        if not declared.inputs.elementwise or not all(arg.floating for arg in declared.inputs.args.values()):
            continue
        for params in declared.variants:
            if "reduction" not in params:
                value, *grads = errors_of(functools.partial(op, **params), inputs_of(op, COUNT))
                worst = [value.scaled, [grad.scaled for grad in grads], value.ulp, [grad.ulp for grad in grads]]
                print(f"| {op.name} {params or ''} |", *(f"{np.max(each):.2g} |" for each in worst), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
