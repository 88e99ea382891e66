"""The reference, and not the examples, decides which inputs count."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.domains import domains_of, has_structure, span_of
from checks.cases.suite import Suite
from checks.core.call import the_reference
from checks.core.case import EXAMPLE
from checks.core.domains import Domain, Structure
from checks.core.errors import OutsideDomain, UsageError
from checks.core.formats import FLOAT32, Format, is_floating
from checks.core.spec import Spec
from checks.frameworks.backend import HOST, Backend
from checks.judge import slices
from checks.judge.judgement import Judgement
from checks.judge.marks import Mark
from checks.program.step import StepKind, Tag
from checks.truth.expected import Expected
from checks.truth.variants import nan_as_the_least

_LEAST_STAND_IN = 1e9  # for an infinity. It is a power of ten, or the largest number of its format.
Domains = Mapping[int, Domain]


def _leaves_the_numbers(
    backend: Backend, largest: tuple[float, ...], arrays: Sequence[Any], truth: Sequence[Any]
) -> tuple[Any, Any]:
    xp, arrays, truth = backend.xp, list(filter(is_floating, arrays)), list(filter(is_floating, truth))
    are_finite = xp.asarray([xp.isfinite(x).all() for x in arrays]).all()
    has_infinity = xp.asarray([xp.isinf(x).any() for x in arrays]).any()
    has_nan = xp.asarray([xp.isnan(y).any() for y in truth]).any()
    overflows = xp.asarray([(abs(y) > own).any() for y, own in zip(truth, largest, strict=True)]).any()
    return are_finite & has_nan, overflows & ~has_infinity


def leaves_the_numbers(value: Expected) -> tuple[Any, Any]:
    """Whether finite arguments give NaN, and whether a result overflows though no argument is infinite."""
    largest = tuple(Format.of(y.dtype).largest for y in value.like if is_floating(y))
    return value.backend.run(_leaves_the_numbers, largest, value.case.arrays, value.truth)


def require_inside(value: Expected) -> None:
    """Raises OutsideDomain. An op says for itself where NaN is due."""
    if not value.spec.declared and (problem := value.once("outside", lambda: _why_outside(value))):
        raise OutsideDomain(f"{the_reference(value.reference.name)} {problem}")


def _why_outside(value: Expected) -> str:
    """A case in slices is known by its first."""
    part = value if value.backend is HOST else slices.first(value, even_of_a_mean=True)
    makes_nan, overflows = leaves_the_numbers(part)
    if makes_nan or _picks_by_nan(part):
        return "gives NaN for finite inputs."
    survey = value.survey  # in a long sum that overflows, the order of the steps decides between infinity and NaN
    may_explode = survey.scans or Tag.FACTORISES in survey.tags or StepKind.PRODUCT in survey.kinds
    if may_explode and value.case.name != EXAMPLE and not value.case.extreme and overflows:
        return "grows beyond what its dtype holds on these inputs."
    return ""


def _picks_by_nan(value: Expected) -> bool:
    """Whether a NaN that it has made itself decides the positions that it returns, in which no NaN can show."""
    if value.backend is not HOST or value.case.name == EXAMPLE or any(map(is_floating, value.like)):
        return False
    if not all(np.isfinite(x).all() for x in value.wide.arrays):
        return False
    return not all(map(np.array_equal, value.truth, value.as_variant(nan_as_the_least)))


def require_no_stand_in(found: Judgement) -> None:
    """Raises OutsideDomain where a kernel gives an infinity, and the reference a number such as -1e30 in its place."""
    if found.worst is not Mark.INFINITY or found.expected.spec.declared or found.expected.case.name == EXAMPLE:
        return
    index, place = found.worst_place()
    truth, like = found.summaries[index].truth, found.expected.like[index]
    size = float(abs(truth))
    if not _LEAST_STAND_IN <= size < math.inf or float(found.actual[index][place].real) != math.copysign(
        math.inf, truth.real
    ):
        return
    if size == Format.of(like.dtype).largest or math.isclose(
        size, 10.0 ** round(math.log10(size)), rel_tol=FLOAT32.eps
    ):
        name = the_reference(found.expected.reference.name)
        raise OutsideDomain(f"{name} gives {truth:.3g}, which stands for the kernel's infinity.")


def require_structures(spec: Spec, examples: Sequence[Any]) -> None:
    """Libraries read either triangle of a matrix that should be symmetric, so any other has no one true result."""
    for (position, name), x in zip(enumerate(spec.args), examples, strict=False):
        structure = spec.domains.get(position, Domain()).structure
        is_checked = structure and structure.is_square and isinstance(x, np.ndarray) and x.size
        if is_checked and x.ndim > 1 and x.shape[-1] > 1 and x.any() and not has_structure(x, Structure.SYMMETRIC):
            raise UsageError(f"The example for {name} must be a symmetric matrix. Pass one such as {name} @ {name}.mT.")


def within(suite: Suite, domains: Domains) -> Suite:
    spec = dataclasses.replace(suite.spec, domains={**suite.spec.domains, **domains})
    return dataclasses.replace(suite, maker=dataclasses.replace(suite.maker, spec=spec))


def widest_that_works(suite: Suite, works: Callable[[Suite], bool], or_the_span: bool) -> Domains | None:
    """For the arguments that need one, the widest domain that holds their example. None if no such domains help.

    With `or_the_span`, the last resort is an example's own least and largest value.
    """
    spec, candidates = suite.spec, {}
    for i, example in enumerate(suite.maker.examples):
        if i not in spec.stored and i not in spec.domains:
            usual = [domain for domain in domains_of(example) if _can_be_kept(suite, i, domain)]
            bounds = [domain for domain in usual if not domain.structure]
            candidates[i] = [*bounds, *(span_of(example) if or_the_span else []), *usual[len(bounds) :]]
    chosen = {i: own[-1] for i, own in candidates.items() if own}
    if not chosen or not works(within(suite, chosen)):
        return None
    for i in list(chosen):
        others = {j: domain for j, domain in chosen.items() if j != i}
        trials = [others, *(others | {i: domain} for domain in candidates[i][:-1])]
        chosen = next((trial for trial in trials if works(within(suite, trial))), chosen)
    return chosen


def _can_be_kept(suite: Suite, position: int, domain: Domain) -> bool:
    """A square matrix must stay square at other sizes."""
    dims = suite.spec.arg_list[position].dims.split()
    return not (domain.structure and domain.structure.is_square) or dims[-1] == dims[-2]
