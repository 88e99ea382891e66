"""Prints the extra that the visible NVIDIA GPUs need, `cuda13` or `cuda12`, or nothing. `make run` installs it."""

import os
import shutil
import subprocess
import sys
from typing import NamedTuple

# The newest first, each with the oldest driver and the lowest compute capability that JAX takes with it.
NEEDS = {"cuda13": (580, 7.5), "cuda12": (525, 5.2)}


class Gpu(NamedTuple):
    number: str
    uuid: str
    driver: int
    capability: float


def installed() -> list[Gpu]:
    query = ["nvidia-smi", "--query-gpu=index,uuid,driver_version,compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    rows = [line.split(", ") for line in answer.stdout.splitlines()]
    try:
        answer.check_returncode()
        return [Gpu(number, uuid, int(driver.split(".")[0]), float(level)) for number, uuid, driver, level in rows]
    except (subprocess.CalledProcessError, ValueError):
        said = (answer.stdout + answer.stderr).strip().partition("\n")[0]
        sys.exit(f"No GPU is used, because nvidia-smi says: {said}\nCheck the driver, or update it.")


def visible(gpus: list[Gpu], listed: str | None) -> list[Gpu]:
    """CUDA reads numbers and beginnings of UUIDs, and stops at the first entry that is neither."""
    if listed is None or listed.startswith("MIG-"):  # a slice of a GPU does not say which GPU it is of
        return gpus
    found = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith("GPU-"):
            named = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            named = [gpu for gpu in gpus if gpu.number == entry]
        if not named:
            break
        found += named
    return found


def main() -> None:
    if not shutil.which("nvidia-smi"):
        return
    gpus = visible(installed(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        sys.exit("No GPU is used, because CUDA_VISIBLE_DEVICES names none.")
    oldest = min(gpus, key=lambda gpu: gpu.capability)
    for extra, (driver, capability) in NEEDS.items():
        if oldest.driver >= driver and oldest.capability >= capability:
            print(extra)
            return
    sys.exit(
        f"No GPU is used: GPU {oldest.number} has driver {oldest.driver} and compute capability {oldest.capability}, "
        f"and JAX needs {driver} and {capability}. Update the driver, or name another GPU in CUDA_VISIBLE_DEVICES."
    )


if __name__ == "__main__":
    main()
