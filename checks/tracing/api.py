"""`locate` and `assert_devices_agree`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from checks.api import demand, several
from checks.devices import parse_device
from checks.dtypes import is_floating, parse_precision
from checks.errors import Unsupported, UsageError, describe
from checks.functions import wrap
from checks.functions.base import Arrays, Function
from checks.judge import assertions
from checks.judge.evidence import number
from checks.report import Report
from checks.result import Result
from checks.subjects import adapter
from checks.tracing import births, noise, parting
from checks.tracing.origin import Origin
from refops._oracle import widen

_FUSED = "It appears only when the program is compiled as a whole; one operation at a time, {}."


def _devices(function: Function, given: Any, counts: Sequence[int]) -> list[str]:
    devices = list(dict.fromkeys(map(parse_device, several(given, "devices"))))
    if len(devices) not in counts:
        raise UsageError(f'`devices` must name two different devices, such as ("cpu", "gpu"), not {given!r}.')
    for device in devices:
        adapter(function.framework)(print, device)  # raises if it is missing
    return sorted(devices)


def locate(fn: Callable[..., Any], *args: Any, devices: Any = None, precision: str | None = None) -> Origin | None:
    """Find the operation that makes a NaN or infinity which reaches the output of `fn(*args)`. None if there is none.

    For a JAX gradient, pass `jax.grad(loss)`. For PyTorch, the backward pass is searched too if an argument or a
    parameter requires a gradient. With two `devices`, the first operation at which they part by more than rounding
    comes first; `precision` declares reduced precision that is meant.
    """
    function = wrap(fn, args)
    places = [function.device] if devices is None else _devices(function, devices, (1, 2))
    seed = 0 if function.wants_gradients() else None
    try:
        runs = [function.run(device, seed) for device in places]
    except Unsupported:
        seed, runs = None, [function.run(device, None) for device in places]
    if len(places) == 2 and any(
        r.verdict == "fail" for r in _compared(function, places, runs, seed, parse_precision(precision))
    ):
        return _where_they_part(function, places, seed, parse_precision(precision))
    return where_born(function, places[-1], seed, [*runs[-1][0], *runs[-1][1]])


def where_born(function: Function, device: str, seed: int | None, outputs: Arrays) -> Origin | None:
    with np.errstate(all="ignore"):
        origin = births.find(function.record(device, seed), function.definition)
    if origin is None and not all(np.isfinite(y).all() for y in outputs if is_floating(y)):
        return Origin("fusion", *function.definition, "forward", (), _FUSED.format("every result is finite"))
    return origin


def _where_they_part(function: Function, devices: Sequence[str], seed: int | None, precision: str | None) -> Origin:
    fused = Origin("fusion", *function.definition, "forward", (), _FUSED.format("the devices agree"))
    return parting.find(function, devices, seed, precision) or fused


def assert_devices_agree(
    fn: Callable[..., Any], *args: Any, devices: Any = ("cpu", "gpu"), precision: str | None = None
) -> Report:
    """Raise AssertionError if the values or gradients of `fn(*args)` differ between two devices by more than rounding.

    `fn` is a JAX function, or a PyTorch function or module; arguments and parameters are copied to each device. The
    failure names the first operation that differs. `precision` declares reduced precision that is meant.
    """
    __tracebackhide__ = True
    function, precision = wrap(fn, args), parse_precision(precision)
    function.require_arrays()
    places = _devices(function, devices, (2,))
    seed: int | None = 0
    result = _result_maker(function, places)
    results, runs = [], []
    for device in places:
        try:
            runs.append(function.run(device, seed))
        except Unsupported as error:
            results, seed = [result(quantity="grad", verdict="unsupported", message=str(error).splitlines()[0])], None
            runs = [function.run(one, None) for one in places]
            break
        except UsageError:
            raise
        except Exception as error:
            raise AssertionError(f"{function.name} raised on {device}: {describe(error)}") from error
    results += _compared(function, places, runs, seed, precision)
    if not any(r.elements or r.verdict == "fail" for r in results):
        raise UsageError(f"{function.name} returned no array, so there is nothing to compare.")
    report = Report(results)
    if report.failures:
        first = report.failures[0]
        origin = _where_they_part(function, places, seed if first.quantity == "grad" else None, precision)
        raise AssertionError(f"{report}\nThey first part at {origin}")
    return demand(report)


def _result_maker(function: Function, devices: Sequence[str]) -> Callable[..., Result]:
    dtype = function.arrays[0].dtype.name if function.arrays else ""
    return functools.partial(
        Result, op=function.name, subject=function.framework, device=" vs ".join(devices), dtype=dtype, case="given"
    )


def _compared(
    function: Function,
    devices: Sequence[str],
    runs: Sequence[tuple[Arrays, Arrays]],
    seed: int | None,
    precision: str | None,
) -> Iterator[Result]:
    result = _result_maker(function, devices)
    first, second = ([*outputs, *gradients] for outputs, gradients in runs)
    if problem := assertions.wrong_shape(second, first) or assertions.wrong_dtype(second, [[y.dtype] for y in first]):
        yield result(quantity="value", verdict="fail", kind="devices", message=f"On {devices[1]}: {problem}")
        return
    spreads = noise.Spreads(["output"], [first])

    def distances() -> list[np.ndarray]:
        return [
            noise.apart(a, b, noise.tolerance(a, s, precision))
            for a, b, s in zip(first, second, spreads.of[0], strict=True)
        ]

    if assertions.devices_differ(distances()):  # the wobble is paid for only if it is needed
        noise.measure(function, devices[0], seed, precision, spreads)
    names = [*(f"output {i}" if len(runs[0][0]) > 1 else "" for i in range(len(runs[0][0]))), *function.names]
    for i, (a, b, gaps) in enumerate(zip(first, second, distances(), strict=True)):
        allowed, size = noise.tolerance(a, spreads.of[0][i], precision), np.abs(widen(a) * 1.0)
        swamped = int(np.count_nonzero((allowed > size.max(where=np.isfinite(size), initial=1) / 2) & (gaps > 0)))
        found = {
            "quantity": "value" if i < len(runs[0][0]) else "grad",
            "argument": names[i],
            "elements": a.size,
            "unjudged": swamped,
        }
        if not assertions.devices_differ([gaps]):
            unjudged = {
                "verdict": "note",
                "kind": "swamped",
                "message": "Rounding alone can move it by as much as its size.",
            }
            yield result(**found, **unjudged if swamped == a.size > 0 else {"verdict": "pass"})
            continue
        place = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
        shown = "   ".join(
            f"{device} {number(widen(y)[place], y.dtype)}" for device, y in zip(devices, (a, b), strict=True)
        )
        message = "The devices differ by more than rounding."
        yield result(
            **found,
            verdict="fail",
            kind="devices",
            message=message,
            wrong=int((gaps > 1).sum()),
            evidence=(f"at {list(place)}   {shown}",),
        )
