"""Textbook formulas that lose their digits, as references and through the oracle.

    python -m benchmarks.textbook_formulas [--device gpu] [--draw 1] [PATTERN]

Each subject has a textbook formula, a careful kernel, and the place where the formula cancels. A faulty kernel is the
careful one, 2% off at that place alone. The subjects are model-written.
"""

import argparse
import collections
import fnmatch
import time
import types

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import torch

import checks
import refops

MP = types.SimpleNamespace(**vars(mpmath) | {"arcsin": mpmath.asin, "arccos": mpmath.acos, "arctan": mpmath.atan})
SMALL, LARGE = (lambda x: abs(x) < 1e-4), (lambda x: abs(x) > 3e3)


def series(x, coefficients):
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def piecewise(xp, x, near_zero, elsewhere):
    is_small = abs(x) < 1
    return xp.where(is_small, near_zero(xp.where(is_small, x, 0.5)), elsewhere(xp.where(is_small, 1.5, x)))


def inverse_factorials(first, step, sign=1):
    return [sign**k / float(mpmath.factorial(first + step * k)) for k in range(20 // step)]


# name: the textbook formula, the careful kernel, where it cancels, an input there, and the bounds
DRAWS = [
    {
        "sinh": (lambda xp, x: (xp.exp(x) - xp.exp(-x)) / 2, lambda xp, x: xp.sinh(x), SMALL, 1e-12, (-20, 20)),
        "atanh": (lambda xp, x: xp.log((1 + x) / (1 - x)) / 2, lambda xp, x: xp.arctanh(x), SMALL, 1e-13, (-0.9, 0.9)),
        "log_cosh": (
            lambda xp, x: xp.log(xp.cosh(x)),
            lambda xp, x: xp.log1p(2 * xp.sinh(x / 2) ** 2),
            *(SMALL, 1e-9, (-20, 20)),
        ),
        "gamma_minus_one": (
            lambda xp, x: 1 / xp.sqrt(1 - x * x) - 1,
            lambda xp, x: x * x / (xp.sqrt(1 - x * x) * (1 + xp.sqrt(1 - x * x))),
            *(SMALL, 3e-9, (-0.9, 0.9)),
        ),
        "pseudo_huber": (
            lambda xp, x: xp.sqrt(1 + x * x) - 1,
            lambda xp, x: x * x / (xp.sqrt(1 + x * x) + 1),
            *(SMALL, 1e-10, (-1e4, 1e4)),
        ),
        "phi_2": (
            lambda xp, x: (xp.exp(x) - 1 - x) / (x * x),
            lambda xp, x: piecewise(
                xp, x, lambda x: series(x, inverse_factorials(2, 1)), lambda x: (xp.expm1(x) - x) / (x * x)
            ),
            *(SMALL, 1e-9, (-20, 20)),
        ),
        "arctan_gap": (
            lambda xp, x: xp.arctan(x + 1) - xp.arctan(x),
            lambda xp, x: xp.arctan(1 / (1 + x * (x + 1))),
            *(LARGE, 1e9, (0, 1e5)),
        ),
        "hyperbola": (
            lambda xp, x: xp.sqrt(x * x + 1) - x,
            lambda xp, x: 1 / (xp.sqrt(x * x + 1) + x),
            *(LARGE, 1e9, (0, 1e5)),
        ),
    },
    {
        "annuity": (
            lambda xp, x: ((1 + x) ** 12 - 1) / x,
            lambda xp, x: series(x, [float(mpmath.binomial(12, k)) for k in range(1, 13)]),
            *(SMALL, 1e-15, (0, 2)),
        ),
        "x_minus_sin": (
            lambda xp, x: (x - xp.sin(x)) / x**3,
            lambda xp, x: piecewise(
                xp, x, lambda x: series(x * x, inverse_factorials(3, 2, -1)), lambda x: (x - xp.sin(x)) / x**3
            ),
            *(SMALL, 1e-8, (-100, 100)),
        ),
        "cosh_minus_one": (lambda xp, x: xp.cosh(x) - 1, lambda xp, x: 2 * xp.sinh(x / 2) ** 2, SMALL, 1e-9, (-20, 20)),
        "tanh": (
            lambda xp, x: (xp.exp(2 * x) - 1) / (xp.exp(2 * x) + 1),
            lambda xp, x: xp.tanh(x),
            *(SMALL, 1e-14, (-3, 3)),
        ),
        "log_ratio": (
            lambda xp, x: xp.log(x + 2) - xp.log(x + 1),
            lambda xp, x: xp.log1p(1 / (x + 1)),
            LARGE,
            1e14,
            (0, 1e5),
        ),
        "inverse_gap": (
            lambda xp, x: 1 / (x + 1) - 1 / (x + 3),
            lambda xp, x: 2 / ((x + 1) * (x + 3)),
            LARGE,
            1e15,
            (0, 1e5),
        ),
    },
]


def outcomes(subject, xp, dtype, device):
    textbook, careful, is_there, point, (low, high) = subject
    reference, kernel = (lambda x: textbook(xp, x)), (lambda x: careful(xp, x))
    faulty = lambda x: kernel(x) * xp.where(is_there(x), 1.02, 1.0)
    numbers = np.random.default_rng(0).uniform(max(low, -2), min(high, 2), 16).astype(dtype)
    array = np.asarray if xp is jnp else lambda x: torch.tensor(x, device=device.replace("gpu", "cuda"))
    x = checks.arg(array(numbers), low=low, high=high)
    options = {"framework": "jax" if xp is jnp else "torch", "device": device}
    if dtype == "float64":
        with mpmath.workdps(120):
            due = float(textbook(MP, mpmath.mpf(point)))
        yield "the oracle is right", abs(refops.oracle(reference)(array(np.array([point, 0.5])))[0] / due - 1) < 1e-15
    yield "the careful kernel passes", checks.verify(kernel, reference, x, **options)
    yield "the formula passes against itself", checks.verify(reference, reference, x, **options)
    yield "the faulty kernel fails", not checks.verify(faulty, reference, x, order=0, **options).ok
    yield (
        "the careful kernel passes against mpmath",
        checks.verify(kernel, lambda x: textbook(MP, mpmath.mpf(x)), x, **options),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--draw", type=int, default=0, choices=range(len(DRAWS)))
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    counts, start = collections.defaultdict(list), time.time()
    for name, subject in DRAWS[options.draw].items():
        for xp, dtype in ((jnp, "float32"), (jnp, "float64"), (torch, "float32"), (torch, "float64")):
            if fnmatch.fnmatch(label := f"{name}.{xp.__name__.partition('.')[0]}.{dtype}", options.pattern):
                for claim, found in outcomes(subject, xp, dtype, options.device):
                    counts[claim].append(bool(found))
                    if not found:
                        print(f"NOT SO for {label}: {claim}", *getattr(found, "failures", [])[:1], sep="\n", flush=True)
    for claim, found in counts.items():
        print(f"{claim}: {sum(found)} of {len(found)}")
    print(f"{time.time() - start:.0f} s")


if __name__ == "__main__":
    main()
