"""The process of one subject. It stores its record after each step, so that a crash or a timeout leaves something."""

import faulthandler
import json
import pickle
import sys
import time
from pathlib import Path

import checks
from benchmarks.shipped import damage, inputs, planting
from benchmarks.shipped.faults import FAULTS
from benchmarks.shipped.kernels import KERNELS
from checks.kernels.runner import Runner


def _stop_at_a_new_failure(known):
    """A planted fault needs no second finding, and the rest of its run takes most of the time."""
    results = Runner.results

    def until_then(*args):
        for result in results(*args):
            yield result
            if result.verdict in ("fail", "error") and [result.case, result.quantity] not in known:
                return

    Runner.results = until_then


def _verify(kernel, function, device):
    start = time.monotonic()
    examples = inputs.make(kernel.examples, kernel, device) if kernel.examples else []
    report = checks.verify(
        function,
        kernel.reference,
        *examples,
        framework=kernel.framework,
        device=device,
        dtypes=["bfloat16"],
        params=kernel.params,
        effort=kernel.effort,
        skip=["giant"],  # the subjects share a GPU
    )
    print(f"{report} in {time.monotonic() - start:.0f} s", flush=True)
    failing = [
        {field: getattr(result, field) for field in ("case", "quantity", "kind", "argument", "verdict")}
        | {"message": result.message.partition("\n")[0]}
        for result in report.results
        if result.verdict in ("fail", "error")
    ]
    return {"ok": report.ok, "checks": len(report.results), "failing": failing}


def run(mode, name, device, deadline, scratch, record, known):
    """Mode "sound" verifies a kernel, "outputs" stores its training outputs, and "planted" needs those for a fault."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(deadline - time.time() - 2, 1))  # shows where the time ran out
    fault = FAULTS[name] if mode == "planted" else None
    kernel_name = fault.kernel if fault else name
    kernel, stored = KERNELS[kernel_name], Path(scratch, f"{kernel_name}.pickle")
    if fault:
        planting.plant(fault, Path(scratch))
        _stop_at_a_new_failure(known)
    function = kernel.load()

    found = {}
    if mode == "outputs":
        stored.write_bytes(pickle.dumps(damage.outputs(kernel, function, device)))
        found["ok"] = True
    else:
        if fault and stored.exists():
            found["damage"] = damage.damage(damage.outputs(kernel, function, device), pickle.loads(stored.read_bytes()))
            damage.free_memory(kernel)
            Path(record).write_text(json.dumps(found))
        found |= _verify(kernel, function, device)
    Path(record).write_text(json.dumps(found))


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
