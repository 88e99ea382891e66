"""Faults caught and false alarms on the corpus: refops at its defaults, beside the usual recipe.

python -m benchmarks.catch_rate [SEEDS [NAME ...]]
"""

import concurrent.futures
import multiprocessing
import os
import sys
import tempfile
import warnings

import jax
import jax.test_util
import numpy as np
import torch

import refops
from checks.cli.running import usable_cores
from checks.frameworks.torch.tensors import to_torch
from checks.kernels.job import Job
from corpus import ENTRIES
from refops.toolkit import to_numpy


def usual_recipe(entry, kernel, seed):
    """assert_close on normal random numbers at PyTorch's default tolerances, and gradcheck in float64."""
    examples = entry.examples() if entry.examples else ()
    job = Job(
        kernel=kernel,
        reference=entry.reference,
        framework=entry.framework,
        params=entry.params,
        dtype=entry.dtype,
        examples=tuple(examples),
        seed=seed,
    )
    arrays = next(job.suite.cases(["random"])).arrays
    expected = jax.tree.leaves(refops.oracle(job.truth)(*arrays))[0]
    native = {"torch": lambda x: to_torch(x, "cpu"), "jax": jax.numpy.asarray, "numpy": np.array}[entry.framework]
    wide = [refops.oracle(lambda x: x)(x) for x in arrays]
    try:
        with jax.enable_x64(entry.dtype == "float64"):
            actual = to_torch(to_numpy(jax.tree.leaves(kernel(*map(native, arrays)))[0]), "cpu")
        dtype = actual.dtype if expected.dtype.kind == "i" else getattr(torch, entry.dtype)
        expected = to_torch(expected, "cpu").to(dtype if np.iscomplexobj(expected) else dtype.to_real())
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except Exception:
        return False
    # gradcheck needs float64, so it is left out for kernels that are written for the half types.
    if entry.dtype in ("float16", "bfloat16") or entry.framework == "numpy" or expected.dtype == torch.int64:
        return True
    try:
        if entry.framework == "torch":
            tensors = [native(x).requires_grad_(x.dtype.kind in "fc") for x in wide]
            return torch.autograd.gradcheck(kernel, tensors, fast_mode=True, raise_exception=False)
        with jax.enable_x64(True):
            first = next(i for i, x in enumerate(wide) if x.dtype.kind in "fc")
            jax.test_util.check_grads(
                lambda x: kernel(*wide[:first], native(x), *wide[first + 1 :]), [wide[first]], 1, ["rev"], 1e-3, 1e-3
            )
    except AssertionError:
        return False
    except Exception:  # it does not run in float64
        return True
    return True


def prepare_a_worker(cache):
    """One thread on the CPU, and compiled programs that all workers share."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def measure(index, seeds, cache):
    prepare_a_worker(cache)
    entry, rows = ENTRIES[index], []
    for seed in range(seeds):
        faulty, sound = (entry.check(kernel, seed=seed) for kernel in (entry.faulty, entry.sound))
        usual = [usual_recipe(entry, kernel, seed) for kernel in (entry.faulty, entry.sound)]
        rows.append([not faulty.ok, not sound.ok, not usual[0], not usual[1], len(faulty.failures)])
        if faulty.ok:
            print(f"MISSED {entry.name}, seed {seed}", flush=True)
        if not sound.ok:
            print(f"FALSE ALARM {entry.name}, seed {seed}\n{sound.failures[0]}", flush=True)
    return rows


def main():
    seeds, names = int(sys.argv[1]) if sys.argv[1:] else 10, sys.argv[2:]
    chosen = [i for i, entry in enumerate(ENTRIES) if not names or entry.name in names]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        concurrent.futures.ProcessPoolExecutor(usable_cores(), context) as pool,
    ):
        table = np.array(list(pool.map(measure, chosen, [seeds] * len(chosen), [cache] * len(chosen))))
    runs = len(chosen) * seeds
    print(f"\n{len(chosen)} faulty kernels and their sound twins, {seeds} seed(s)")
    for name, column in (("refops", 0), ("usual recipe", 2)):
        caught, alarms = table[..., column].sum(), table[..., column + 1].sum()
        print(f"{name:<13} caught {caught} of {runs} ({caught / runs:.1%}), false alarms {alarms} of {runs}")
    print(f"findings per caught fault: {table[..., 4].sum() / max(table[..., 0].sum(), 1):.2f}")


if __name__ == "__main__":
    main()
