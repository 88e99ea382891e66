"""The default run with an empty and with a full cache. The warm run is the floor that compiling adds to.

python -m benchmarks.main_job [FLAGS OF THE COMMAND]

Memory is that of all processes. Each of them maps the same libraries, so it is given twice: with each shared page
counted once (Linux's Pss), and as the sum of their resident sizes (Rss).
"""

import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time

import numpy as np


def gib_of(pid):
    """Pss and Rss, with those of its children."""
    try:
        sizes = dict(re.findall(r"(?m)^(Pss|Rss): +(\d+) kB", pathlib.Path(f"/proc/{pid}/smaps_rollup").read_text()))
        children = pathlib.Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return np.zeros(2)
    return np.array([int(sizes.get(name, 0)) for name in ("Pss", "Rss")]) / 2**20 + sum(map(gib_of, children))


def main():
    with tempfile.TemporaryDirectory() as cache:
        for label in ("cold", "warm"):
            start, peak = time.perf_counter(), np.zeros(2)
            run = subprocess.Popen(
                [sys.executable, "-m", "checks.run", *sys.argv[1:]],
                env=os.environ | {"REFOPS_CACHE": cache},
                stdout=subprocess.DEVNULL if label == "warm" else None,
            )
            while run.poll() is None:
                peak = np.maximum(peak, gib_of(run.pid))
                time.sleep(0.5)
            memory = f"{peak[0]:.1f} GiB (Pss), {peak[1]:.1f} GiB (Rss)"
            print(f"{label}: {time.perf_counter() - start:.0f} s, {memory}, exit {run.returncode}", flush=True)


if __name__ == "__main__":
    main()
