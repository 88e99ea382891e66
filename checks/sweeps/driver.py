"""`sweep`: every bit pattern, screened on the device and confirmed on the host."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from checks.core.call import Call, Role, positional_parameters
from checks.core.case import Like
from checks.core.devices import device_name, parse_device
from checks.core.errors import Unsupported, UsageError, describe, is_out_of_memory
from checks.core.formats import parse_dtype, parse_precision
from checks.core.result import Observation
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.function import Function
from checks.frameworks.jax.devices import devices_of, jax_device, start_jax_frugally
from checks.frameworks.jax.function import JaxFunction
from checks.frameworks.jax.packed import ReusedFunction
from checks.frameworks.registry import adapter, parse_framework
from checks.judge.judgement import LARGEST_STORED
from checks.kernels.binding import Binding, names_of
from checks.kernels.job import Job
from checks.kernels.reproduce import reported
from checks.kernels.subject import Announce
from checks.report.report import Report
from checks.sweeps.confirm import Confirmer, total_of
from checks.sweeps.outcome import Errors, Sweep
from checks.sweeps.passes import NO_CEILING, Misshapen, Passes, TooCoarse
from checks.sweeps.screen import Line, counts_of
from checks.truth.boxes.elementwise import ElementwiseBox
from checks.truth.reading import reading_of
from checks.truth.reference import Reference, op_of

MOST_BITS = 32  # of all arguments together
_MOST_FOR_A_SLOW_TRUTH = 2**24  # inputs
_MOST_PASSES = 4  # each finds one more input in a row whose worst was excused; what is left counts as not judged
_PARTS_IF_CROWDED = 32  # times smaller chunks, for a second try after the device has run out of memory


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
    precision: str | None = None,
) -> Sweep:
    """Try `fn` on every bit pattern of a unary op, or on every pair of half-type numbers for a binary one.

    `dtype` is float32 or a narrower one. The device "gpu" spreads the work over all local GPUs, and "gpu:0" keeps
    to one. `order=0` leaves out the gradient. The other arguments are those of `verify`.
    """
    start_jax_frugally()
    if not callable(fn) or order not in (0, 1):
        raise UsageError("A sweep takes a function, and an order of 0 (values) or 1 (gradients too).")
    framework = parse_framework(framework)
    given = adapter(framework).device_kinds[0] if device is None else device
    job = Job(
        kernel=fn,
        reference=reference,
        framework=framework,
        params=params or {},
        dtype=parse_dtype(dtype),
        devices=_devices(given, adapter(framework)),
        order=order,
        precision=parse_precision(precision),
        sweep=True,
    )
    return run(_with_its_reading(job), strict)


def _devices(given: Any, framework: type[Function]) -> tuple[str, ...]:
    """A kind of device, without a number, stands for all of that kind."""
    device = parse_device(given)
    return every_device(device, framework) if str(given).isalpha() else (device,)


def _with_its_reading(job: Job) -> Job:
    """A built-in function does not say how many numbers it takes, so it is tried with one and with two."""
    if op_of(job.reference) or not callable(job.reference):
        return job
    *others, last = [_count_of(job.reference)] if _count_of(job.reference) else [1, 2]

    def bound(count: int) -> Job:
        call = Call.of_arrays(dict.fromkeys(names_of(job.reference, count), Role.DATA))
        likes = [Like((2,), np.dtype(job.dtype))] * count
        found = reading_of(
            job.reference, job.params, call, likes, job.devices[0], job.adapter.library == "PyTorch", True
        )
        return dataclasses.replace(job, binding=Binding(reference=found, call=call, examples=()))

    for count in others:
        with contextlib.suppress(UsageError):
            return bound(count)
    return bound(last)


def _count_of(function: Any) -> int:
    """Its required positional parameters; 0 if it does not say."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        return 0
    return sum(p.default is p.empty for p in positional_parameters(signature))


def every_device(kind: str, framework: type[Function]) -> tuple[str, ...]:
    """Only JAX can have several CPU devices."""
    jax_device(kind)  # says so, if there is none
    if kind == "cpu" and not issubclass(framework, JaxFunction):
        return (kind,)
    return tuple(device_name(kind, i) for i in range(len(devices_of(kind))))


def arity_of(reference: Reference) -> int:
    """How many numbers the reference takes; 0 if it is not an elementwise function of numbers."""
    if reference.op:
        args = reference.spec.arg_list
        return len(args) if reference.spec.elementwise and all(arg.floating for arg in args) else 0
    count = len(reference.call.arrays) if reference.call else _count_of(reference.source) or 1
    like = [Like((2,), np.dtype("float32"))] * count
    keeps_the_shape = [y.shape for y in reference.outputs(like)] == [like[0].shape]
    return count if keeps_the_shape and not reference.survey(like).mixes else 0


