"""`verify` and `assert_matches`."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any

from checks.core.arguments import checked_order, checked_seed, deadline_after, parse_configs, parse_effort, several
from checks.core.case import parse_cases
from checks.core.devices import parse_device
from checks.core.errors import UsageError
from checks.core.formats import parse_dtype, parse_precision
from checks.core.result import FATAL, REMARK, Observation, Result, Topic
from checks.core.words import Quantity, Verdict
from checks.frameworks.jax.devices import start_jax_frugally
from checks.frameworks.registry import adapter, parse_framework
from checks.kernels.binding import Given
from checks.kernels.isolation import isolated
from checks.kernels.job import Job
from checks.kernels.progress import shown_as_found
from checks.kernels.reproduce import names_in_the_caller
from checks.kernels.request import Request, usual_device, usual_framework
from checks.kernels.selection import NO_SUCH_FAMILY
from checks.kernels.session import DeviceLost, Site
from checks.report.report import Report, any_abandoned, require_ok
from checks.truth.reading import as_an_op

_INTERRUPTED = "Interrupted, so the remaining cases were not run."


def verify(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *example_args: Any,
    framework: str | None = None,
    device: Any = None,
    dtypes: Any = None,
    params: Mapping[str, Any] | None = None,
    shapes: Any = None,
    skip: Iterable[str] = (),
    cases: Iterable[str] = (),
    order: int = 1,
    strict: bool = False,
    precision: str | float | None = None,
    seed: int = 0,
    effort: str = "default",
    kwargs: Mapping[str, Any] | None = None,
    writes: Any = (),
    sizes: Mapping[str, Any] | None = None,
    canonical: Callable[[Any], Any] | None = None,
    isolate: bool | float = False,
    budget: float | None = None,
    configs: Any = None,
) -> Report:
    """Check `fn` against `reference` on generated inputs, in value and gradient, and return a Report.

    Args:
      fn: the kernel, a function or a module. Without examples, it gets an array for each positional parameter.
      reference: a refops op, or any JAX or PyTorch function or module if `example_args` are given.
      example_args: the arguments of one call: arrays, plain values and pytrees of these. The arrays' sizes and values
        are varied. `arg` says more about an array, and `one_of` varies a plain value.
      framework: jax, jax.eager, torch, torch.compile, numpy, cupy or tensorflow. Default: the examples', else jax.
      device: cpu or gpu, or a list to compare. A GPU is also compared with the CPU if `fn` runs there.
        Default: where the examples are, else the CPU (the GPU for CuPy).
      dtypes: one or several. Default: the examples', else float32.
      params: the reference's keyword parameters, such as {"axis": -1}. They are not passed to `fn`.
      shapes: the only shapes to use: the first argument's, one per argument, or a list of such sets.
      skip: case families that the kernel does not claim, such as "empty" or "strided".
      cases: run only these families or named cases.
      order: 0 for values, 1 for first derivatives too, 2 for second derivatives too.
      strict: count notes as failures.
      precision: "tf32", "float16" or "bfloat16", if the kernel is meant to work below its dtype's precision.
        "fast_accum" if it is meant to sum float8 products in the tensor cores alone. A number is the relative
        error of a kernel that is approximate on purpose.
      seed: for the generated inputs.
      effort: "default" tries about ten shapes, and "quick" three. "thorough" runs every case by itself, at some thirty.
      kwargs: keyword arguments, for kernel and reference alike.
      writes: the arguments, by name or position, or "cotangent", that the kernel may overwrite. If it returns nothing,
        they are its outputs.
      sizes: the sizes that a dimension may take, such as {"K": (64, 128), "T": range(16, 8193, 16)}.
      canonical: applied to both results before they are compared and differentiated, as to fix signs.
      isolate: run in a worker process, where a crash or a hang is an error. A number is the seconds for one call.
      budget: seconds after which no further case is begun. The examples are always judged.

    After a KeyboardInterrupt, it returns the report so far, which is not ok.
    """
    deadline = deadline_after(budget)
    if not callable(fn):
        raise UsageError(
            f"The kernel must be a function, not {type(fn).__name__}. To judge a result, use assert_close."
        )
    if canonical is not None and not callable(canonical):
        raise UsageError(f"`canonical` must be a function of a result, not {type(canonical).__name__}.")
    start_jax_frugally()
    reference, params = as_an_op(reference, params)
    given = Given(args=example_args, kwargs=kwargs or {}, params=params or {}, canonical=canonical)
    framework = usual_framework(fn, given) if framework is None else parse_framework(framework)
    device = usual_device(fn, given, framework) if device is None else device
    job = Job(
        kernel=fn,
        reference=reference,
        framework=framework,
        devices=tuple(dict.fromkeys(map(parse_device, several(device, "device")))),
        shapes=shapes,
        only=parse_cases(cases),
        skip=parse_cases(skip, extra=["extreme"]),
        order=checked_order(order),
        precision=parse_precision(precision),
        seed=checked_seed(seed),
        effort=parse_effort(effort),
        deadline=deadline,
        writes=() if writes in (None, (), []) else tuple(several(writes, "writes")),
        sizes=sizes,
        configs=parse_configs(configs),
    )
    names = [] if dtypes is None else list(dict.fromkeys(map(parse_dtype, several(dtypes, "dtypes"))))
    request = Request(job, given, names)
    report = _collected(_in_a_worker(request, isolate) if isolate else request.results(Site()), strict)
    has_a_case = any(result.case or result.symptom not in (REMARK, NO_SUCH_FAMILY) for result in report.results)
    if report.complete and not has_a_case:
        raise UsageError("No case is left to run. Check `cases` and `skip`.")
    return report


def _collected(found: Generator[Result, None, None], strict: bool) -> Report:
    """Whatever ends the run, the findings before it are not lost."""
    results: list[Result] = []
    try:
        with contextlib.closing(found):
            for result in shown_as_found(found):
                results.append(result)
    except DeviceLost:
        return Report(results, strict, complete=False)
    except KeyboardInterrupt:
        like = results[0] if results else Topic("", "", "")
        stop = Topic(like.op, like.subject, like.dtype).result("", Quantity.VALUE, "", Observation.remark(_INTERRUPTED))
        return Report([*results, stop], strict, complete=False)
    except Exception as error:
        if any(result.symptom == FATAL for result in results):  # whatever touches that device now fails
            return Report(results, strict, complete=False)
        if any(result._is_fault for result in results):
            error.add_note(f"Until then:\n{Report(results, strict, complete=False)}")
        raise
    return Report(results, strict, complete=not any_abandoned(results))


def _in_a_worker(request: Request, isolate: Any) -> Generator[Result, None, None]:
    if not isinstance(isolate, int | float) or isolate < 0:
        raise UsageError(f"`isolate` is True, or the seconds that one call may take, not {isolate!r}.")
    job = dataclasses.replace(request.job, opening=(*names_in_the_caller(request.job), f"isolate={isolate}"))
    return isolated(dataclasses.replace(request, job=job), None if isolate is True else isolate)


def assert_matches(fn: Callable[..., Any], reference: Callable[..., Any], *example_args: Any, **options: Any) -> Report:
    """Like `verify`, but raises AssertionError unless the report is ok. It warns if the kernel gave no gradient."""
    __tracebackhide__ = True
    report = verify(fn, reference, *example_args, **options)
    if report.results and report.results[-1].message == _INTERRUPTED:  # a test run has to stop too
        raise KeyboardInterrupt(str(report))
    require_ok(report)
    gradients = [r for r in report.results if r.quantity == Quantity.GRAD]
    if gradients and all(r.verdict == Verdict.UNSUPPORTED for r in gradients):
        first = gradients[0]
        if adapter(first.subject).differentiable:
            remedy = "Pass order=0 if that is meant."
            warnings.warn(
                f"Only the values of {first.kernel or first.op} were checked: {first.message}\n{remedy}", stacklevel=2
            )
    return report
