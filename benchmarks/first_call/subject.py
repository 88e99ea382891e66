"""The process of one first call. It prints the report or the traceback, and stores the outcome as one line."""

import faulthandler
import json
import os
import sys
import time
import traceback
from pathlib import Path

from benchmarks import sharing

WARNING_SECONDS = 3  # how long before it is killed the process prints where it is


def outcome_of(call, **options):
    import torch

    import checks

    compiling, waiting = sharing.time_in_tritons_compiler(), sharing.take_turns_at_the_giant_case()
    seconds = []

    def verify(*args):
        start = time.monotonic()
        report = checks.verify(*args, **options)
        seconds.append(time.monotonic() - start - compiling.seconds - waiting.seconds)
        return report

    torch.manual_seed(0)
    report = call(verify)
    print(report, flush=True)
    findings = "; ".join(f"{one.reach} {one.kind} ({one.case}/{one.quantity})" for one in report.failures)
    verdict = "OK" if report.ok else f"NOT OK: {findings or 'no failure is listed'}"
    if "Interrupted" in str(report):
        verdict = f"INTERRUPTED, {verdict}"
    lines = [line.partition(": ")[2] for line in str(report).splitlines() if line.startswith("To paste")]
    return " | ".join(
        [verdict, *lines, f"{sum(seconds):.0f} s besides {compiling.seconds:.0f} s of compiling and tuning"]
    )


def run(name, effort, deadline, record):
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(deadline - time.time() - WARNING_SECONDS, 1))
    sharing.interrupt_after(deadline - time.time() - sharing.GRACE)
    try:
        from benchmarks.first_call.calls import AGAINST_OPS, CALLS

        outcome = outcome_of((CALLS | AGAINST_OPS)[name], effort=effort)
    except Exception as error:
        traceback.print_exc()
        outcome = f"raised {type(error).__name__}: " + str(error).strip().partition("\n")[0]
    Path(record).write_text(outcome)
    os._exit(0)  # closing a device that a kernel has killed takes long


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
