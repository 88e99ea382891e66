"""Tuned Triton kernels: a fault in one of 12 configurations, and the time that `verify` takes for shipped ones.

Needs a GPU, and `pip install liger-kernel==0.8.7 fla-core==0.6.2`. Each subject runs in a process of its own, side by
side, and begins with an empty cache of compiled kernels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import sharing


def planted(verify):
    """Then the line of its finding is pasted."""
    import checks
    from examples.tuned_kernel import examples, faulty, reference

    arguments = examples()
    report = verify(faulty, reference, *arguments, configs="all")
    for finding in report.failures:
        try:
            eval(finding.reproduce, {"checks": checks, "faulty": faulty, "reference": reference, "examples": arguments})
            print("Its line does NOT reproduce it.")
        except AssertionError as error:
            print(f"Its line gives:\n{error}\n")
    return report


def planted_by_default(verify):
    from examples.tuned_kernel import examples, faulty, reference

    return verify(faulty, reference, *examples())


def fla_chunk_gla(verify):
    from benchmarks.first_call.with_fla import fla_chunk_gla

    return fla_chunk_gla(verify)


def fla_chunk_simple_gla(verify):
    from benchmarks.first_call.inputs import randn
    from benchmarks.first_call.with_fla import SEQUENCE
    from benchmarks.shipped import references, wrappers

    return verify(wrappers.fla_chunk_simple_gla(), references.retention, *(randn(*SEQUENCE) for _ in range(3)))


def fla_rms_norm(verify):
    from benchmarks.first_call.with_fla import fla_rms_norm

    return fla_rms_norm(verify)


def liger_dyt(verify):
    from benchmarks.first_call.with_liger import liger_dyt

    return liger_dyt(verify)


def liger_mlp(verify):
    import torch.nn.functional as F
    from liger_kernel.ops.mlp import LigerMLPFunction

    from benchmarks.first_call.inputs import HIDDEN, WIDTH, randn

    def reference(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = [(2 * WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)]
    weights = [randn(*shape, std=shape[1] ** -0.5) for shape in shapes]
    return verify(LigerMLPFunction.apply, reference, randn(*HIDDEN), *weights)


SUBJECTS = {
    subject.__name__: subject
    for subject in (
        fla_chunk_gla,
        fla_chunk_simple_gla,
        liger_mlp,
        fla_rms_norm,
        liger_dyt,
        planted,
        planted_by_default,
    )
}


def run(name, seconds):
    """In the subject's own process. Its last line is its row of the table."""
    sharing.interrupt_after(seconds - sharing.GRACE)
    import torch

    import checks

    in_triton, tuning = sharing.time_in_tritons_compiler(), sharing.time_in_tritons_tuner()
    waiting, spent = sharing.take_turns_at_the_giant_case(), {}

    def verify(*args, **options):
        start = time.monotonic()
        report = checks.verify(*args, **options)
        spent["in all"], spent["tuning"] = time.monotonic() - start - waiting.seconds, tuning.seconds
        spent["compiling"] = max(in_triton.seconds - tuning.seconds, 0)
        spent["besides"] = spent["in all"] - in_triton.seconds
        return report

    torch.manual_seed(0)
    report = SUBJECTS[name](verify)
    print(report)
    print(", ".join(f"{own:.0f} s {what}" for what, own in spent.items()), report._headline(), sep=": ", flush=True)
    os._exit(0)  # closing a device that a kernel has killed takes long


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tuned", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(SUBJECTS)} (all)")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS")
    parser.add_argument("--out", type=Path, default=Path("build/tuned"), metavar="FOLDER", help="for the reports")
    options = parser.parse_args()
    if unknown := set(options.names) - set(SUBJECTS):
        parser.error(f"{min(unknown)} is none of: {', '.join(SUBJECTS)}")
    options.out.mkdir(parents=True, exist_ok=True)
    end, processes = time.monotonic() + options.timeout, {}
    with tempfile.TemporaryDirectory() as caches:
        for name in options.names or SUBJECTS:
            command = [sys.executable, "-uc", f"from benchmarks.tuned import run; run({name!r}, {options.timeout})"]
            environment = sharing.ENVIRONMENT | os.environ | {"TRITON_CACHE_DIR": str(Path(caches, name))}
            with (options.out / f"{name}.txt").open("w") as log:
                processes[name] = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        for name, process in processes.items():
            try:
                process.wait(max(end - time.monotonic(), 0))
                row = (options.out / f"{name}.txt").read_text().strip().rpartition("\n")[2]
            except subprocess.TimeoutExpired:
                process.kill()
                row = "timed out"
            print(f"{name:<22}{row}", flush=True)


if __name__ == "__main__":
    main()
