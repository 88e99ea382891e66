"""Steps that only move or pick numbers. Each is run in float64 on labels, which are then exchanged for their balls."""

import itertools

import numpy as np

from checks.balls import arrays
from checks.balls.arrays import Balls, of_numbers, of_parts
from checks.balls.forms import Task
from checks.core.formats import is_floating, join

# Labels are whole multiples of this. No number that a step fills in by itself, such as a padding, is so small.
_UNIT = 2.0**-900


def moved(task: Task, inputs: list[Balls]) -> list[Balls]:
    """For a step that does not look at the numbers: a reshape, a gather, a `where`."""
    table: list[Balls] = []
    labelled, count = [], 0
    for x in inputs:
        labels = []
        for part in [] if x.balls is None else x.parts():
            labels.append(_UNIT * np.arange(count + 1, count + 1 + part.near.size).reshape(part.near.shape))
            table.append(part.map(np.ravel))
            count += part.near.size
        labelled.append(x.near if not labels else labels[0] if len(labels) == 1 else join(*labels))
    return _exchanged(task.in_float64(labelled), _joined(table))


def picked(task: Task, inputs: list[Balls]) -> list[Balls]:
    """For a step that looks only at their order: a maximum, a sort. The labels rise as the numbers do."""
    if any(x.is_complex for x in inputs):
        return moved(task, inputs)
    samples = max(len(x.near) for x in inputs)
    inputs = [x.map(lambda own: np.broadcast_to(own, (samples, *own.shape[1:]))) for x in inputs]
    floating = [x.map(lambda own: own.reshape(samples, own[:1].size)) for x in inputs if x.balls is not None]
    rows = Balls(*(np.concatenate(each, 1) for each in zip(*floating, strict=True)))
    is_special, labels, ties = arrays.is_special(rows), rows.near.copy(), np.zeros(rows.near.shape, bool)
    for sample, balls in enumerate(rows.balls):
        ordered = sorted(np.flatnonzero(~is_special[sample]), key=lambda i: balls[i].mid())  # noqa: B023
        labels[sample, ordered] = _UNIT * (sample * len(balls) + 1 + np.arange(len(ordered)))
        for before, i in itertools.pairwise(ordered):
            if balls[i].overlaps(balls[before]):
                labels[sample, i] = labels[sample, before]
                ties[sample, [before, i]] |= not (balls[i] is balls[before] or balls[i] == balls[before])
        rows.near[sample, : len(ordered)], balls[: len(ordered)] = rows.near[sample, ordered], balls[ordered]
        ties[sample, : len(ordered)], ties[sample, len(ordered) :] = ties[sample, ordered], False
    if ties.any():
        task.doubt(ties)
        task.give_up(ties & ~arrays.is_settled(rows))
    ends = np.cumsum([x.near.shape[1] for x in floating])
    pieces = iter(np.split(labels, ends[:-1], 1))
    labelled = [x.near if x.balls is None else next(pieces).reshape(x.near.shape) for x in inputs]
    return _exchanged(task.in_float64(labelled), rows.map(np.ravel))


def _joined(table: list[Balls]) -> Balls:
    return Balls(*map(np.concatenate, zip(*table, strict=True)))


def _exchanged(results: list[np.ndarray], table: Balls) -> list[Balls]:
    found = []
    for y in results:
        if not is_floating(y):
            found.append(Balls(y))
        else:
            found.append(
                of_parts([_looked_up(part, table) for part in ([y.real, y.imag] if y.dtype.kind == "c" else [y])])
            )
    return found


def _looked_up(labels: np.ndarray, table: Balls) -> Balls:
    """A label that has been negated stands for the negative of its number."""
    places = abs(labels) / _UNIT
    is_a_label = (places >= 1) & (places <= len(table.near))
    if not is_a_label.any():
        return of_numbers(labels)
    places = np.where(is_a_label, places - 1, 0).astype(int)
    near, balls = table.near[places], table.balls[places]
    if not is_a_label.all():
        near[~is_a_label], balls[~is_a_label] = of_numbers(labels[~is_a_label])
    if (is_negated := is_a_label & (labels < 0)).any():
        near[is_negated], balls[is_negated] = -near[is_negated], -balls[is_negated]
    return Balls(near, balls)
