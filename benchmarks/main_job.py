"""The default run with an empty and with a full cache. The warm run is the floor that compiling adds to.

python -m benchmarks.main_job [FLAGS OF THE COMMAND]
"""

import os
import pathlib
import subprocess
import sys
import tempfile
import time


def resident_gib(pid):
    try:
        own = int(pathlib.Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**30
        children = pathlib.Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:
        return 0
    return own + sum(map(resident_gib, children))


def main():
    with tempfile.TemporaryDirectory() as cache:
        for label in ("cold", "warm"):
            start, peak = time.perf_counter(), 0
            run = subprocess.Popen(
                [sys.executable, "-m", "checks.run", *sys.argv[1:]],
                env=os.environ | {"REFOPS_CACHE": cache},
                stdout=subprocess.DEVNULL if label == "warm" else None,
            )
            while run.poll() is None:
                peak = max(peak, resident_gib(run.pid))
                time.sleep(0.25)
            print(
                f"{label}: {time.perf_counter() - start:.0f} s, {peak:.1f} GiB in all processes, exit {run.returncode}",
                flush=True,
            )


if __name__ == "__main__":
    main()
