"""Every verdict and sensitivity over the corpus and the model tests, and what a change to refops moves.

python -m benchmarks.replay record FOLDER [NAME ...]     the corpus, or these entries; "models" is the model tests
python -m benchmarks.replay compare BEFORE AFTER

A run that is already in the folder is not made again, so a recording can be interrupted.
"""

import collections
import concurrent.futures
import functools
import json
import multiprocessing
import os
import pathlib
import sys
import tempfile

import pytest

import checks
from benchmarks.catch_rate import prepare_a_worker
from checks.cli.running import usable_cores
from corpus import ENTRIES

MODELS = "models"
MODEL_TESTS = ["tests/models", "tests/gradients"]
ENTRY_POINTS = ["compare", "audit", "assert_gradients", "assert_devices_agree"]
NOTABLE_FACTOR = 1.5  # a sensitivity moves by less than this when only the draws' random numbers change
EXAMPLES_SHOWN = 3


def checks_of(outcome):
    """The verdict and sensitivity of each check in a Report or a Comparison, by the check's name."""
    rows = {"ok": [str(outcome.ok), 0]}
    if isinstance(outcome, checks.Comparison):
        for layer in outcome.layers:
            rows[f"{layer.path} compiled={layer.compiled}"] = [layer.verdict, 0]
        return rows
    for r in outcome.results:
        name = " ".join(filter(None, [r.op, r.module, r.dtype, r.device, r.case, r.quantity]))
        while name in rows:
            name += "'"
        rows[name] = [f"{r.verdict} {r.kind}".strip(), r.sensitivity]
    return rows


def record_entry(index, folder, cache):
    prepare_a_worker(cache)
    entry = ENTRIES[index]
    faulty, sound = entry.check(entry.faulty), entry.check(entry.sound)
    runs = {f"{entry.name} faulty": checks_of(faulty), f"{entry.name} sound": checks_of(sound)}
    (folder / f"{entry.name}.json").write_text(json.dumps(runs))
    if faulty.ok:
        print(f"MISSED {entry.name}", flush=True)
    if not sound.ok:
        print(f"FALSE ALARM {entry.name}\n{sound}", flush=True)


class Recorder:
    """A pytest plugin that keeps what each call of an entry point gives."""

    def __init__(self):
        self.runs = {}

    @pytest.fixture(autouse=True)
    def record(self, request, monkeypatch):
        calls = []

        def call(entry_point, *args, **options):
            name = f"{request.node.nodeid} {len(calls)}"
            calls.append(name)
            self.runs[name] = {"ok": ["raised", 0]}
            outcome = entry_point(*args, **options)
            self.runs[name] = checks_of(outcome)
            return outcome

        for name in ENTRY_POINTS:
            monkeypatch.setattr(checks, name, functools.partial(call, getattr(checks, name)))


def record_models(folder):
    recorder = Recorder()
    pytest.main(["-q", *MODEL_TESTS], plugins=[recorder])
    (folder / f"{MODELS}.json").write_text(json.dumps(recorder.runs))


def record(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    wanted = set(names or [MODELS, *(entry.name for entry in ENTRIES)]) - {path.stem for path in folder.iterdir()}
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as cache,
        concurrent.futures.ProcessPoolExecutor(usable_cores(), context) as pool,
    ):
        work = [pool.submit(record_models, folder)] if MODELS in wanted else []
        work += [pool.submit(record_entry, i, folder, cache) for i, e in enumerate(ENTRIES) if e.name in wanted]
        for one in work:
            one.result()


def load(folder):
    return {name: rows for path in folder.glob("*.json") for name, rows in json.loads(path.read_text()).items()}


def movement(before, after):
    """What became of one check, in words. None if it is as it was."""
    (verdict, sensitivity), (new_verdict, new_sensitivity) = before, after
    if verdict != new_verdict:
        return f"{verdict} -> {new_verdict}"
    if sensitivity and (not new_sensitivity or new_sensitivity > NOTABLE_FACTOR * sensitivity):
        return "blunter"
    if new_sensitivity and (not sensitivity or sensitivity > NOTABLE_FACTOR * new_sensitivity):
        return "sharper"
    return None


def compare(before, after):
    moved, count, absent = collections.defaultdict(lambda: collections.defaultdict(list)), 0, ["absent", 0]
    shared = sorted(before.keys() & after.keys())
    for run in shared:
        for check in before[run] | after[run]:
            count += 1
            if how := movement(before[run].get(check, absent), after[run].get(check, absent)):
                moved[how][run].append(check)
    print(f"{len(shared):,} runs are in both recordings, with {count:,} checks.")
    for how, runs in sorted(moved.items()):
        print(f"\n{how}: {sum(map(len, runs.values())):,}")
        for run, names in runs.items():
            print(f"  {run} ({len(names)}): {'; '.join(names[:EXAMPLES_SHOWN])}")


def main():
    match sys.argv[1:]:
        case ["record", folder, *names]:
            record(pathlib.Path(folder), names)
        case ["compare", before, after]:
            compare(load(pathlib.Path(before)), load(pathlib.Path(after)))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
