"""The calls in a traced model whose derivatives are written by hand."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.core.formats import is_floating, narrow
from checks.frameworks.jax.devices import plain_settings
from checks.frameworks.jax.steps import JaxStep, Walk
from checks.frameworks.steps import Frame, Hook, Step
from checks.frameworks.watching import RuleCall
from refops.toolkit import Program, is_key, run_wide, widen


class _CustomCalls(Hook[Any]):
    def __init__(self) -> None:
        self.found: list[tuple[JaxStep, list[Any]]] = []

    def constant(self, x: Any) -> Any:
        return x

    def integer(self, value: Any) -> int:
        return int(value)

    def step(self, step: Step, inputs: list[Any]) -> list[Any]:
        if isinstance(step, JaxStep) and step.name.startswith("custom_"):
            self.found.append((step, inputs))
        return step.run(inputs)


def custom_calls(closed: Any, arrays: Sequence[Any], device: Any) -> list[tuple[JaxStep, list[Any]]]:
    """Runs a trace. Returns each call that has a custom derivative, with the operands that it got."""
    hook = _CustomCalls()
    Program(closed, rules=True, equation=JaxStep).run(arrays, Walk(hook, device))
    return hook.found


def rule_calls(closed: Any, device: Any) -> list[RuleCall]:
    """JAX's own rules are passed over, and so are refops' markers."""
    found = []
    for step, inputs in custom_calls(closed, [], device):
        if "call_jaxpr" not in step.eqn.params:  # such as a linear solve, whose derivative is JAX's
            continue
        (name, written), fixed = _definition(step), step.eqn.params.get("num_consts", 0)
        moved = [i for i, x in enumerate(inputs) if i >= fixed and not is_key(x) and is_floating(x)]
        if moved and not written[0].startswith((*jax.__path__, __file__.rpartition("/")[0])):
            evaluate = functools.partial(_evaluate, step, inputs, moved)
            found.append(RuleCall(name, step.frames, step.module, written, [inputs[i] for i in moved], evaluate))
    return found


def takes_a_gradient(program: Program) -> bool:
    """Its custom rules have then dissolved into plain steps."""
    return any(step.is_transposed or any(map(takes_a_gradient, step.bodies)) for step in program.equations)


def _definition(step: JaxStep) -> tuple[str, Frame]:
    params = step.eqn.params
    rule = params.get("bwd") or params["jvp_jaxpr_fun"]
    name = params["call_jaxpr"].jaxpr.debug_info.func_name
    return name, (rule.debug_info.func_filename or "", rule.debug_info.func_lineno or 0)


def _evaluate(step: JaxStep, inputs: list[Any], moved: list[int], arrays: Sequence[np.ndarray]) -> Any:
    """The rule was traced for its own dtypes, and keeps them. The function itself can be run in float64."""

    def with_others(given: Sequence[Any]) -> list[Any]:
        replaced = dict(zip(moved, given, strict=True))
        return [replaced.get(i, x) for i, x in enumerate(inputs)]

    def pull(cotangents: Sequence[np.ndarray]) -> list[np.ndarray]:
        own = [jnp.asarray(narrow(x, inputs[i].dtype)) for i, x in zip(moved, arrays, strict=True)]
        with jax.default_device(step.device), jax.default_matmul_precision("highest"):
            ys, back = jax.vjp(lambda *given: list(filter(is_floating, step.bind(with_others(given)))), *own)
            return list(map(np.asarray, back([narrow(g, y.dtype) for g, y in zip(cotangents, ys, strict=True)])))

    with plain_settings(step.device):
        wide = [x if is_key(x) else jnp.asarray(widen(x)) for x in with_others(arrays)]
        outputs = run_wide(Program(step.eqn.params["call_jaxpr"]), wide)
        return [np.asarray(y) for y in outputs if not is_key(y) and is_floating(y)], pull
