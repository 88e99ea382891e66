"""The law of wanted gradients: a gradient is the same, whichever others are wanted and whichever outputs are used."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.case import Operands
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.laws.trial import MOST_APART, Claim, Trial, Way


def _patterns(trial: Trial) -> list[tuple[int, ...]]:
    """The caller's own, each array alone, and all but each."""
    every, alone = tuple(trial.differentiated), trial.groups(trial.differentiated)
    found = [tuple(trial.own_pattern), *alone]
    if trial.tries_every_way and not trial.has_a_truth:  # where there is one, the family "frozen" has these
        found += [tuple(i for i in every if i not in left_out) for left_out in alone]
    return [pattern for pattern in dict.fromkeys(found) if pattern and pattern != every]


def _gradients_of(trial: Trial, pattern: Sequence[int]) -> Way:
    how, case = f"With a gradient wanted only for {trial.listed(pattern)}", trial.case
    return trial.way(how, trial.transforms.flat, Quantity.GRAD, pattern, case.operands(Quantity.GRAD), case)


def _tangents_of(trial: Trial, pattern: Sequence[int]) -> Way:
    """The plain call gets zeros where this one gets no tangent."""
    case = trial.case
    own = [t if i in pattern else None for i, t in enumerate(case.tangents)]
    zeros = tuple(t if t is None or i in pattern else np.zeros_like(t) for i, t in enumerate(case.tangents))
    how, operands = f"With a tangent only for {trial.listed(pattern)}", Operands(case.arrays, (), own)
    return trial.way(how, trial.transforms.flat, Quantity.JVP, (), operands, dataclasses.replace(case, tangents=zeros))


def _using_one_output(trial: Trial, used: int) -> Way:
    """`used` counts the floating outputs. The plain call gets cotangents of zeros for the others."""
    case, moved = trial.case, trial.differentiated
    zeros = tuple(g if i == used else np.zeros_like(g) for i, g in enumerate(case.cotangents))

    def flat(*arrays: Any) -> list[Any]:
        return [list(filter(is_floating, trial.transforms.flat(*arrays)))[used]]

    def claims(found: Evaluation) -> list[Claim]:
        gradients = trial.placed(found.derivatives, Quantity.GRAD, moved)
        return [Claim(dataclasses.replace(case, cotangents=zeros), [], gradients)]

    operands = Operands(case.arrays, [case.cotangents[used]])
    run = trial.transforms.prepared(trial.computing(flat, Quantity.GRAD, moved), operands)
    return Way(f"With only output {used} used", Quantity.GRAD, run, claims)


def ways(trial: Trial) -> Iterator[Way]:
    if trial.has(Quantity.GRAD):
        yield from (_gradients_of(trial, pattern) for pattern in _patterns(trial))
        outputs = [y for y in trial.plain(trial.case, Quantity.GRAD).values if is_floating(y)]
        if len(outputs) == len(trial.case.cotangents) > 1:
            yield from (_using_one_output(trial, used) for used in range(min(len(outputs), MOST_APART)))
    is_worth_it = trial.tries_every_way or trial.quantity is Quantity.JVP
    if len(trial.differentiated) > 1 and is_worth_it and trial.has(Quantity.JVP):
        yield from (_tangents_of(trial, pattern) for pattern in trial.groups(trial.differentiated))
