"""The laws of staging, capture and sharding: a function is the same wherever, and however late, its steps are run."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from checks.core.case import Case, Operands
from checks.core.errors import Unsupported
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation
from checks.frameworks.transforms import Pending
from checks.laws.trial import Claim, Trial, Way

_TURNS = 2  # of a loop. What the first one keeps for its backward pass must outlast the second.


def _run_otherwise(trial: Trial, how: str, run: Pending | None, case: Case, quantity: Quantity) -> Iterator[Way]:
    if run:
        yield Way(how, quantity, run, trial.claims_for(case, quantity, trial.differentiated))


def _in_a_loop(trial: Trial) -> Way:
    quantity, moved, cases = trial.quantity, trial.differentiated, trial.cases[:_TURNS]

    def stacked(*groups: Sequence[Any]) -> list[Any]:
        return [None if own[0] is None else np.stack(own) for own in zip(*groups, strict=True)]

    def claims(found: Evaluation) -> Iterator[Claim]:
        for turn, case in enumerate(cases):
            values, derivatives = ([np.asarray(y[turn]) for y in group] for group in found)
            yield Claim(case, values, trial.placed(derivatives, quantity, moved))

    operands = Operands(*map(stacked, *(case.operands(quantity) for case in cases)))
    compute = trial.computing(trial.transforms.scan(trial.transforms.flat), quantity, moved)
    return Way(f"In a scan of {_TURNS} turns", quantity, trial.transforms.prepared(compute, operands), claims)


def _under_checkpoint(trial: Trial) -> Way:
    """Plain code that has a state of its own does not claim this. A hand-written rule, which others use, does."""
    flat, operands = trial.transforms.checkpoint(trial.transforms.flat), trial.case.operands(Quantity.GRAD)
    way = trial.way("Under checkpoint", flat, Quantity.GRAD, trial.differentiated, operands, trial.case)

    def run() -> Evaluation:
        if not trial.hand_written and not trial.transforms.is_pure(trial.case):
            raise Unsupported("it keeps a state or a generator of its own, so its gradient would be wrong there")
        return way.run()

    return dataclasses.replace(way, run=run)


def ways(trial: Trial) -> Iterator[Way]:
    transforms = trial.transforms
    transforms.require_staging()
    quantity = trial.quantity if trial.tries_every_way else Quantity.VALUE  # each step is compiled by itself
    compute = trial.computing(transforms.flat, quantity, trial.differentiated)
    run = transforms.without_jit(compute, trial.case.operands(quantity))
    yield from _run_otherwise(trial, "Without jit", run, trial.case, quantity)
    if trial.quantity is Quantity.GRAD:
        yield _under_checkpoint(trial)
    # A module has room for one set of stand-ins. And where there is a truth, the family "overlapped" is such a loop.
    if not trial.function.keeps_state or not (trial.function.call.slots or trial.has_a_truth):
        yield _in_a_loop(trial)


def ways_of_capture(trial: Trial) -> Iterator[Way]:
    first, second = trial.cases[:2]
    compute = trial.computing(trial.transforms.on_the_same_memory, trial.quantity, trial.differentiated)
    run = trial.transforms.replayed(compute, first.operands(trial.quantity), second.operands(trial.quantity))
    how = "In a CUDA graph that is replayed with other numbers in its buffers"
    yield from _run_otherwise(trial, how, run, second, trial.quantity)


def ways_of_sharding(trial: Trial) -> Iterator[Way]:
    compute = trial.computing(trial.transforms.flat, trial.quantity, trial.differentiated)
    run = trial.transforms.on_one_device(compute, trial.case.operands(trial.quantity))
    yield from _run_otherwise(trial, "On one device, without the mesh", run, trial.case, trial.quantity)
