"""One float32 sweep on the CPU, beside a gmpy2 loop on the same cores (timed on a sample, and scaled).

python -m benchmarks.sweep_cpu
"""

import multiprocessing
import os
import resource

import gmpy2
import numpy as np

from benchmarks.timing import seconds

SAMPLE = 2**18


def mpfr_loop(seed):
    x = np.random.default_rng(seed).integers(2**32, size=SAMPLE, dtype="uint32").view("float32")
    with np.errstate(all="ignore"):
        rows = zip(x.tolist(), np.tanh(x).tolist(), (1 - np.tanh(x) ** 2).tolist(), strict=True)
        return max((max(abs(y - gmpy2.tanh(v)), abs(g - gmpy2.sech(v) ** 2)) for v, y, g in rows), key=gmpy2.is_finite)


def main():
    cores = len(os.sched_getaffinity(0))
    with multiprocessing.Pool(cores) as pool:
        peer = seconds(lambda: pool.map(mpfr_loop, range(cores))) * 2**32 / (SAMPLE * cores)
    import jax.numpy as jnp

    import checks
    import refops

    ours = seconds(lambda: print(checks.sweep(jnp.tanh, refops.tanh, device="cpu")))
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{cores} cores: refops {ours:.0f} s in {memory:.2f} GiB, gmpy2 {peer:.0f} s: {peer / ours:.0f} times as fast"
    )


if __name__ == "__main__":
    main()
