"""Tells which way each input takes through a function. Thresholds, zeros and poles lie where the way changes."""

import math

import numpy as np

from checks.balls.arrays import Balls
from checks.frameworks.backend import Backend
from checks.program.step import Step, StepKind, Tag
from checks.truth.in_balls import InBalls

_MIXING = np.uint64(0x9E3779B97F4A7C15)  # odd, and with no pattern in its bits


class Ways(InBalls):
    """For each sample, a hash of what its comparisons and jumps gave, and of the signs of its sums of two numbers."""

    def __init__(self, count: int, backend: Backend, eps: float) -> None:
        super().__init__(count, backend, eps)
        self.hashes = np.zeros(count, "uint64")

    def step(self, step: Step, inputs: list[Balls]) -> list[Balls]:
        results = super().step(step, inputs)
        is_a_difference = step.size == 1 and bool(step.tags & {Tag.ADDS, Tag.SUBTRACTS})
        if step.kind in (StepKind.COMPARISON, StepKind.JUMP) or is_a_difference:
            for y in results:
                self.note(np.sign(y.near.real) if is_a_difference else y.near)
        return results

    def note(self, numbers: np.ndarray) -> None:
        if isinstance(numbers, np.ndarray):  # and no random key
            rows = np.nan_to_num(numbers.real.astype(float), nan=math.pi).reshape(len(numbers), -1) + 0.0
            digest = (rows * np.sqrt(np.arange(2, rows.shape[1] + 2))).sum(1).view("uint64")
            self.hashes[self.samples] = (self.hashes[self.samples] + (digest ^ digest >> np.uint64(32))) * _MIXING
