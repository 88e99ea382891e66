"""The gradients of Python floats among the arguments. JAX takes these, though most are settings such as an eps."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from checks.core.formats import Format
from checks.core.result import Observation
from checks.core.words import Kind, Law, Quantity, Verdict
from checks.differences.orders import Maps
from checks.differences.runs import case_for
from checks.frameworks.model import Model
from checks.laws.findings import Found, broken
from checks.laws.trial import MOST_APART


def _having_gradients(model: Model, names: Sequence[str], seed: int) -> list[str]:
    """Those of these floats for which the function gives a finite gradient that is not zero."""
    with contextlib.suppress(Exception):  # it reads one while it is traced, or a rule takes one for a constant
        own = model.of_floats(names)
        arrays = own.given_arrays()
        gradients = own.run(case_for(arrays, own.outputs(arrays), seed), Quantity.GRAD).derivatives
        return [name for name, g in zip(names, gradients, strict=True) if g and np.isfinite(g)]
    if not 1 < len(names) <= MOST_APART:
        return []
    return [name for one in names for name in _having_gradients(model, [one], seed)]


def results(model: Model, names: Sequence[str], declared: Format | None, seed: int) -> Iterator[Found]:
    """A pass names the floats that it has judged. The others are constants."""
    if not (names := names and _having_gradients(model, names, seed)):
        return
    maps = Maps(model.of_floats(names), declared=declared)
    checker = maps.checker(maps.given, seed)
    seen = checker.reverse_mode(checker.point.gradient(checker.point.x))
    if seen.kind is Kind.INACCURATE:
        yield Found(
            Law.WANTED, Quantity.GRAD, broken(Law.WANTED, f"{seen.argument} is a Python float. {seen.message}", seen)
        )
    elif not seen.verdict.is_fault and seen.kind is not Kind.SWAMPED:
        yield Found(Law.WANTED, Quantity.GRAD, Observation(Verdict.PASS, gradients=tuple(names)))
