"""JAX's branches and loops for an interpreter whose samples each take their own way through them."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checks.program.step import BySample, Stack, Step, StepKind, Tag, Value


def _kept_or_new(stacks: Sequence[Stack], xp: Any) -> list[Stack]:
    goes_on, new, old = stacks
    return [np.where(goes_on.reshape(*goes_on.shape, *[1] * (new.ndim - goes_on.ndim)), new, old)]


# Under `vmap`, a loop runs until all elements are done, and those that are done keep their state.
_KEPT_OR_NEW = Step("while", StepKind.EXACT, _kept_or_new, tags=frozenset([Tag.SELECTS]))


def branch(recorder: Any, interpreter: BySample[Value], equation: Any, inputs: list[Value]) -> list[Value]:
    choices, results = interpreter.read_each(inputs[0]), None
    for choice in np.unique(choices):
        run = functools.partial(equation.bodies[int(choice)].run, interpreter=recorder)
        results = interpreter.among(choices == choice, run, inputs[1:], results)
    return results or []


def loop(recorder: Any, interpreter: BySample[Value], equation: Any, inputs: list[Value]) -> list[Value]:
    (test, body), first = equation.bodies, equation.eqn.params["cond_nconsts"]
    second = first + equation.eqn.params["body_nconsts"]
    state, is_batched = inputs[second:], equation.eqn.params["cond_jaxpr"].out_avals[0].shape != ()

    def turn(given: list[Value]) -> list[Value]:
        goes_on, *operands = given
        new = body.run(operands, recorder)
        if not is_batched:
            return new
        pairs = zip(new, operands[second - first :], strict=True)
        return [interpreter.step(_KEPT_OR_NEW, [goes_on, *pair])[0] for pair in pairs]

    for number in itertools.count():
        (goes_on,) = test.run([*inputs[:first], *state], recorder)
        choices = interpreter.read_each(goes_on)
        chosen = interpreter.going_on(np.asarray(choices.reshape(len(choices), -1).any(1)), number)
        if not chosen.any():
            break
        state = interpreter.among(chosen, turn, [goes_on, *inputs[first:second], *state], state)
    return state
