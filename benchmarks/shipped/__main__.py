"""Hold shipped kernels to their references ("sound"), or count the planted faults that are caught ("planted").

Liger and fla must be importable, from `pip install liger-kernel==0.8.7 fla-core==0.6.2`. A fault counts as caught if it
fails a (case, quantity) that the unaltered kernel does not fail in OUT/sound.jsonl.
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.shipped.faults import FAULTS
from benchmarks.shipped.kernels import KERNELS

HARMFUL = 0.01
WRITING = threading.Lock()


def launch(mode, name, options, known=()):
    """Run one subject in its own process. Returns its record, where "ok" is None if it did not finish, and its text."""
    stored, log = (options.scratch / f"{name}.{mode}.{suffix}" for suffix in ("json", "txt"))
    job = {"mode": mode, "name": name, "scratch": str(options.scratch), "record": str(stored), "known": list(known)}
    job |= {"device": options.device, "deadline": time.time() + options.seconds}
    env = {"TRITON_CACHE_DIR": str(Path(tempfile.gettempdir(), "refops-triton")), **os.environ}
    env |= {"JAX_COMPILATION_CACHE_DIR": str(Path(tempfile.gettempdir(), "refops-xla"))}  # subjects share references
    env |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.shipped.subject", json.dumps(job)]
    start = time.monotonic()
    with log.open("w") as file:
        try:
            status = subprocess.run(command, env=env, stdout=file, stderr=file, timeout=options.seconds).returncode
            ending = f"exit {status}"
        except subprocess.TimeoutExpired:
            ending = "timeout"
    record = {"name": name, "seconds": round(time.monotonic() - start, 1), "ok": None, "ending": ending, "failing": []}
    if stored.exists():
        record |= json.loads(stored.read_text())
    return record, log.read_text(errors="replace")


def publish(mode, record, text, outcome, options):
    with WRITING:
        with (options.out / f"{mode}.txt").open("a") as file:
            file.write(f"===== {record['name']}: {outcome}\n{text}\n")
        with (options.out / f"{mode}.jsonl").open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(f"{record['name']:<54}{record['seconds']:>5.0f} s  {outcome}", flush=True)


def failing(record):
    return {(result["case"], result["quantity"]) for result in record["failing"]}


def run_sound(name, options):
    record, text = launch("sound", name, options)
    if record["ok"] is None:
        outcome = f"UNFINISHED ({record['ending']})"
    else:
        outcome = "ok" if record["ok"] else f"FAIL in {len(record['failing'])} of {record['checks']} checks"
    publish("sound", record, text, outcome, options)
    return record


def store_outputs(name, options):
    record, text = launch("outputs", name, options)
    if not record["ok"]:
        publish("outputs", record, text, f"NO TRAINING OUTPUTS ({record['ending']})", options)


def run_planted(name, sound, outputs, options):
    outputs.result()
    record, text = launch("planted", name, options, failing(sound))
    record = {"damage": None, "caught": None} | record
    if record["ok"] is None:
        outcome = f"UNFINISHED ({record['ending']})"
    elif sound["ok"] is None:
        outcome = "UNJUDGED (the unaltered kernel did not finish)"
    else:
        record["new"] = sorted(failing(record) - failing(sound))
        record["caught"] = bool(record["new"])
        outcome = f"caught by {len(record['new'])}" if record["caught"] else "MISSED"
    damage = "unknown" if record["damage"] is None else f"{record['damage']:.2%}"
    publish("planted", record, text, f"damage {damage:>8}  {outcome}", options)
    return record


def sound(names, pool, options):
    records = list(pool.map(lambda name: run_sound(name, options), names))
    counts = [sum(record["ok"] is state for record in records) for state in (True, False, None)]
    print("{} kernels: {} ok, {} with findings, {} unfinished".format(len(records), *counts), flush=True)
    return records


def planted(names, pool, options):
    kernels = [kernel for kernel in KERNELS if any(FAULTS[name].kernel == kernel for name in names)]
    earlier = options.out / "sound.jsonl"
    records = map(json.loads, earlier.read_text().splitlines() if earlier.exists() else [])
    known = {record["name"]: record for record in records if record["ok"] is not None}
    # The pool starts its jobs in order, so a fault only ever waits for outputs that are under way.
    outputs = {kernel: pool.submit(store_outputs, kernel, options) for kernel in kernels}
    if missing := [kernel for kernel in kernels if kernel not in known]:
        known |= {record["name"]: record for record in sound(missing, pool, options)}
    jobs = [
        pool.submit(run_planted, name, known[kernel], outputs[kernel], options)
        for kernel in kernels
        for name in names
        if FAULTS[name].kernel == kernel
    ]
    summarise([job.result() for job in jobs])


def summarise(records):
    measured = [record for record in records if record["damage"] is not None]
    harmful = [record for record in measured if record["damage"] >= HARMFUL]
    mild = [record for record in measured if record["damage"] < HARMFUL]
    print(f"{len(records)} planted")
    for title, group in [(f"at least {HARMFUL:.0%}", harmful), ("less", mild)]:
        print(f"{len(group)} with {title} damage, of which {sum(bool(record['caught']) for record in group)} caught")
        print("  missed:", ", ".join(record["name"] for record in group if record["caught"] is False) or "none")
    for title, field in [("damage unknown", "damage"), ("not judged", "caught")]:
        if lacking := [record["name"] for record in records if record[field] is None]:
            print(f"{title}:", ", ".join(lacking))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipped", description=__doc__)
    parser.add_argument("mode", choices=["sound", "planted"])
    parser.add_argument("names", nargs="*", metavar="NAME", help="kernels, faults or patterns like 'fla_*' (all)")
    parser.add_argument("--workers", type=int, default=14)
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each subject")
    parser.add_argument("--out", type=Path, default=Path("build/shipped"), metavar="DIR")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="on the CPU, Pallas is interpreted")
    options = parser.parse_intermixed_args()

    table, run = (KERNELS, sound) if options.mode == "sound" else (FAULTS, planted)
    chosen = set()
    for pattern in options.names or ["*"]:
        matches = fnmatch.filter(table, pattern) + fnmatch.filter(table, f"{pattern}.*")
        if not matches:
            parser.error(f"{pattern} is none of: {', '.join(table)}")
        chosen.update(matches)
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.workers) as pool:
        options.scratch = Path(scratch)
        run([name for name in table if name in chosen], pool, options)


if __name__ == "__main__":
    main()
