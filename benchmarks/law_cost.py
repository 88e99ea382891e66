"""What the laws add to the time of a default `assert_gradients`, on every so many of the outside subjects.

    python -m benchmarks.law_cost [STRIDE]

Each subject is checked with `laws=False` and by default. JAX's caches are cleared before each call.
"""

import contextlib
import functools
import statistics
import sys
import time
import warnings
from unittest import mock

import jax

import checks
from benchmarks.outside_rules.__main__ import names_in
from benchmarks.outside_rules.libraries import LIBRARIES, subject_named


def seconds(name, **options):
    call = subject_named(name).build("cpu")
    jax.clear_caches()
    with mock.patch.object(checks, "assert_gradients", functools.partial(checks.assert_gradients, **options)):
        start = time.perf_counter()
        with contextlib.suppress(AssertionError):
            call.check()
    return time.perf_counter() - start


def main(stride=10):
    warnings.simplefilter("ignore")
    for name in ("jax.nn.relu", "torch.sin"):  # a first call imports much
        seconds(name)
    print(f"{'library':<11}{'subjects':>9}{'without':>9}{'with':>9}{'median':>8}{'worst':>7}")
    for library in LIBRARIES:
        times = [(seconds(name, laws=False), seconds(name)) for name in list(names_in([library], None))[::stride]]
        if times:
            ratios, (without, default) = [b / a for a, b in times], map(sum, zip(*times, strict=True))
            print(
                f"{library:<11}{len(times):>9}{without:>7.1f} s{default:>7.1f} s"
                f"{statistics.median(ratios):>8.2f}{max(ratios):>7.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
