"""Each problem of KernelBench's levels 1 and 2 against its own copy, and against that copy with its result 1% off.

python -m benchmarks.kernelbench FOLDER [--count N] [--deadline SECONDS] [--out FOLDER]

FOLDER holds level1 and level2, from github.com/ScalingIntelligence/KernelBench. The problems are drawn at
random, unedited and at their own sizes. Every second copy is wrapped in `torch.compile`.
"""

import argparse
import faulthandler
import json
import os
import pathlib
import random
import runpy
import subprocess
import sys
import tempfile
import time

import torch

GIB = 2**30
POLL = 0.2  # seconds
# Bytes for each element, as measured: of the arguments and the result, of the parameters, and of the largest array of a
# model whose batch cannot be judged in slices. Each process also has its context, and the draws of one slice.
PER_ELEMENT, PER_PARAMETER, PER_UNSLICED, PER_PROCESS = 22, 110, 160, 6 * GIB
SOLUTION = """import runpy, torch

Model = runpy.run_path({problem!r})["Model"]
forward = {forward}


class ModelNew(Model):
    def forward(self, *args):
        y = forward(self, *args)
        return y if {gain} == 1 else (y * {gain}).to(y.dtype)
"""


def memory_for(problem):
    found = runpy.run_path(str(problem))
    sizes = []
    with torch.device("meta"):
        model, inputs = found["Model"](*found["get_init_inputs"]()), found["get_inputs"]()
        for part in model.modules():
            part.register_forward_hook(lambda part, args, y: sizes.append(y.numel()))
        model(*inputs)
    elements = sum(x.numel() for x in inputs if torch.is_tensor(x)) + sizes[-1]
    unsliced = max(sizes) if "BatchNorm" in str(model) and len(list(model.children())) > 1 else 0
    parameters = sum(p.numel() for p in model.parameters())
    return PER_PROCESS + PER_ELEMENT * elements + PER_PARAMETER * parameters + PER_UNSLICED * unsliced


def check(problem, compiled, device, record):
    """In a process of its own. The faulty copy gets only the problem's inputs, since one finding is enough."""
    import checks
    from checks.cli.problems import Solution
    from checks.core.result import TOO_LARGE
    from checks.kernels.job import Job
    from checks.kernels.session import Site

    found = {"was short of memory": False}
    forward = "torch.compile(Model.forward, dynamic=False)" if compiled else "Model.forward"
    for name, gain, settings in (("off", 1.01, {"only": ("example",), "order": 0}), ("sound", 1, {})):
        solution, start = record.with_name(f"{record.stem}_{name}.py"), time.monotonic()
        solution.write_text(SOLUTION.format(problem=str(problem), forward=forward, gain=gain))
        job = Job(reference="", framework="torch", devices=(device,), **settings)
        report = checks.Report(list(Solution(job, problem, solution, (), is_one_of_many=True).results(Site())))
        print(f"--- {name}, {time.monotonic() - start:.0f} s\n{report}", flush=True)
        has_no_verdict = all(one.kind == "missing" for one in report.failures) and not report.ok
        found[name] = "ok" if report.ok else "no verdict" if has_no_verdict else "fails"
        found["was short of memory"] |= any(one.symptom == TOO_LARGE for one in report.results)
        found["gradients"] = bool(report.coverage.gradients)
        found["GiB"] = round(torch.cuda.max_memory_reserved() / GIB) if device == "gpu" else 0
        record.write_text(json.dumps(found))


def start(problem, compiled, options, scratch):
    record = scratch / f"{problem.parent.name}_{problem.stem}.json"
    command = [sys.executable, "-m", "benchmarks.kernelbench", "--one", str(problem), str(int(compiled))]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "OMP_NUM_THREADS": "2"}
    record.unlink(missing_ok=True)
    with record.with_suffix(".txt").open("w") as log:
        process = subprocess.Popen([*command, options.device, str(record)], stdout=log, stderr=log, env=environment)
    return process, record, time.monotonic()


def finish(record, began, options, is_cut_off):
    found = json.loads(record.read_text()) if record.exists() else {}
    found = {"sound": "cut off" if is_cut_off else "no verdict", "off": "no verdict"} | found
    print(f"{record.stem[:60]:<62}{time.monotonic() - began:>4.0f} s  {found}", flush=True)
    if options.out:
        with (options.out / "kernelbench.txt").open("a") as file:
            file.write(f"===== {record.stem}: {found}\n{record.with_suffix('.txt').read_text(errors='replace')}\n")
    return found


def run(waiting, options, scratch):
    """Each as soon as the device has room for it. One that the others crowd out runs again, alone."""
    room = torch.cuda.get_device_properties(0).total_memory if options.device == "gpu" else float("inf")
    room = min(room, options.memory * GIB)
    running, results, end = {}, {}, time.monotonic() + options.deadline
    while waiting or running:
        is_late = time.monotonic() > end
        for (process, record, began), (number, problem, memory) in list(running.items()):
            if is_late or process.poll() is not None:
                is_cut_off = process.poll() is None
                process.kill()
                del running[process, record, began]
                found = finish(record, began, options, is_cut_off)
                if not is_cut_off or problem not in results:  # a second try that is cut off erases no miss
                    results[problem] = found
                if found.get("was short of memory") and "no verdict" in found.values() and memory < room:
                    waiting.append((number, problem, room))
        if is_late:
            break
        free = room - sum(memory for *_, memory in running.values())
        fitting = [one for one in waiting if one[2] <= free or not running]
        if fitting and len(running) < options.workers:
            number, problem, _ = chosen = fitting[0]
            waiting.remove(chosen)
            running[start(problem, number % 2, options, scratch)] = chosen
        time.sleep(POLL)
    return results.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--count", type=int, default=200, help="how many problems to draw")
    parser.add_argument("--skip", type=int, default=0, help="leave out the first so many of the same draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--memory", type=float, default=float("inf"), help="GiB to fill, on a device that is shared")
    parser.add_argument("--deadline", type=float, default=float("inf"), help="seconds; what still runs then is cut off")
    parser.add_argument("--out", type=pathlib.Path, help="a folder for the reports")
    options = parser.parse_args()
    problems = sorted(path.resolve() for level in (1, 2) for path in (options.folder / f"level{level}").glob("*.py"))
    if not problems:
        parser.error(f"{options.folder} holds no level1 or level2")
    random.Random(options.seed).shuffle(problems)
    drawn = list(enumerate(problems))[options.skip : options.skip + options.count]
    # The largest go first, and small ones fill the room beside them.
    waiting = sorted(((number, path, memory_for(path)) for number, path in drawn), key=lambda one: -one[2])
    with tempfile.TemporaryDirectory() as scratch:
        results = [one for one in run(waiting, options, pathlib.Path(scratch)) if one["sound"] != "cut off"]
    sound, off = ([one[name] for one in results] for name in ("sound", "off"))
    print(f"{len(results)} of {len(drawn)} drawn problems ran to their end.")
    print(
        f"The copy: {sound.count('ok')} ok, {sound.count('fails')} fail, {sound.count('no verdict')} without a verdict."
    )
    print(f"1% off: {off.count('fails')} fail, {off.count('ok')} ok, {off.count('no verdict')} without a verdict.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        faulthandler.enable()
        check(pathlib.Path(sys.argv[2]), sys.argv[3] == "1", sys.argv[4], pathlib.Path(sys.argv[5]))
    else:
        main()
