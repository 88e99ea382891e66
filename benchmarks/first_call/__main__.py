"""Verify shipped kernels with no contract, each in its own process, and print what each first call says.

Needs a GPU, and the libraries that the files with_*.py name. For the first draw, that is
`pip install liger-kernel==0.8.7 fla-core==0.6.2 cut-cross-entropy transformers`.
"""

import argparse
import fnmatch
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks.first_call.calls import AGAINST_OPS, CALLS, DRAWS, calls_of
from benchmarks.sharing import ENVIRONMENT


def launch(name, options, scratch, end):
    """Run one call, at most until the time `end`, with its output in OUT/NAME.txt. Returns its seconds and outcome."""
    start = time.time()
    limit = min(options.timeout, end - start)
    if limit <= 0:
        return 0.0, "not started"
    record = Path(scratch, name)
    job = {"name": name, "effort": options.effort, "deadline": start + limit, "record": str(record)}
    command = [sys.executable, "-u", "-m", "benchmarks.first_call.subject", json.dumps(job)]
    with (options.out / f"{name}.txt").open("w") as log:
        try:
            process = subprocess.run(command, env=ENVIRONMENT | os.environ, stdout=log, stderr=log, timeout=limit)
            ending = f"crashed (exit {process.returncode})"
        except subprocess.TimeoutExpired:
            ending = "timed out"
        seconds, outcome = time.time() - start, record.read_text() if record.exists() else ending
        log.write(f"\n{seconds:.0f} s: {outcome}\n")
    return seconds, outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="kernels, or patterns like 'fla_*' (all)")
    parser.add_argument("--workers", type=int, default=14, metavar="N")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="the limit for each kernel")
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS", help="the limit for all")
    parser.add_argument("--out", type=Path, default=Path("build/first_call"), metavar="FOLDER")
    parser.add_argument("--effort", choices=["quick", "default", "thorough"], default="default")
    parser.add_argument("--draw", choices=DRAWS, help="only the kernels of these libraries")
    parser.add_argument("--against-ops", action="store_true", help="other kernels, with refops' ops as references")
    options = parser.parse_intermixed_args()

    patterns, calls = options.names or ["*"], AGAINST_OPS if options.against_ops else CALLS
    if options.draw:
        calls = calls_of(options.draw)
    for pattern in patterns:
        if not fnmatch.filter(calls, pattern):
            parser.error(f"{pattern} is none of: {', '.join(calls)}")
    names = [name for name in calls if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    options.out.mkdir(parents=True, exist_ok=True)
    end, passed = time.time() + options.deadline, 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.workers) as pool:
        jobs = {pool.submit(launch, name, options, scratch, end): name for name in names}
        for job in as_completed(jobs):
            seconds, outcome = job.result()
            passed += outcome.startswith("OK")
            print(f"{jobs[job]:<28}{seconds:>5.0f} s  {outcome}", flush=True)
    print(f"{passed} of {len(names)} OK at the first call")


if __name__ == "__main__":
    main()
