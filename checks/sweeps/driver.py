"""Runs a sweep."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from checks.devices import device_name, jax_device, parse_device, start_jax_frugally
from checks.dtypes import parse_dtype
from checks.errors import Unsupported, UsageError, describe
from checks.job import Job
from checks.report import Report
from checks.reproduce import reproducer
from checks.result import Result
from checks.subjects import adapter, parse_framework
from checks.subjects.base import is_out_of_memory
from checks.sweeps.confirm import SCORE, Confirmer, counts_of
from checks.sweeps.outcome import Errors, Sweep
from checks.sweeps.passes import Misshapen, Passes
from checks.truth.reference import Reference

_MOST_PASSES = 4


def sweep(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *,
    dtype: Any = "float32",
    framework: str = "jax",
    device: Any = None,
    params: Mapping[str, Any] | None = None,
    order: int = 1,
    strict: bool = False,
) -> Sweep:
    """Try `fn` on every bit pattern of a unary op, or on every pair of half-type numbers for a binary one.

    `dtype` is float32, float16 or bfloat16. The device "gpu" spreads the work over all local GPUs, and "gpu:0" keeps
    to one. `order=0` leaves out the gradient. The other arguments are those of `verify`.
    """
    start_jax_frugally()
    if not callable(fn) or order not in (0, 1):
        raise UsageError("A sweep takes a function, and an order of 0 (values) or 1 (gradients too).")
    framework = parse_framework(framework)
    given = adapter(framework).kinds[0] if device is None else device
    devices = every_device(parse_device(given), framework) if str(given).isalpha() else (parse_device(given),)
    job = Job(
        kernel=fn,
        reference=reference,
        framework=framework,
        params=params or {},
        dtype=parse_dtype(dtype),
        devices=devices,
        order=order,
        sweep=True,
    )
    return run(job, strict)


def every_device(device: str, framework: str) -> tuple[str, ...]:
    count = len(jax.local_devices(backend=jax_device(device).platform))
    several = device == "gpu" or (device == "cpu" and not framework.startswith(("torch", "numpy", "tensorflow")))
    return tuple(device_name(device, i) for i in range(count)) if several else (device,)


def arity_of(reference: Reference) -> int:
    """How many numbers the op takes; 0 if it is not an elementwise function of numbers."""
    if reference.op:
        args = reference.op._declared.inputs.args.values()
        return len(args) if reference.elementwise and all(arg.floating for arg in args) else 0
    try:
        parameters = inspect.signature(reference.source).parameters.values()
        count = (
            sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
            or 1
        )
    except (TypeError, ValueError):
        count = 1
    plain, pair = Reference(reference.source, reference.params), [np.zeros(2)] * count
    mixes = any(name.startswith(("reduce", "cum", "dot", "sort", "rev", "arg")) for name in plain.primitives(pair))
    return count if [y.shape for y in plain.outputs(pair)] == [(2,)] and not mixes else 0


def run(
    job: Job,
    strict: bool = False,
    announce: Callable[[str, str, str], None] = lambda *where: None,
    span: range | None = None,
) -> Sweep:
    """`span` restricts the sweep to an aligned power of two of the patterns."""
    arity, bits = arity_of(job.truth), 8 * np.dtype(job.dtype).itemsize
    if not arity:
        raise UsageError(
            f"{job.truth.name} is not an elementwise function of numbers, so it cannot be swept. Use verify."
        )
    if bits * arity > 32:
        raise UsageError(
            f"{job.truth.name} has 2^{bits * arity} inputs in {job.dtype}, and a sweep takes at most 2^32: "
            "a unary op in float32, or a unary or binary op in float16 or bfloat16."
        )
    span, quantity = span or range(2 ** (bits * arity)), ["value"]

    def stopped(verdict: str, **details: Any) -> Sweep:
        return Sweep(
            0, None, None, Report([job.result("sweep", quantity[-1], job.devices[0], verdict, **details)], strict)
        )

    def heard(case: str, running: str, device: str) -> None:
        quantity[-1] = running
        announce(case, running, device)

    try:
        passes, tables = _first_pass(job, arity, span, heard)
    except UsageError:
        raise
    except Unsupported as error:
        return stopped("unsupported", message=str(error))
    except Misshapen as error:
        return stopped("fail", kind=error.args[0], message=error.args[1])
    except Exception as error:
        return stopped("error", kind="raised", message=describe(error), reproduce=reproducer(job, "sweep"))
    with np.errstate(all="ignore"):
        return _conclude(job, passes, tables, strict)


def _first_pass(
    job: Job, arity: int, span: range, announce: Callable[[str, str, str], None]
) -> tuple[Passes, np.ndarray]:
    """JAX cannot see what other frameworks and processes hold, so a device may turn out to need smaller chunks."""
    try:
        passes = Passes(job, arity, span, announce)
        return passes, passes.table()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    passes = Passes(job, arity, span, announce, split=32)
    return passes, passes.table()


def _conclude(job: Job, passes: Passes, tables: np.ndarray, strict: bool) -> Sweep:
    value, grad = Confirmer(job, passes, "value"), Confirmer(job, passes, "grad")
    confirmers, latest, unjudged = [value, *[grad] * (len(tables) - 1)], tables, {"value": 0, "grad": 0}
    for remaining in reversed(range(_MOST_PASSES)):
        ceilings = np.zeros((1 + passes.kernel.arity, tables.shape[-1]), "uint64")
        for position, (confirmer, table) in enumerate(zip(confirmers, latest, strict=True)):
            rows = confirmer.suspects(table, position)
            if confirmer.found["verdict"] != "fail":
                ceilings[position, rows] = table[SCORE, rows]
                unjudged[confirmer.quantity] += (
                    0 if remaining else int((counts_of(table)["suspect"][rows] - 1).sum(dtype=int))
                )
        if not remaining or not ceilings.any():
            break
        latest = passes.table(ceilings)
    errors: dict[str, Errors] = {"value": value.errors(tables[:1], 0)}
    if len(tables) > 1:
        errors["grad"] = grad.errors(tables[1:], 1)
    results: list[Result] = []
    for confirmer, own in zip((value, grad), (tables[:1], tables[1:])[: len(errors)], strict=False):
        found, measured = confirmer.found, errors[confirmer.quantity]
        suspects = sum(int(counts_of(table)["suspect"].sum(dtype=int)) for table in own)
        found |= {
            "elements": len(passes.span) * len(own),
            "unjudged": unjudged[confirmer.quantity],
            "max_ulp": min(measured.max_ulp, 1e300),
        }
        found |= {
            "wrong": suspects * (found["verdict"] == "fail"),
            "evidence": (*found.get("evidence", ()), f"Swept: {measured}"),
        }
        found["reproduce"] = reproducer(job, "sweep") if found["verdict"] != "pass" else ""
        results.append(job.result("sweep", confirmer.quantity, job.devices[0], **found))
    if job.order and passes.no_gradient:
        results.append(job.result("", "grad", job.devices[0], "unsupported", message=passes.no_gradient))
    return Sweep(len(passes.span), errors["value"], errors.get("grad"), Report(results, strict))
