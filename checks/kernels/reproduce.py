"""The command or call that reruns one case, and the results that carry it."""

import dataclasses
import functools
import inspect
import json
import math
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.result import WHILE_TUNING, Observation, Result
from checks.core.words import Effort, Quantity, Verdict
from checks.kernels.job import OWN, Job
from checks.kernels.loading import address_of
from checks.truth.reference import op_of
from refops.toolkit import declaration_of, widen

_PRINTED = 32  # examples up to this size are written out


def reported(job: Job, case: str, quantity: Quantity, device: str, seen: Observation) -> Result:
    """A note fails only a strict run, so its line asks for one."""
    if seen.verdict in (Verdict.PASS, Verdict.UNSUPPORTED):
        return job.topic.result(case, quantity, device, seen)
    return job.topic.result(case, quantity, device, seen, reproducer(job, case, seen.verdict is Verdict.NOTE))


def with_configs(job: Job, result: Result, configs: Mapping[str, str]) -> Result:
    """It names the configurations of its tuned kernels, and its line pins them."""
    if not configs:
        return result
    pins = None if result.symptom == WHILE_TUNING else configs  # with a pin there would be no tuning
    line = result.reproduce and reproducer(job, result.case, result.verdict == Verdict.NOTE, pins)
    return dataclasses.replace(result, configs=dict(configs), reproduce=line)


def reproducer(job: Job, case: str, strict: bool = False, configs: Any = None) -> str:
    """`configs` takes the place of the job's."""
    configs = configs or job.configs
    if job.opening and job.opening[0] == "python":
        return _further_command(job, case, strict, configs)
    if job.kernel is None:
        subject: str | None = job.framework
    else:
        subject = job.kernel if isinstance(job.kernel, str) else address_of(job.kernel)
    has_more = job.kwargs or job.opening or (job.binding and job.binding.call.canonical)
    if subject is None or job.examples or not job.truth.op or has_more:
        return _call(job, case, strict, configs)
    return _command(job, subject, case, strict, configs)


def _devices(job: Job) -> tuple[str, ...]:
    """A sweep that is given a kind of device spreads over all of that kind."""
    return job.devices[:1] if job.sweep else job.devices


def _command(job: Job, subject: str, case: str, strict: bool, configs: Any) -> str:
    params = ", ".join(f"{name}={_literal(value, 'inf')}" for name, value in job.truth.params.items())
    if not params and job.kernel is None and job.truth.op and declaration_of(job.truth.op).variants[0]:
        params = "{}"  # or the command would take the op's most usual parameters
    flags = {
        "subject": subject if subject != OWN else None,
        "framework": job.framework if job.kernel is not None else None,
        "op": job.truth.name,
        "params": params or None,
        "device": ",".join(_devices(job)),
        "dtype": job.dtype,
        "shapes": None if job.shapes is None else json.dumps(_plain(job.shapes)),
    }
    return _with_flags(["python", "-m", "checks.run"], flags, job, case, strict, configs)


def _further_command(job: Job, case: str, strict: bool, configs: Any) -> str:
    """Its opening names the files or functions."""
    flags = {"device": ",".join(job.devices), "dtype": job.dtype}
    if not job.is_a_solution:
        flags["shapes"] = None if job.shapes is None else json.dumps(_plain(job.shapes))
    return _with_flags(job.opening, flags, job, case, strict, configs)


def _with_flags(
    opening: Sequence[str], flags: Mapping[str, Any], job: Job, case: str, strict: bool, configs: Any
) -> str:
    flags = {
        **flags,
        "writes": ",".join(map(str, job.writes)) or None,
        "sizes": None if job.sizes is None else _sizes(job.sizes),
        "precision": job.precision and job.precision.name,
        "order": None if job.order == 1 else job.order,
        "seed": job.seed or None,
        "effort": None if job.effort is Effort.DEFAULT else job.effort.value,
        "configs": json.dumps(configs) if isinstance(configs, Mapping) else configs,
        "case": None if job.sweep else case or None,
    }
    words = [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]
    switches = [f"--{name}" for name, is_on in (("sweep", job.sweep), ("strict", strict)) if is_on]
    return shlex.join([*opening, *words, *switches])


