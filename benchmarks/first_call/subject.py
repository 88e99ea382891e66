"""The process of one first call. It prints the report or the traceback, and stores the outcome as one line."""

import faulthandler
import json
import sys
import time
import traceback
from functools import partial
from pathlib import Path

WARNING_SECONDS = 3  # how long before it is killed the process prints where it is
CASES_SHOWN = 4  # of each kind of failure


def _failures(report):
    """Each kind of failure, with its first few cases."""
    kinds = {}
    for failure in report.failures:
        kinds.setdefault(failure.kind, []).append(f"{failure.case}/{failure.quantity}")
    for kind, cases in kinds.items():
        more = [f"{len(cases) - CASES_SHOWN} more"] if len(cases) > CASES_SHOWN else []
        yield f"{kind} ({', '.join(cases[:CASES_SHOWN] + more)})"


def _outcome(name, effort, first_config):
    import torch

    import checks
    from benchmarks.first_call.calls import AGAINST_OPS, CALLS
    from benchmarks.shipped.wrappers import keep_first_config

    if first_config:
        keep_first_config()
    torch.manual_seed(0)
    report = (CALLS | AGAINST_OPS)[name](partial(checks.verify, effort=effort) if effort else checks.verify)
    text = str(report)
    print(text, flush=True)
    verdict = "OK" if report.ok else f"NOT OK: {'; '.join(_failures(report)) or 'no failure is listed'}"
    return " | ".join([verdict, *(line for line in map(str.strip, text.splitlines()) if line.startswith("To paste"))])


def run(name, effort, first_config, deadline, record):
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(deadline - time.time() - WARNING_SECONDS, 1))
    try:
        outcome = _outcome(name, effort, first_config)
    except Exception as error:
        traceback.print_exc()
        outcome = f"raised {type(error).__name__}: " + str(error).strip().partition("\n")[0]
    Path(record).write_text(outcome)


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
