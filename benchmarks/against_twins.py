"""The corpus's PyTorch faults, each against its sound twin as the reference. `catch_rate` holds them to refops ops.

python -m benchmarks.against_twins [NAME ...]
"""

import concurrent.futures
import multiprocessing
import os
import sys
import warnings

import torch

import checks
from checks.cli.running import usable_cores
from checks.frameworks.torch.tensors import to_torch
from checks.kernels.job import Job
from corpus import ENTRIES


def examples_of(entry):
    """Its own, or else the op's usual random inputs."""
    job = Job(
        kernel=entry.sound,
        reference=entry.reference,
        framework="torch",
        params=entry.params,
        dtype=entry.dtype,
        examples=tuple(entry.examples()) if entry.examples else (),
    )
    return [to_torch(x, "cpu") for x in job.examples or next(job.suite.cases(["random"])).arrays]


def against_the_twin(entry, kernel):
    return checks.verify(kernel, entry.sound, *examples_of(entry), dtypes=entry.dtype, order=entry.order)


def measure(index):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    entry = ENTRIES[index]
    try:
        faulty, sound = (against_the_twin(entry, kernel) for kernel in (entry.faulty, entry.sound))
    except ValueError as error:
        print(f"REFUSED {entry.name}: {error}", flush=True)
        return False, False
    if faulty.ok:
        print(f"MISSED {entry.name}: {entry.mechanism}", flush=True)
    if not sound.ok:
        print(f"FALSE ALARM {entry.name}\n{sound.failures[0]}", flush=True)
    return not faulty.ok, not sound.ok


def main():
    names = sys.argv[1:]
    chosen = [i for i, one in enumerate(ENTRIES) if one.framework == "torch" and (not names or one.name in names)]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with concurrent.futures.ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as pool:
        caught, alarms = map(sum, zip(*pool.map(measure, chosen), strict=True))
    print(f"Against their twins: caught {caught} of {len(chosen)}; {alarms} twins fail against themselves.")


if __name__ == "__main__":
    main()
