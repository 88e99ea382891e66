"""`verify` and `assert_matches`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from checks.core.words import Quantity, Verdict
from checks.frameworks.registry import adapter
from checks.kernels.gate import prepare, unless_interrupted
from checks.report.report import Report, require_ok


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
      reference: a refops op. With `example_args`, also any JAX or PyTorch function or module, or a function of NumPy,
        SciPy or mpmath.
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
      configs: "all" runs every configuration of Triton's tuner, on the examples and on one ragged shape. A dict pins
        some, as {"my_kernel": "BLOCK=128"} does. Default: the tuner's choice on the examples, and one at other shapes.

    After a KeyboardInterrupt, it returns the report so far, which is not ok.
    """
    gate = prepare(
        reference,
        *example_args,
        memory=0,
        framework=framework,
        device=device,
        dtypes=dtypes,
        params=params,
        shapes=shapes,
        skip=skip,
        cases=cases,
        order=order,
        strict=strict,
        precision=precision,
        seed=seed,
        effort=effort,
        kwargs=kwargs,
        writes=writes,
        sizes=sizes,
        canonical=canonical,
        isolate=isolate,
        budget=budget,
        configs=configs,
    )
    with gate:
        return gate._report_on(fn)


def assert_matches(fn: Callable[..., Any], reference: Callable[..., Any], *example_args: Any, **options: Any) -> Report:
    """Like `verify`, but raises AssertionError unless the report is ok. It warns if the kernel gave no gradient."""
    __tracebackhide__ = True
    report = require_ok(unless_interrupted(verify(fn, reference, *example_args, **options)))
    gradients = [r for r in report.results if r.quantity == Quantity.GRAD]
    if gradients and all(r.verdict == Verdict.UNSUPPORTED for r in gradients):
        first = gradients[0]
        if adapter(first.subject).differentiable:
            remedy = "Pass order=0 if that is meant."
            warnings.warn(
                f"Only the values of {first.kernel or first.op} were checked: {first.message}\n{remedy}", stacklevel=2
            )
    return report
