"""Runs a marked trace as one compiled program, which hands out the operands of its markers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from checks.frameworks.jax.markers import Label, label_of
from checks.frameworks.jax.shards import meshes_in
from refops.toolkit import Equation, FlatJaxpr, Retracer

Tap = tuple[Label, Sequence[Any]]


class _Tapping(Retracer):
    """A marker's operands become results of the program. From inside a loop or a branch, a callback delivers them."""

    def __init__(self) -> None:
        super().__init__()
        self.labels: list[Label | None] = []  # None stands for a whole loop or branch
        self.operands: list[Sequence[Any]] = []
        self.delivered: dict[int, list[Tap]] = {}  # by the position of that None
        self._levels = 0

    def apply(self, equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        label = label_of(equation.eqn)
        label = label if label and label.is_at_a_port else None
        if label:  # XLA may else keep more precision, and the next layer would not get the numbers that are shown
            inputs = [jax.lax.optimization_barrier(inputs[0]), *inputs[1:]]
        if not self._levels and (label or equation.bodies):
            self.labels.append(label)
            self.operands.append(inputs if label else ())
        elif label:
            taps = self.delivered.setdefault(len(self.labels) - 1, [])
            jax.debug.callback(functools.partial(_deliver, taps, label), *inputs, ordered=True)
        self._levels += 1
        results = super().apply(equation, inputs)
        self._levels -= 1
        return results


def _deliver(taps: list[Tap], label: Label, *operands: Any) -> None:
    taps.append((label, jax.device_get(operands)))


def tapped(closed: Any, constants: Sequence[Any]) -> list[Tap]:
    """In the order in which the markers are reached. `constants` take the places of the trace's own."""
    if any(mesh.size > 1 for mesh in meshes_in(closed)):
        raise NotImplementedError("The layers of a program on a mesh cannot be tapped.")
    program, tapping = FlatJaxpr(closed, prune=False, takes_constants=True, barriers=True), _Tapping()

    def run(*constants: Any) -> list[Sequence[Any]]:
        program.run(constants, tapping)
        return tapping.operands

    results = jax.block_until_ready(jax.jit(run)(*constants))
    jax.effects_barrier()
    found: list[Tap] = []
    for position, (label, operands) in enumerate(zip(tapping.labels, results, strict=True)):
        found += [(label, operands)] if label else tapping.delivered.get(position, [])
    return found
