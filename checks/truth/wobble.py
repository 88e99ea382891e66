"""Monte Carlo arithmetic: run a program with every input and every rounded result multiplied by 1 + eps · u."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from checks.dtypes import SINGLE_EPS, is_floating
from checks.truth.control import Interpreter
from checks.truth.primitives import is_key, on_host
from checks.truth.walker import Program, Step
from refops._numerics import SATURATING
from refops._oracle import widen

DRAWS = 8
_EXACT = {
    *("abs", "neg", "max", "min", "clamp", "select_n", "real", "imag", "conj", "complex", "iota", "sort", "top_k"),
    *("reduce_max", "reduce_min", "cummax", "cummin", "reduce_window_max", "reduce_window_min", "argmax", "argmin"),
    *("broadcast_in_dim", "reshape", "transpose", "squeeze", "rev", "concatenate", "stack", "unstack", "split", "tile"),
    *("slice", "dynamic_slice", "dynamic_update_slice", "pad", "gather", "scatter", "device_put", "name"),
}
_JUMPS = {"floor", "ceil", "round", "sign"}
_FROZEN = {*_JUMPS, "rem", "bitcast_convert_type", "nextafter"}  # a nudge must not carry these over a jump
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_SATURATING = {"logistic", "erfc"}
_SUMS = {"reduce_sum", "cumsum", "dot_general", "conv_general_dilated"}
_TOTAL = {"add", "add_any", "sub", "mul", "refops_times", "reduce_sum", "dot_general"}  # no domain to step out of
_POOL = 2**15


class Draws(NamedTuple):
    stack: Any  # the truth, then the draws if they differ from it
    exact: bool  # made from the inputs without rounding
    varying: bool  # depends on a floating input

    def spread(self) -> Any:
        """The largest departure from the truth: the wobble."""
        return abs(self.stack - self.stack[:1]).max(0)


@functools.cache
def _uniform() -> np.ndarray:
    return np.concatenate([np.zeros((1, 2 * _POOL)), np.random.default_rng(0).uniform(-1, 1, (DRAWS, 2 * _POOL))])


@functools.lru_cache(maxsize=8)
def _factors(eps: float) -> np.ndarray:
    return 1 + eps * _uniform()


def _summed_axes(step: Step) -> Sequence[int]:
    """Of the first operand. A convolution has none that it sums whole."""
    params = step.eqn.params
    if step.name == "conv_general_dilated":
        return ()
    return params["dimension_numbers"][0][0] if step.name == "dot_general" else params.get("axes", [params.get("axis")])


def _terms(step: Step) -> int:
    """How many terms each element of a sum adds up."""
    if step.name == "conv_general_dilated":
        kernel = step.eqn.invars[1].aval.shape
        return math.prod(kernel[axis] for axis in step.eqn.params["dimension_numbers"].rhs_spec[1:])
    return math.prod(step.eqn.invars[0].aval.shape[axis] for axis in _summed_axes(step))


class Wobbler(Interpreter[Draws]):
    """With `eps` of 0 this computes the truth alone.

    Comparisons and roundings keep the truth's outcome. With `blur`, one whose operands are themselves rounded, and
    are within their wobble of the threshold, goes either way, as it may in a sound kernel. With `saturate`, gates such
    as sigmoid get an absolute error, which whatever multiplies them then scales.
    """

    xp: Any = np

    def __init__(
        self, eps: float, *, blur: bool = False, saturate: bool = False, draws: int = DRAWS, seed: int = 0
    ) -> None:
        self.eps, self._blur, self._depth = eps, blur and eps > 0, draws + 1
        self._saturate = saturate
        self._rng = np.random.default_rng(seed)

    def __call__(self, program: Program, arrays: Sequence[Any], nudge_inputs: bool = True) -> list[Draws]:
        eps = self.eps if nudge_inputs else 0
        with np.errstate(all="ignore"):
            inputs = [Draws(self.nudge(x[None], eps), True, is_floating(x)) for x in arrays]
            return self.run(program, inputs)

    def evaluate(self, step: Step, stacks: Sequence[Any]) -> list[Any]:
        return on_host(step, stacks)

    def nudge(self, stack: Any, eps: float) -> Any:
        if not eps or not is_floating(stack) or not stack.size:
            return stack
        flat = np.ascontiguousarray(stack).reshape(len(stack), -1).view(float)  # complex parts move separately
        nudged = np.empty((self._depth, flat.shape[1]))
        for start in range(0, flat.shape[1], _POOL):
            part, offset = flat[:, start : start + _POOL], self._rng.integers(_POOL)
            np.multiply(
                part,
                _factors(eps)[: self._depth, offset : offset + part.shape[1]],
                out=nudged[:, start : start + _POOL],
            )
        return nudged.view(stack.dtype).reshape(self._depth, *stack.shape[1:])

    def primitive(self, step: Step, inputs: list[Draws]) -> list[Draws]:
        name, stacks = step.name, [x.stack for x in inputs]
        exact, varying = all(x.exact for x in inputs), any(x.varying for x in inputs)
        if name in _FROZEN or not any(is_floating(v.aval) for v in step.eqn.outvars):
            if self._blur and not exact and is_floating(stacks[0]) and name in _JUMPS | _COMPARISONS:
                return [Draws(self._either_way(step, inputs), False, varying)]
            results = self.evaluate(step, [x[:1] if is_floating(x) else x for x in stacks])
            return [Draws(y, exact, varying) for y in results]
        # Tables that depend on no input are made in float32 at least.
        eps = self.eps if varying else min(self.eps, SINGLE_EPS)
        if name == "convert_element_type":
            old, new = step.eqn.invars[0].aval.dtype, step.eqn.params["new_dtype"]
            rounding = float(jnp.finfo(new).eps)
            if not is_floating(stacks[0]) or rounding <= float(jnp.finfo(old).eps):
                return [Draws(self.evaluate(step, stacks)[0], exact, varying)]
            eps = max(eps, rounding) if eps else 0
        elif self._saturate and eps and (name in _SATURATING or step.eqn.params.get("name") == SATURATING):
            (y,) = self.evaluate(step, stacks)
            share = eps / self.xp.maximum(abs(y[:1]), eps)  # an error of eps, but never more than the number itself
            return [Draws(y + (self.nudge(y[:1], 0.5) - y[:1]) * 2 * share, False, varying)]
        elif name in _EXACT:  # the positions that a sort returns stay the truth's, like any comparison
            return [
                Draws(y if self._blur or is_floating(y) else y[:1], exact, varying) for y in self.evaluate(step, stacks)
            ]
        elif name in _SUMS:
            # A plain loop's accumulator, of float32 or wider, drifts with the root of the number of terms.
            drift = min(eps, SINGLE_EPS) * round(math.sqrt(_terms(step)) / 12)
            if drift >= eps > 0 and _summed_axes(step):
                stacks[0] = self._by_quarters(stacks[0], _summed_axes(step), drift)
            if drift > eps:
                stacks[0], eps = self.nudge(stacks[0], drift), drift
        results = self.evaluate(step, stacks)
        if name not in _TOTAL:
            results = [y if len(y) == 1 else self.xp.where(self.xp.isfinite(y), y, y[:1]) for y in results]
        return [Draws(self.nudge(y, eps), False, varying) for y in results]

    def _by_quarters(self, terms: Any, axes: Sequence[int], drift: float) -> Any:
        """The drift follows the partial sums, which can be far larger than the total. So whole runs move together."""
        axis = 1 + max(axes, key=lambda axis: terms.shape[axis + 1])
        length = terms.shape[axis]
        factors = 1 + 2 * drift * (self.nudge(self.xp.ones((1, 4)), 0.5) - 1)
        others = [i for i in range(1, terms.ndim) if i != axis]
        return terms * self.xp.expand_dims(factors[:, np.arange(length) * 4 // length], others)

    def _either_way(self, step: Step, inputs: list[Draws]) -> Any:
        truths = [x.stack[:1] for x in inputs]
        (decided,) = self.evaluate(step, truths)
        reach = 2 * sum(x.spread() for x in inputs if not x.exact)
        coin = self.nudge(self.xp.ones(decided.shape), 0.5) - 1
        sides = self.xp.sign(self.xp.concatenate([coin[:-1], -coin[1:2]]))  # both sides always occur
        if step.name in _JUMPS:
            return self.evaluate(step, [truths[0] + self.xp.where(self.xp.isfinite(reach), reach, 0) * sides])[0]
        a, b = (x[0] for x in truths)
        return decided ^ ((a != b) & (abs(a - b) <= reach) & (sides > 0))

    def constant(self, value: Any, aval: Any) -> Draws:
        return Draws((value if is_key(aval) else widen(np.asarray(value, aval.dtype)))[None], True, False)

    def integer(self, value: Draws) -> int:
        return int(value.stack[0])

    def item(self, value: Draws, index: int) -> Draws:
        return value._replace(stack=value.stack[:, index])

    def stack(self, items: Sequence[Draws]) -> Draws:
        stacks = [x.stack for x in items]
        joined = jnp.stack(stacks, 1) if is_key(stacks[0]) else np.stack(np.broadcast_arrays(*stacks), 1)
        return Draws(joined, all(x.exact for x in items), any(x.varying for x in items))


def is_exact(program: Program) -> bool:
    """Whether no step of a program rounds."""
    rounding = (step for step in program.steps if step.name not in _EXACT | _FROZEN)
    return not any(
        is_floating(v.aval)
        for step in rounding
        for v in (step.eqn.outvars if step.name != "convert_element_type" else step.eqn.invars)
    )
