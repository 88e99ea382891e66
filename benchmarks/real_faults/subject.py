"""The process of one call, before a fix or after it. It prints the report, and stores what failed."""

import copy
import json
import os
import sys
import time
from pathlib import Path

import torch

import checks
from benchmarks import sharing
from benchmarks.real_faults.calls import FIXES

LOOSE = {"rtol": 1e-2, "atol": 1e-2}


def value_and_gradients(function, examples):
    """On copies, since a kernel may write to its arguments. The cotangents are the same for every function."""
    function = copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function
    args = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in examples]
    result = function(*(x.clone() if torch.is_tensor(x) and x.requires_grad else x for x in args))
    values = [y for y in (result if isinstance(result, list | tuple) else [result]) if torch.is_tensor(y)]
    kept, moved = [y.detach().clone() for y in values], [y for y in values if y.requires_grad]
    wanted = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    wanted += [x for x in getattr(function, "parameters", list)() if x.requires_grad]
    if not (moved and wanted):
        return kept
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator).to(y) for y in moved]
    return [*kept, *torch.autograd.grad(moved, wanted, cotangents, allow_unused=True, materialize_grads=True)]


def usual_test(kernel, reference, *examples):
    """Whether `assert_close` passes the example, at its defaults and at 1e-2."""
    found = {}
    for name, tolerances in (("defaults", {}), ("loose", LOOSE)):
        try:
            actual, expected = (value_and_gradients(function, examples) for function in (kernel, reference))
            torch.testing.assert_close(actual, expected, check_dtype=False, equal_nan=True, **tolerances)
            found[name] = True
        except Exception:
            found[name] = False
    return found


def run(name, record, skip, with_the_peer, seconds):
    sharing.interrupt_after(seconds - sharing.GRACE)
    compiling, waiting = sharing.time_in_tritons_compiler(), sharing.take_turns_at_the_giant_case()
    found = json.loads(Path(record).read_text()) if Path(record).exists() else {}

    def verify(*args):
        if with_the_peer:
            Path(record).write_text(json.dumps({"peer": usual_test(*args)}))
            found.update(json.loads(Path(record).read_text()))
            torch.cuda.synchronize()  # if the example has killed the device, the call is made again without the peer
        start = time.monotonic()
        report = checks.verify(*args, skip=skip)
        found["seconds"] = round(time.monotonic() - start - compiling.seconds - waiting.seconds)
        return report

    torch.manual_seed(0)
    report = FIXES[name].call(verify)
    print(report, flush=True)
    faults = [one for one in report.results if one.verdict in ("fail", "error") and one.kind != "internal"]
    found["failing"] = [[one.case, one.quantity, one.kind] for one in faults]
    found["reached"] = sorted({one.case for one in report.results}) if "Interrupted" in str(report) else None
    found["findings"] = [[one.case, one.quantity, one.kind] for one in report.failures]
    found["errors"] = {f"{one.case} {one.quantity}": one.error or one.units for one in faults}
    Path(record).write_text(json.dumps(found))


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
    os._exit(0)  # closing a device that a kernel has killed takes long
