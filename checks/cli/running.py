"""The usual mode of the command: find the devices, then run the planned jobs."""

import os
from collections.abc import Sequence
from typing import Any

from checks.cli import plan, problems
from checks.cli.environment import environment, settings
from checks.cli.options import Options
from checks.cli.works import given_by, loaded
from checks.core.case import matches
from checks.core.devices import cores, host_memory, is_gpu
from checks.core.errors import UsageError
from checks.core.result import TOO_LARGE, Result
from checks.core.words import Effort
from checks.frameworks import registry
from checks.kernels import session
from checks.kernels.job import OWN
from checks.kernels.loading import guess_framework
from checks.kernels.request import usual_framework
from checks.kernels.selection import require_possible
from checks.kernels.workers import News, Pool, Send, Task
from checks.report import terminal
from checks.report.report import Report

_WORKER_MEMORY = 2**31  # bytes that a worker takes, with its compiler and a framework
_MOST_WORKERS = 16  # more gain nothing on one GPU
_CORES_FOR_A_SWEEP = 4  # one sweep fills a device; a few at once keep it busy while the others compile
_PROBLEMS_ON_A_GPU = 4  # at once; their inputs take gigabytes


def _survey(send: Send, addresses: dict[str, str], framework: str | None, devices: tuple[str, ...]) -> None:
    """Runs in a worker: the parent neither starts a GPU nor imports the user's code."""
    if framework not in (None, OWN):
        registry.adapter(str(framework))  # its own import does not count against the user's time
    functions = {flag: loaded(send, address) for flag, address in addresses.items()}
    if "examples" in addresses and not framework:
        framework = usual_framework(functions["subject"], given_by(send, addresses["examples"]))
    framework = framework or guess_framework(addresses["subject"])
    adapter = registry.adapter("jax" if framework == OWN else framework)
    if not devices:
        try:
            adapter.find_device("gpu")
            devices = ("gpu",)
        except UsageError:
            devices = adapter.device_kinds[:1]
    for device in devices:
        adapter.find_device(device)
    send(News.RESULT, (framework, devices, environment(adapter, devices)))


def survey(pool: Pool, options: Options) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    flags = options.flags
    named = {"subject": options.kernel, "reference": flags.reference, "examples": flags.examples}
    addresses = {flag: address for flag, address in named.items() if address and flags.problem is None}
    task = Task(_survey, (addresses, options.framework, options.devices))
    heard = {news: value for _, news, value in pool.run([task])}
    if News.RESULT not in heard:
        raise UsageError(f"The subject could not be loaded. {heard[News.LOST].message}")
    framework, devices, found = heard[News.RESULT]
    versions = ", ".join(
        f"{name} {version}"
        for name, version in found["versions"].items()
        if name in ("jax", "torch", "cupy", "tensorflow")
    )
    chosen = ""
    if not options.devices:
        chosen = "; a GPU was found" if is_gpu(devices[0]) else "; no GPU was found"
    where = " and ".join(f"{device} ({found['devices'][device]})" for device in devices)
    terminal.say(f"Checking {options.kernel or framework} on {where}{chosen}. {versions}", "bold")
    return framework, devices, found


def usable_cores() -> int:
    return max(1, int(min(cores(), host_memory() / _WORKER_MEMORY, _MOST_WORKERS)))


def _usual_workers(options: Options) -> int:
    if "giant" in options.only or options.effort is Effort.THOROUGH:
        return 1
    return max(usable_cores() // _CORES_FOR_A_SWEEP, 1) if options.flags.sweep else usable_cores()


def _require_the_cases(options: Options, results: list[Result]) -> None:
    """Each op has cases of its own, so a name is wrong only if no op had it. A shard has only some of the ops."""
    names = {result.case for result in results}
    if not options.flags.sweep and options.shard == (1, 1):
        for wanted in options.only:
            if not any(matches(name, [wanted]) for name in names) and not matches(wanted, options.skip):
                require_possible(wanted, options.shapes is not None, sorted(names))


def _gather(pool: Pool, works: Sequence[session.Work], results: list[Result]) -> None:
    with terminal.progress_bar(len(works)) as advance:
        for result in session.run(pool, works):
            if result is None:
                advance()
            else:
                results.append(result)


def _run_problems(pool: Pool, works: Sequence[session.Work], results: list[Result]) -> None:
    """One that found the device full beside the others is run again by itself."""
    _gather(pool, works, results)
    crowded = {(r.op, r.subject) for r in results if r.symptom == TOO_LARGE}
    if crowded and pool.size > 1 and len(works) > 1:
        pool.size = 1
        for work in (work for work in works if (work.topic.op, work.topic.subject) in crowded):
            again: list[Result] = []
            _gather(pool, [work], again)
            results[:] = [*(r for r in results if (r.op, r.subject) != (work.topic.op, work.topic.subject)), *again]


def run(options: Options) -> Report:
    """Ctrl-C ends the run early, with the results so far."""
    flags, complete = options.flags, False
    results: list[Result] = []
    found: dict[str, Any] = {}
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers fill the cores already
    size = flags.workers or _usual_workers(options)
    if flags.problem is not None:
        problems.pairs(flags.problem, flags.subject)  # says at once what is wrong with the paths
    works: Sequence[session.Work] = []
    try:
        with Pool(size, plan.timeout(options)) as pool:
            pool.warm_up(len(options.ops))
            framework, devices, found = survey(pool, options)
            works = plan.works(options, framework, devices, size)
            if flags.problem is None:
                _gather(pool, sorted(works, key=lambda work: work.is_short), results)
            else:
                pool.size = flags.workers or (min(size, _PROBLEMS_ON_A_GPU) if is_gpu(devices[0]) else size)
                _run_problems(pool, works, results)
        _require_the_cases(options, results)
        complete = True
    except UsageError as error:
        if not results:
            raise
        terminal.say(f"refops: {error}\nThese are the results so far.", "red", stderr=True)
    except KeyboardInterrupt:
        terminal.say("Interrupted. These are the results so far.", "bold", stderr=True)
    order = {name: i for i, name in enumerate(dict.fromkeys(work.topic.op for work in works))}
    results.sort(key=lambda r: (order[r.op], r.subject, repr(r.params), r.dtype != "float32", r.dtype))
    return Report(results, flags.strict, found | {"run": settings(options)}, complete)