def run(job: Job, strict: bool = False, announce: Announce = lambda *where: None, span: range | None = None) -> Sweep:
    """`span` restricts the sweep to an aligned power of two of the patterns."""
    name, arity = job.truth.name, arity_of(job.truth)
    bits = 8 * np.dtype(job.dtype).itemsize * arity
    if not arity:
        raise UsageError(f"{name} is not an elementwise function of numbers, so it cannot be swept. Use verify.")
    if bits > MOST_BITS:
        raise UsageError(
            f"{name} has 2^{bits} inputs in {job.dtype}, and a sweep takes at most 2^{MOST_BITS}: "
            "a unary op in float32, or a unary or binary op in float16 or bfloat16. "
            "For more, use checks.digits, which searches for the worst input."
        )
    if isinstance(job.truth, ElementwiseBox) and len(span or range(2**bits)) > _MOST_FOR_A_SLOW_TRUTH:
        _require_a_quick_truth(job.truth, job.order)
    running = [Quantity.VALUE]

    def heard(case: str, quantity: Quantity, device: str) -> None:
        running[0] = quantity
        announce(case, quantity, device)

    try:
        with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
            functions = [stack.enter_context(_function(job, arity, device)) for device in job.devices]
            return _conclude(job, functions[0], *_first_pass(job, functions, span or range(2**bits), heard), strict)
    except UsageError:
        raise
    except Unsupported as error:
        seen = Observation.unsupported(str(error))
    except TooCoarse as error:  # that is one finding, and should not cause others
        return run(dataclasses.replace(job, precision=error.format), strict, announce, span)
    except Misshapen as error:
        seen = error.seen
    except Exception as error:
        seen = Observation(Verdict.ERROR, Kind.RAISED, describe(error), symptom=type(error).__name__)
    return Sweep(0, None, None, Report([reported(job, "sweep", running[0], job.devices[0], seen)], strict))


def _require_a_quick_truth(box: ElementwiseBox, order: int) -> None:
    if box.is_called_by_element:
        raise UsageError(
            f"{box.name} is called for one number at a time, so this sweep would take days. "
            "Sweep a unary op in float16 or bfloat16, or use checks.digits."
        )
    if order:
        raise UsageError(
            f"The derivative of {box.name} comes from differences, so this sweep would take hours. "
            "Pass order=0, or sweep a unary op in float16 or bfloat16."
        )


def _function(job: Job, arity: int, device: str) -> Function:
    call = Call.of_arrays(dict.fromkeys(job.truth.argument_names(arity), Role.DATA))
    return (ReusedFunction if job.adapter is JaxFunction else job.adapter)(job.callable(), call, device)


def _first_pass(job: Job, functions: Sequence[Function], span: range, announce: Announce) -> tuple[Passes, np.ndarray]:
    """JAX cannot see what other frameworks and processes hold, so a device may turn out to need smaller chunks."""
    try:
        passes = Passes(job, functions, span, announce, parts=1)
        return passes, passes.table()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    passes = Passes(job, functions, span, announce, _PARTS_IF_CROWDED)
    return passes, passes.table()


def _confirm(confirmers: Sequence[Confirmer], tables: np.ndarray, only: Mode | None = None) -> None:
    """There is a confirmer for each table. Further passes look behind the inputs that were excused."""
    for remaining in reversed(range(_MOST_PASSES)):
        ceilings = np.zeros((len(tables), tables.shape[-1]), "uint64")
        for output, (confirmer, table) in enumerate(zip(confirmers, tables, strict=True)):
            rows = confirmer.open_rows(table, output)
            ceilings[output, rows] = table[Line.SCORE, rows]
            if not remaining:
                confirmer.unjudged += int((counts_of(table)["suspect"][rows] - 1).sum(dtype=int))
        if not remaining or not ceilings.any():
            return
        tables = confirmers[0].passes.table(ceilings, only)


def _summary(confirmer: Confirmer, tables: np.ndarray, first: int) -> tuple[Errors, Observation]:
    errors = confirmer.errors(tables, first)
    seen = confirmer.seen
    return errors, seen.but(
        elements=len(confirmer.passes.span) * len(tables),
        wrong=total_of(tables, "suspect") if seen.verdict is Verdict.FAIL else 0,
        unjudged=confirmer.unjudged,
        max_ulp=min(errors.max_ulp, LARGEST_STORED),
        evidence=(*seen.evidence, f"Swept: {errors}"),
    )


def _other_modes(job: Job, passes: Passes) -> Iterator[Observation]:
    """The value in each mode is swept by itself only where it differs from the plain one."""
    for mode in Mode:
        rows = passes.rows_that_differ(mode)
        if rows.any():
            confirmer, tables = Confirmer(job, passes), passes.table(rows[None] * np.uint64(NO_CEILING), mode)
            _confirm([confirmer], tables, mode)
            if confirmer.seen.verdict is Verdict.FAIL:
                yield _summary(confirmer, tables, 0)[1].in_mode(mode)


def _conclude(job: Job, function: Function, passes: Passes, tables: np.ndarray, strict: bool) -> Sweep:
    value, grad = Confirmer(job, passes), Confirmer(job, passes)
    _confirm([value, *(grad for _ in tables[1:])], tables)
    value.judge_fair_samples(function, Quantity.VALUE)
    value_errors, plain = _summary(value, tables[:1], 0)
    others = [seen for seen in _other_modes(job, passes) if (seen.verdict, seen.kind) != (plain.verdict, plain.kind)]
    found = [(Quantity.VALUE, seen) for seen in (*passes.faults.values(), plain, *others)]
    grad_errors = None
    if len(tables) > 1:
        grad.judge_fair_samples(function, Quantity.GRAD)
        grad_errors, seen = _summary(grad, tables[1:], 1)
        found.append((Quantity.GRAD, seen))
    results = [reported(job, "sweep", quantity, job.devices[0], seen) for quantity, seen in found]
    if remark := value.remark or grad.remark:
        results.append(reported(job, "", Quantity.VALUE, job.devices[0], remark))
    if passes.no_gradient:
        results.append(reported(job, "", Quantity.GRAD, job.devices[0], Observation.unsupported(passes.no_gradient)))
    return Sweep(len(passes.span), value_errors, grad_errors, Report(results, strict))
