"""The wobble as a JAX computation, one draw at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from checks.dtypes import is_floating
from checks.truth.primitives import bind
from checks.truth.walker import Step
from checks.truth.wobble import Draws, Wobbler


class DeviceWobbler(Wobbler):
    """Loops and branches count as single roundings here, because their length is not known while tracing."""

    xp = jnp

    def __init__(self, eps: float, key: Array) -> None:
        super().__init__(eps, saturate=True, draws=1)
        self._key = key

    def apply(self, step: Step, inputs: list[Draws]) -> Sequence[Draws]:
        return self.primitive(step, inputs)

    def evaluate(self, step: Step, stacks: Sequence[Any]) -> list[Any]:
        typed = [jnp.asarray(x, v.aval.dtype) for x, v in zip(stacks, step.eqn.invars, strict=True)]
        axes = [0 if len(x) > 1 else None for x in typed]
        if 0 not in axes:
            return [y[None] for y in bind(step, [x[0] for x in typed])]
        operands = [x[0] if axis is None else x for x, axis in zip(typed, axes, strict=True)]
        return jax.vmap(functools.partial(bind, step), [axes])(operands)

    def nudge(self, stack: Any, eps: float) -> Any:
        if not eps or not is_floating(stack):
            return stack
        if jnp.iscomplexobj(stack):
            return lax.complex(self.nudge(stack.real, eps), self.nudge(stack.imag, eps))
        self._key, key = jax.random.split(self._key)
        noise = jax.random.uniform(key, stack.shape[1:], "float32", -1, 1).astype(float)
        return jnp.stack([stack[0].astype(float), stack[-1].astype(float) * (1 + eps * noise)])
