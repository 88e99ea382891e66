"""What the laws add to the time of a default `assert_gradients`, on every tenth of the outside subjects.

    python -m benchmarks.law_cost [FOLDER]

Each subject is checked by default, and with `laws=False`. FOLDER holds a release without laws, which then takes the
place of the latter. It gets no `checks.arg` and no `precision`. JAX's caches are cleared before each call.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
import statistics
import sys
import time
import warnings
from unittest import mock

import jax

from benchmarks.outside_rules.__main__ import names_in
from benchmarks.outside_rules.libraries import LIBRARIES, subject_named

STRIDE = 10


def seconds(name, release=(), **options):
    sys.path[:0] = release
    import checks

    call = subject_named(name).build("cpu")
    call = dataclasses.replace(call, precision=None, declared={}) if release else call
    jax.clear_caches()
    with mock.patch.object(checks, "assert_gradients", functools.partial(checks.assert_gradients, **options)):
        start = time.perf_counter()
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            call.check()
    return time.perf_counter() - start


def show(label, times):
    ratios, (without, default) = [b / a for a, b in times], map(sum, zip(*times, strict=True))
    figures = f"{without:>7.1f} s{default:>7.1f} s{statistics.median(ratios):>8.2f}{max(ratios):>7.1f}"
    print(f"{label:<14}{len(times):>9}{figures}", flush=True)


def main(release):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:

        def both(name):
            without = other.submit(seconds, name, release).result() if release else seconds(name, laws=False)
            return without, seconds(name)

        for name in ("jax.nn.relu", "torch.sin"):  # a first call imports much
            both(name)
        print(f"{'library':<14}{'subjects':>9}{'without':>9}{'with':>9}{'median':>8}{'worst':>7}")
        every = []
        for library in LIBRARIES:
            if times := list(map(both, list(names_in([library], None))[::STRIDE])):
                show(library, times)
                every += times
        show("all", every)


if __name__ == "__main__":
    main(sys.argv[1:])
