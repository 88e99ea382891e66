"""The command line: `python -m checks.run --device gpu`."""

import dataclasses
import os
import signal
import sys
import time
from collections.abc import Sequence

import refops
from checks.cli import running
from checks.cli.exchange import exporting, importing
from checks.cli.options import Options, help_text, parse
from checks.cli.plan import plan
from checks.core.case import FAMILIES
from checks.core.errors import UsageError
from checks.kernels.job import OWN
from checks.report import baseline, files, json_file, junit, known, page, terminal
from checks.report.report import Report

_WRITERS = {"json": json_file.dumps, "html": page.document, "junit": junit.dumps}


def _listing(options: Options) -> str:
    ops = [f"  {repr(op).removeprefix('refops.')}" for op in options.ops]
    return "\n".join(["Ops", *ops, "", "Case families", *(f"  {name:<14} {text}" for name, text in FAMILIES.items())])


def _gather(options: Options) -> Report:
    flags = options.flags
    if flags.merge:
        report = json_file.merge(flags.merge)
        return dataclasses.replace(report, strict=report.strict or flags.strict)
    if flags.judge is not None:
        return Report(
            importing.judge_outputs(
                flags.judge, flags.outputs, options.ops, options.only, options.skip, options.precision
            ),
            flags.strict,
        )
    return running.run(options)


def _execute(options: Options) -> int:
    flags = options.flags
    if flags.help:
        terminal.say(help_text())
    elif flags.list:
        terminal.say(_listing(options))
    elif flags.version:
        terminal.say(f"refops {refops.__version__}")
    elif flags.export is not None:
        count = exporting.export(plan(options, OWN, ("cpu",)), flags.export)
        terminal.say(f"Wrote {count} cases to {flags.export}. Compute their outputs, then run --judge with --outputs.")
    else:
        return _check(options)
    return 0


def _check(options: Options) -> int:
    flags, start = options.flags, time.monotonic()
    entries = known.load(flags.known) if flags.known is not None else []
    earlier = json_file.load(flags.baseline) if flags.baseline is not None else None
    outputs = {name: path for name in _WRITERS if (path := flags[name].value) is not None}
    for path in outputs.values():
        files.check_writable(path)

    report = _gather(options)
    results, stale = known.apply(entries, report.results)
    report = dataclasses.replace(report, results=results)
    change = baseline.compare(report, earlier) if earlier is not None else None
    report = change.report if change else report
    try:
        for name, path in outputs.items():
            files.write_atomically(path, _WRITERS[name](report))
    finally:
        terminal.show(report, flags.notes)
    if report.complete and options.shard == (1, 1):
        for entry in stale:
            terminal.say(f"STALE {entry.where}: this run did not find it. If it is fixed, remove the entry.", "yellow")
    if change:
        _show_change(change)
    terminal.say(f"{report._headline()} in {time.monotonic() - start:.1f} s", "bold green" if report.ok else "bold red")
    if not report.complete:
        return 2
    if not report._executed:
        raise UsageError("No check was executed. Loosen --case, --skip or --dtype, or choose ops that the subject has.")
    return 1 if report.failures else 0


def _show_change(change: baseline.Change) -> None:
    new, unchanged = len(change.report.failures), len(change.report._known)
    terminal.show_briefly("FIXED", change.fixed)
    terminal.show_briefly("NOT RERUN", change.not_rerun)
    terminal.say(f"Since the baseline: {new} new, {len(change.fixed)} fixed, {unchanged} unchanged.")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 if all is well, 1 on findings, 2 if it could not run."""
    try:
        return _execute(parse(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        terminal.say(f"refops: {error}", "red", stderr=True)
    except KeyboardInterrupt:
        terminal.say("refops: interrupted.", stderr=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 2


def _as_a_program() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # a CI time limit keeps its results, like Ctrl-C
        signal.signal(stop, signal.default_int_handler)
    sys.exit(main())


if __name__ == "__main__":
    _as_a_program()
