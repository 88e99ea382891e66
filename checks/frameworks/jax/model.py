"""JAX functions over pytrees, bound to the user's own arguments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from checks.core import trees
from checks.core.call import Call, Leaf, Role, argument_names
from checks.core.case import GIVEN, Case, Operands
from checks.core.errors import UsageError, describe
from checks.core.formats import FLOAT64, is_floating
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function
from checks.frameworks.jax import shards
from checks.frameworks.jax.bound import JaxBound
from checks.frameworks.jax.derivatives import measure
from checks.frameworks.jax.devices import first_place, hasty_compilation, in_mesh, place_of
from checks.frameworks.jax.function import NEEDS_VALUES, no_rule_for
from checks.frameworks.jax.modules import state_in
from checks.frameworks.jax.rules import rules_in
from checks.frameworks.jax.traced import TracedFunction
from checks.frameworks.model import LeftOut, Model, Rule
from checks.program.step import Interpreter, Value
from checks.program.survey import Survey
from refops.toolkit import FlatJaxpr, is_array, run_wide, widen

_RUNS_IN_FLOAT64 = 100  # about so many points are taken for finite differences


def _is_floating_array(x: Any) -> bool:
    return is_array(x) and is_floating(x)


def _weak(x: Any) -> Any:
    """Like a Python float, it takes on the dtype of the arrays that it meets."""
    return jax.lax.full_like(0.0, x)


class JaxModel(TracedFunction, Model):
    """It is jitted if it allows that. One that branches on values is called as it is, and is a single step."""

    framework = "jax"
    transposes = True

    @classmethod
    def of_call(cls, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], closed_over: bool) -> Self:
        leaves = jax.tree.leaves((args, kwargs))
        has_arrays = any(map(_is_floating_array, leaves))

        def role_of(x: Any) -> Role:
            """Python floats beside arrays are settings, such as an eps."""
            moves = _is_floating_array(x) if has_arrays else isinstance(x, float | complex)
            return Role.DATA if moves else Role.SETTING

        call = Call.of(argument_names(fn, len(args), "args[{}]"), args, kwargs, role_of)
        state = zip(call.leaves, state_in((args, kwargs)), strict=True)
        call = call.but(leaves=tuple(Leaf(x.name, Role.SETTING if fixed else x.role, x.value) for x, fixed in state))
        bound = JaxBound(fn, call.settings, closed_over)
        if bound.movable() and not has_arrays:
            call = call.with_role(Role.SETTING, range(len(call.arrays)))
        call = call.with_parameters((one.name, one.value) for one in bound.movable())
        on_a_device = next((x.value for x in call.leaves if isinstance(x.value, jax.Array)), jnp.zeros(()))
        call = shards.with_shardings(call, [leaf.value for leaf in call.arrays])
        model = cls(fn, call, first_place(place_of(on_a_device)), jax.enable_x64.value)
        model.bound = bound
        try:
            model.outputs(model.given_arrays())
        except NEEDS_VALUES as error:
            model.untraceable, model.is_jitted = error, False
        except Exception:  # the first real run raises it again, where the caller can say on which device
            pass
        return model

    def without_jit(self) -> Self | None:
        def error_in(model: Model) -> Exception | None:
            arrays = model.given_arrays()
            try:
                ones = tuple(
                    np.ones_like(y) for y in model.run(Case(GIVEN, arrays), Quantity.VALUE).values if is_floating(y)
                )
                model.run(Case(GIVEN, arrays, ones), Quantity.GRAD)
            except Exception as error:
                return error
            return None

        if not self.is_jitted or (error := error_in(self)) is None:
            return None
        eager = self._variant(untraceable=error, is_jitted=False)
        return None if error_in(eager) else eager

    def given_arrays(self) -> tuple[np.ndarray, ...]:
        given = [np.asarray(leaf.value) for leaf in self.call.arrays]
        with jax.enable_x64(self._x64):
            return tuple(x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in given)

    def _result(self, arrays: Sequence[Any]) -> list[Any]:
        """Its leaves, through other mappings and dataclasses too."""
        pairs = zip(self.call.arrays, self._in_their_domains(arrays), strict=True)
        arrays = [_weak(x) if type(leaf.value) is float else x for leaf, x in pairs]
        leaves = jax.tree.leaves(self.bound.run(self.call, arrays, self._as_setting))
        return jax.tree.leaves([part for leaf in leaves for _, part in trees.leaves(leaf)])

    def _as_setting(self, x: Any) -> Any:
        """A NumPy array cannot be indexed by a traced one."""
        if self._wide and _is_floating_array(x):
            return shards.sharded_like(jnp.asarray(widen(np.asarray(x))), x)
        return jnp.asarray(x) if isinstance(x, np.ndarray) and x.dtype.kind in "iub" else x

    def floats(self) -> tuple[list[str], list[str]]:
        leaves = self.call.leaves[: self.call.tree.num_leaves]
        groups = map(jax.tree.leaves, jax.tree.unflatten(self.call.tree, leaves))
        positional, keywords = (
            [x.name for x in own if type(x.value) is float and x.role is Role.SETTING] for own in groups
        )
        return positional, keywords

    def left_out(self) -> LeftOut:
        return LeftOut(*self.bound.out_of_reach([leaf.value for leaf in self.call.leaves]))

    def flat(self, *arrays: Any) -> list[Any]:
        results = self._result(shards.as_given(self.call, arrays))
        numbers = [shards.gathered(jnp.asarray(y)) for y in results if is_array(y) or isinstance(y, float)]
        return [y for y in numbers if jnp.issubdtype(y.dtype, jnp.number) or y.dtype == bool]

    def through_casts(self) -> Model:
        self._require_a_trace()
        return ThroughCasts.of(self)

    def _compile(self, function: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
        """A program for float64 is not the user's own anyway."""
        if not (self._wide and self.is_jitted):
            return super()._compile(function)
        elements = sum(np.size(leaf.value) for leaf in self.call.leaves if is_array(leaf.value))
        return jax.jit(function, compiler_options=hasty_compilation(self.device, _RUNS_IN_FLOAT64 * elements))

    def gradient(self, cotangents: Sequence[np.ndarray]) -> Self:
        return self._derivative(Quantity.GRAD, Operands((), cotangents))

    def pushed(self, tangents: Sequence[np.ndarray]) -> Self:
        return self._derivative(Quantity.JVP, Operands((), (), tangents))

    def _derivative(self, quantity: Quantity, directions: Operands) -> Self:
        def derivatives(*arrays: Any) -> Sequence[Any]:
            _, cotangents, tangents = directions.map(jnp.asarray)
            tangents = [t.astype(x.dtype) for t, x in zip(tangents, arrays, strict=False)]
            with no_rule_for(quantity):
                return measure(self.flat, quantity, Operands(arrays, cotangents, tangents)).derivatives

        call = Call.of_arrays({leaf.name: Role.DATA for leaf in self.call.arrays})
        call = call.but(mesh=shards.mesh_around(self.call))
        return self._variant(fn=derivatives, call=call, bound=JaxBound(derivatives, {}))

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        return Function.outputs(self, arrays) if self.untraceable else super().outputs(arrays)

    def survey(self, arrays: Sequence[Any]) -> Survey:
        return Function.survey(self, arrays) if self.untraceable else super().survey(arrays)

    def _require_a_trace(self) -> None:
        if self.untraceable:
            raise UsageError(
                f"{self.name} must be traceable by jax.jit to be taken apart.\n{describe(self.untraceable)}"
            )

    def walk(
        self, interpreter: Interpreter[Value], quantity: Quantity, operands: Operands, values: Sequence[Value]
    ) -> list[Value]:
        if self.untraceable:
            return Function.walk(self, interpreter, quantity, operands, values)
        return super().walk(interpreter, quantity, operands, values)

    def rules(self, arrays: Sequence[np.ndarray]) -> list[Rule]:
        self._require_a_trace()
        traced = self._trace(lambda operands: self.flat(*operands.arrays), Operands(arrays))[0]
        return rules_in(traced, arrays, self._device)[0]


