"""The command line: `python -m checks.run --device gpu`."""

import dataclasses
import math
import signal
import sys
import time
from collections.abc import Sequence

from absl.flags import FlagValues

import refops
from checks.cli import accepted, running
from checks.cli.environment import settings
from checks.cli.exchange import exporting, importing
from checks.cli.options import Options, checked, help_text, read
from checks.cli.outputs import Outputs
from checks.cli.plan import plan
from checks.core.case import FAMILIES
from checks.core.errors import UsageError
from checks.kernels.job import OWN
from checks.report import baseline, json_file, known, merging, terminal
from checks.report.report import Report, any_abandoned

_TIME_TO_WRITE = 20  # seconds after a signal in which further ones are ignored: a hang-up often comes twice


def _listing(options: Options) -> str:
    ops = [f"  {repr(op).removeprefix('refops.')}" for op in options.ops]
    return "\n".join(["Ops", *ops, "", "Case families", *(f"  {name:<14} {text}" for name, text in FAMILIES.items())])


def _gather(options: Options) -> Report:
    flags = options.flags
    if flags.merge:
        report = merging.merge(flags.merge)
        return dataclasses.replace(report, strict=report.strict or flags.strict)
    if flags.judge is not None:
        return Report(importing.judge_outputs(options), flags.strict, {"run": settings(options)})
    return running.run(options)


def _execute(flags: FlagValues) -> int:
    if not (flags.help or flags.list or flags.version or flags.export is not None):
        outputs = Outputs(flags)
        outputs.require_possible()
        outputs.mark_unfinished("The run did not finish.")
        try:
            return _check(checked(flags), outputs)
        except UsageError as error:
            outputs.mark_unfinished(f"The run could not be made: {error}")
            raise
    options = checked(flags)
    if flags.help:
        terminal.say(help_text())
    elif flags.list:
        terminal.say(_listing(options))
    elif flags.version:
        terminal.say(f"refops {refops.__version__}")
    else:
        count = exporting.export(plan(options, OWN, ("cpu",)), flags.export)
        terminal.say(f"Wrote {count} cases to {flags.export}. Compute their outputs, then run --judge with --outputs.")
    return 0


def _check(options: Options, outputs: Outputs) -> int:
    flags, start = options.flags, time.monotonic()
    names_ops = bool(options.ops) and not flags.merge
    entries = known.load(flags.known, names_ops) if flags.known is not None else []
    earlier = json_file.load(flags.baseline) if flags.baseline is not None else None

    gathered = _gather(options)
    change = baseline.compare(gathered, earlier) if earlier is not None else None
    results, stale = known.apply(entries, change.results if change else gathered.results)
    report = dataclasses.replace(gathered, results=results, complete=gathered.complete and not any_abandoned(results))
    problems = outputs.write(report)

    terminal.show(report, flags.notes)
    if report.complete and options.shard == (1, 1):
        accepted.show_stale(stale)
    accepted.warn_of_unknown_subjects(entries, report)
    if change:
        accepted.show_change(change, report)
    terminal.say(f"{report._headline()} in {time.monotonic() - start:.1f} s", "bold green" if report.ok else "bold red")
    if report.complete and not report._executed:
        problems.append("No check was executed. Loosen --case, --skip or --dtype, or choose ops that the subject has.")
    for problem in problems:
        terminal.say(f"refops: {problem}", "red", stderr=True)
    if problems or not gathered.complete:
        return 2
    if report.failures:
        return 1
    return 0 if report.ok else 2


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 if all is well, 1 on findings, 2 if it could not run or finish."""
    try:
        return _execute(read(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        terminal.say(f"refops: {error}", "red", stderr=True)
    except KeyboardInterrupt:
        terminal.say("refops: interrupted.", stderr=True)
    return 2


def _as_a_program() -> None:
    """A CI job's time limit and a closed terminal keep the results so far, as Ctrl-C does."""
    interrupted_at = -math.inf

    def interrupt(*details: object) -> None:
        nonlocal interrupted_at
        if time.monotonic() > interrupted_at + _TIME_TO_WRITE:
            interrupted_at = time.monotonic()
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, interrupt)
    sys.exit(main())


if __name__ == "__main__":
    _as_a_program()
