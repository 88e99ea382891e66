"""The usual mode of the command: find the devices, then run the planned jobs."""

import dataclasses
import os
from typing import Any

from checks import subjects
from checks.cli import session
from checks.cli.options import Options
from checks.cli.plan import plan
from checks.cli.workers import Pool, Send, Task
from checks.devices import host_memory
from checks.environment import environment
from checks.errors import UsageError
from checks.job import OWN
from checks.loading import guess_framework, load
from checks.report import Report, terminal
from checks.result import Result

_WORKER_MEMORY = 2**31
_RECORDED = "subject op device dtype case skip params shapes precision order thorough sweep"


def _survey(send: Send, kernel: str | None, framework: str | None, devices: tuple[str, ...]) -> None:
    """Runs in a worker: the parent neither starts a GPU nor imports the user's code."""
    if kernel:
        load(kernel)
    framework = framework or guess_framework(str(kernel))
    adapter = subjects.adapter("jax" if framework == OWN else framework)
    if not devices:
        try:
            adapter(print, "gpu")
            devices = ("gpu",)
        except UsageError:
            devices = adapter.kinds[:1]
    for device in devices:
        adapter(print, device)
    send("survey", (framework, devices, environment(framework, devices)))


def survey(pool: Pool, options: Options) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    events = {
        kind: value
        for _, kind, value in pool.run([Task(_survey, (options.kernel, options.framework, options.devices))])
    }
    if "survey" not in events:
        raise UsageError(f"The subject could not be loaded. {events['lost']}")
    framework, devices, found = events["survey"]
    versions = ", ".join(
        f"{name} {version}"
        for name, version in found["versions"].items()
        if name in ("jax", "torch", "cupy", "tensorflow")
    )
    chosen = "" if options.devices else "; a GPU was found" if devices[0].startswith("gpu") else "; no GPU was found"
    where = " and ".join(f"{device} ({found['devices'][device]})" for device in devices)
    terminal.say(f"Checking {options.kernel or framework} on {where}{chosen}. {versions}", "bold")
    return framework, devices, found


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, host_memory() / _WORKER_MEMORY, 16)))


def run(options: Options) -> Report:
    """Ctrl-C ends the run early, with the results so far."""
    flags, complete = options.flags, False
    results: list[Result] = []
    found: dict[str, Any] = {}
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers fill the cores already
    # One sweep fills a device; a few at once keep it busy while the others compile.
    size = flags.workers or (1 if "giant" in options.only else max(usable_cores() // (4 if flags.sweep else 1), 1))
    try:
        with Pool(size, flags.timeout) as pool:
            pool.warm_up(len(options.ops))
            framework, devices, found = survey(pool, options)
            jobs = plan(options, framework, devices)
            jobs = [dataclasses.replace(job, sharers=min(size, len(jobs))) for job in jobs]
            with terminal.progress_bar(len(jobs)) as advance:
                for result in session.run(pool, jobs):
                    advance() if result is None else results.append(result)
        complete = True
    except UsageError as error:
        if not results:
            raise
        terminal.say(f"refops: {error}\nThese are the results so far.", "red", stderr=True)
    except KeyboardInterrupt:
        terminal.say("Interrupted. These are the results so far.", "bold", stderr=True)
    order = {op.name: i for i, op in enumerate(options.ops)}
    results.sort(key=lambda r: (order[r.op], repr(r.params), r.dtype != "float32", r.dtype))
    settings = {name: flags[name].value for name in _RECORDED.split() if flags[name].present}
    return Report(
        results,
        flags.strict,
        found | {"run": settings | {"seed": options.seed, "shard": "{}/{}".format(*options.shard)}},
        complete,
    )
