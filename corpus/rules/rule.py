"""The record of one faulty rule, and what the proofs of both frameworks share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

LAWS = ("batching", "wanted", "modes", "linearity", "staging", "capture", "sharding")


@dataclasses.dataclass(frozen=True)
class Rule:
    """A function with one faulty rule, and its twin with that rule mended.

    `examples(device)` gives the arguments. `proof(function, args)` says whether the function obeys the law.
    """

    name: str
    law: str
    framework: str
    mechanism: str
    faulty: Callable[..., Any]
    sound: Callable[..., Any]
    examples: Callable[[str], tuple]
    proof: Callable[[Callable[..., Any], tuple], bool]
    order: int = 1
    needs_a_gpu: bool = False

    def check(self, function: Callable[..., Any], device: str = "cpu") -> Any:
        """The answer of refops on `function`, which is usually `self.faulty` or `self.sound`."""
        import checks

        return checks.assert_gradients(function, *self.examples(device), order=self.order)


def planter(law, framework, **shared):
    """A decorator that replaces `build(fault)`, which returns a function, by the Rule of that name."""

    def planted(mechanism, examples, proof, **fields):
        def rule(build):
            name = f"{framework}_{build.__name__}"
            return Rule(name, law, framework, mechanism, build(True), build(False), examples, proof, **shared, **fields)

        return rule

    return planted


def numbers(shape, seed):
    """Normal random numbers in float32."""
    return np.asarray(np.random.default_rng(seed).normal(size=shape), np.float32)


def agree(actual, expected):
    """Whether two lists of arrays are the same to a thousandth of each array's largest number."""
    pairs = [(np.asarray(a), np.asarray(e)) for a, e in zip(actual, expected, strict=True)]
    return all(a.shape == e.shape and np.abs(a - e).max() <= 1e-3 * np.abs(e).max() for a, e in pairs)


def without_raising(proof, error):
    """The proof for a fault that crashes: `error` counts as a breach of the law."""

    @functools.wraps(proof)
    def guarded(function, args):
        try:
            return proof(function, args)
        except error:
            return False

    return guarded