def _sizes(sizes: Mapping[str, Any]) -> str:
    listed = [
        f"{name!r}: {own!r}" if isinstance(own, range) else _literal({name: own})[1:-1] for name, own in sizes.items()
    ]
    return "{" + ", ".join(listed) + "}"


def _call(job: Job, case: str, strict: bool, configs: Any) -> str:
    devices = _devices(job)
    keywords: dict[str, Any] = {"framework": job.framework, "device": devices[0] if len(devices) == 1 else devices}
    keywords |= {"dtype": job.dtype} if job.sweep else {"dtypes": job.dtype and [job.dtype]}
    keywords |= {
        "params": job.truth.params or None,
        "writes": list(job.writes) or None,
        "shapes": job.shapes,
        "precision": job.precision and (job.precision.stated_error or job.precision.name),
        "order": None if job.order == 1 else job.order,
        "seed": job.seed or None,
        "effort": None if job.effort is Effort.DEFAULT else job.effort.value,
        "configs": configs,
        "cases": None if job.sweep else [case],
        "strict": strict or None,
    }
    given = [f"{name}={_literal(value)}" for name, value in keywords.items() if value is not None]
    if job.sizes is not None:
        given.append(f"sizes={_sizes(job.sizes)}")
    if job.kwargs:
        is_plain = not job.chosen and all(isinstance(x, int | float | str) for x in jax.tree.leaves(job.kwargs))
        given.append(f"kwargs={_literal(job.kwargs) if is_plain else 'kwargs'}")
    if job.binding and job.binding.call.canonical:
        given.append(f"canonical={_name(job.binding.call.canonical, 'canonical')}")
    kernel, reference, *more = job.opening or names_in_the_caller(job)
    arguments = ", ".join([kernel, reference, *_examples(job), *given, *more])
    return f"checks.{'sweep' if job.sweep else 'assert_matches'}({arguments})"


def names_in_the_caller(job: Job) -> list[str]:
    op = op_of(job.reference)
    return [_name(job.kernel, "kernel"), f"refops.{op.name}" if op else _name(job.reference, "reference")]


def _examples(job: Job) -> list[str]:
    sizes = [x.size for x in job.examples]
    is_plain = job.binding is None or (job.binding.is_plain and not job.binding.layouts and job.truth.is_traced)
    if sizes and (job.wanted or not is_plain or not all(sizes) or sum(sizes) > _PRINTED):
        return ["*examples"]
    return [f"np.array({_literal(_shortest(x))}, {x.dtype.name!r})" for x in job.examples]


def _shortest(x: np.ndarray) -> Any:
    """Its numbers, with no more digits than it takes to get them back."""
    return x.astype(str).astype(float).tolist() if x.dtype == np.float32 else widen(x).tolist()


def _plain(value: Any) -> Any:
    """Without NumPy's or any other library's own types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return tuple(map(_plain, value)) if isinstance(value, tuple | range) else value


def _literal(value: Any, infinity: str = "float('inf')") -> str:
    """Python source for a value. Unlike `repr`, it needs no name to be defined."""
    value, inner = _plain(value), functools.partial(_literal, infinity=infinity)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {inner(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(inner, value))}]"
    if isinstance(value, tuple):
        return f"({inner(value[0])},)" if len(value) == 1 else f"({', '.join(map(inner, value))})"
    if isinstance(value, complex):
        return f"complex({inner(value.real)}, {inner(value.imag)})"
    if isinstance(value, float) and math.isnan(value):
        return "float('nan')"
    if isinstance(value, float) and math.isinf(value):
        return infinity if value > 0 else f"-{infinity}"
    return repr(value)


def _name(function: Any, otherwise: str) -> str:
    """A name by which one of the callers knows the function."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    package = module.partition(".")[0]
    if name.isidentifier() and _a_caller_has(name, function):
        return name
    if getattr(sys.modules.get(module), name, None) is function and _a_caller_has(package, sys.modules.get(package)):
        return f"{module}.{name}"
    return otherwise


def _a_caller_has(name: str, thing: Any) -> bool:
    frame = inspect.currentframe()
    while frame:
        is_ours = frame.f_globals.get("__name__", "").startswith("checks.")
        if not is_ours and frame.f_locals.get(name, frame.f_globals.get(name)) is thing:
            return True
        frame = frame.f_back
    return False