class ThroughCasts(JaxModel):
    """Each quantity is traced as JAX would run it, rules and all. Its steps are then run in float64."""

    _source: JaxModel
    _dtypes: Sequence[np.dtype]  # of the arrays that it is traced for

    @classmethod
    def of(cls, model: JaxModel) -> "ThroughCasts":
        own = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in model.given_arrays()]
        # A loop with a float32 state cannot be traced in float64, and random numbers would be others.
        source = model.widened()
        source = source if model.is_the_same_as(source, own) else model
        wide = cls(model.fn, model.call, model.device, x64=True)
        wide._source, wide._dtypes = source, [x.dtype for x in own]
        return wide

    def _like(self, arrays: Sequence[Any]) -> list[Any]:
        return [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in zip(arrays, self._dtypes, strict=True)]

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        found = self._source.outputs(self._like(arrays))
        return [jax.ShapeDtypeStruct(y.shape, widen(np.empty(0, y.dtype)).dtype) for y in found]

    def survey(self, arrays: Sequence[Any]) -> Survey:
        """Its constants were rounded for the steps as they were traced, which `computed` still tells."""
        return dataclasses.replace(self._source.survey(self._like(arrays)), stored=FLOAT64)

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        arrays = self._like(operands.arrays)
        outputs = self._source.outputs(arrays)
        cotangents = [y for y in outputs if is_floating(y)] if quantity.takes_cotangents else []
        like = Operands(arrays, cotangents, arrays if quantity.takes_tangents else [])
        if quantity not in self._compiled:
            with no_rule_for(quantity):
                traced = self._source._trace(functools.partial(measure, self._source.flat, quantity), like)[0]
            self._compiled[quantity] = jax.jit(functools.partial(run_wide, FlatJaxpr(traced)))
        with self._settings(operands.arrays), in_mesh(None), no_rule_for(quantity):
            found: Any = self._compiled[quantity](operands.flat())
        return Evaluation(found[: len(outputs)], found[len(outputs) :])

    def _derivative(self, quantity: Quantity, directions: Operands) -> Self:
        return self._variant(_source=self._source._derivative(quantity, directions))
