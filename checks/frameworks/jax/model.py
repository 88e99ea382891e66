"""JAX functions over pytrees, bound to the user's own arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from checks.core.call import Call, Role, argument_names
from checks.core.case import Operands
from checks.core.errors import UsageError, describe
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function
from checks.frameworks.jax.derivatives import measure
from checks.frameworks.jax.devices import jax_device, place_of
from checks.frameworks.jax.function import NEEDS_VALUES, no_rule_for
from checks.frameworks.jax.steps import JaxStep, Walk
from checks.frameworks.jax.traced import TracedFunction
from checks.frameworks.model import Model, Rule
from checks.frameworks.steps import Hook, Step, Survey, Value
from refops.toolkit import Program, is_array


def _is_floating_array(x: Any) -> bool:
    return is_array(x) and is_floating(x)


def _as_setting(x: Any) -> Any:
    """A NumPy array cannot be indexed by a traced one."""
    return jnp.asarray(x) if isinstance(x, np.ndarray) and x.dtype.kind in "iub" else x


class JaxModel(TracedFunction, Model):
    """It is jitted if it allows that. One that branches on values is called as it is, and is a single step."""

    framework = "jax"
    _untraceable: Exception | None = None

    @classmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any]) -> Self:
        leaves = jax.tree.leaves(args)
        has_arrays = any(map(_is_floating_array, leaves))

        def role_of(x: Any) -> Role:
            """Python floats beside arrays are settings, such as an eps."""
            moves = _is_floating_array(x) if has_arrays else isinstance(x, float | complex)
            return Role.DATA if moves else Role.SETTING

        call = Call.of(argument_names(fn, len(args), "args[{}]"), args, {}, role_of)
        on_a_device = next((x for x in leaves if isinstance(x, jax.Array)), jnp.zeros(()))
        model = cls(fn, call, place_of(on_a_device).partition(" and ")[0], jax.enable_x64.value)
        try:
            model.outputs(model.given_arrays())
        except NEEDS_VALUES as error:
            model._untraceable = error
        except Exception:  # the first real run raises it again, where the caller can say on which device
            pass
        return model

    def given_arrays(self) -> tuple[np.ndarray, ...]:
        given = [np.asarray(leaf.value) for leaf in self.call.arrays]
        with jax.enable_x64(self._x64):
            return tuple(x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in given)

    def on(self, device: str) -> Self:
        return self._variant(device=device, _device=jax_device(device))

    def flat(self, *arrays: Any) -> list[Any]:
        args, kwargs = self.call.rebuild(arrays, _as_setting)
        outputs = jax.tree.leaves(self.fn(*args, **kwargs))
        numbers = [jnp.asarray(y) for y in outputs if is_array(y) or isinstance(y, float)]
        return [y for y in numbers if jnp.issubdtype(y.dtype, jnp.number) or y.dtype == bool]

    def _compile(self, function: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
        return function if self._untraceable else jax.jit(function)

    def gradient(self, cotangents: Sequence[np.ndarray]) -> Self:
        def gradients(*arrays: Any) -> Sequence[Any]:
            operands = Operands(arrays, list(map(jnp.asarray, cotangents)))
            with no_rule_for(Quantity.GRAD):
                return measure(self.flat, Quantity.GRAD, operands).derivatives

        return self._variant(fn=gradients, call=Call.of_arrays({leaf.name: Role.DATA for leaf in self.call.arrays}))

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return Function.outputs(self, arrays) if self._untraceable else super().outputs(arrays)

    def survey(self, arrays: Sequence[Any]) -> Survey:
        return Function.survey(self, arrays) if self._untraceable else super().survey(arrays)

    def _require_a_trace(self) -> None:
        if self._untraceable:
            raise UsageError(
                f"{self.name} must be traceable by jax.jit to be taken apart.\n{describe(self._untraceable)}"
            )

    def walk(
        self, hook: Hook[Value], quantity: Quantity, operands: Operands, values: Sequence[Value], whole: bool = False
    ) -> list[Value]:
        if self._untraceable and not whole:
            return Function.walk(self, hook, quantity, operands, values)
        self._require_a_trace()
        return super().walk(hook, quantity, operands, values, whole)

    def rules(self, arrays: Sequence[np.ndarray]) -> list[Rule]:
        self._require_a_trace()
        traced = self._trace(lambda operands: self.flat(*operands.arrays), Operands(arrays))[0]
        collector = _RuleCollector()
        Program(traced, rules=True, equation=JaxStep).run(arrays, Walk(collector, self._device))
        return collector.rules


class _RuleCollector(Hook[Any]):
    def __init__(self) -> None:
        self.rules: list[Rule] = []

    def constant(self, x: Any) -> Any:
        return x

    def integer(self, value: Any) -> int:
        return int(value)

    def step(self, step: Step, inputs: list[Any]) -> list[Any]:
        if isinstance(step, JaxStep) and step.name.startswith("custom_"):
            params = step.eqn.params
            rule = params.get("bwd") or params.get("jvp_jaxpr_fun")
            written = getattr(getattr(rule, "debug_info", None), "func_src_info", "")
            fixed = params.get("num_consts", 0)
            alone = functools.partial(_bound, step, inputs[:fixed])
            self.rules.append(Rule(step.name, step.frames, alone, inputs[fixed:], written))
        return step.run(inputs)


def _bound(step: JaxStep, fixed: Sequence[Any], *moved: Any) -> list[Any]:
    """The step was traced for its own dtypes, so it keeps them."""
    return step.bind([jnp.asarray(x, v.aval.dtype) for x, v in zip([*fixed, *moved], step.eqn.invars, strict=True)])
