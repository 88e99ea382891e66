"""The calls in a JAX function whose derivatives are written by hand."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import hijax

from checks.core.formats import is_floating
from checks.core.patching import intercepted
from checks.frameworks.jax.record import JaxOp, JaxRecorder
from checks.frameworks.jax.shards import by_itself
from checks.frameworks.jax.written import equations_of, inside, is_by_hand, parts_of, written_in
from checks.frameworks.layers import definition_of
from checks.frameworks.model import Rule, Unseen
from checks.frameworks.transforms import Part
from checks.program.step import Frame, Interpreter, Step
from refops.toolkit import FlatJaxpr, expanded, is_key

_HI_PRIMITIVE = getattr(hijax, "VJPHiPrimitive", None) or hijax.HiPrim  # type: ignore[attr-defined]
_INSIDE_A_GRADIENT = "it is inside a gradient that the function takes itself. Pass the loss instead."


def _by_hand(name: str, *definitions: Frame) -> tuple[str, Frame] | None:
    """With the first of these definitions that is not JAX's own."""
    return next(((name, own) for own in definitions if is_by_hand(own)), None)


def _of_an_object(thing: Any) -> tuple[str, Frame] | None:
    """A `custom_jvp`, a `custom_vjp` or a hijax primitive."""
    while isinstance(getattr(thing, "prim", None), _HI_PRIMITIVE):  # what `vmap` has made of one
        thing = thing.prim
    named = [name for name in ("bwd", "jvp_fun", "jvp", "vjp_bwd_retval", "vjp_bwd") if getattr(thing, name, None)]
    function = getattr(thing, "fun", None) or getattr(thing, "traced", thing)
    name = getattr(function, "__name__", None) or getattr(function, "fun_name", type(thing).__name__)
    return _by_hand(name, *(definition_of(getattr(thing, own)) for own in named), definition_of(function))


def _of_an_equation(eqn: Any) -> tuple[str, Frame] | None:
    """The name of its function and the place of its rule, if that is written by hand."""
    name, params = eqn.primitive.name, eqn.params
    if name == "call_hi_primitive":
        return _of_an_object(params["_prim"])
    if name == "custom_linear_solve":
        parts = [own.jaxpr.debug_info for own in (params["jaxprs"].transpose_solve, params["jaxprs"].solve) if own]
        return _by_hand(name, *map(written_in, parts))
    if name not in ("custom_jvp_call", "custom_vjp_call"):  # a foreign primitive, or a `linear_call`
        derivatives = (one for one in parts_of(eqn) if one.part in (Part.FORWARD_MODE, Part.TRANSPOSE))
        return next(((one.name, one.place) for one in derivatives), None)
    function = params["call_jaxpr"].jaxpr.debug_info
    if function.func_name == "_custom_root":  # the user has written its `tangent_solve`
        return "custom_root", ("", 0)
    rule = (params.get("bwd") or params["jvp_jaxpr_fun"]).debug_info
    return _by_hand(function.func_name, written_in(rule), written_in(function))


class _Finder(Interpreter[Any]):
    """Runs a trace as it is, and keeps each call of a rule with the operands that it got."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.unseen: Unseen = {}

    def constant(self, x: Any) -> Any:
        return x

    def read(self, value: Any) -> Any:
        return value

    def step(self, step: Step, inputs: list[Any]) -> list[Any]:
        if isinstance(step.op, JaxOp):
            self._note(step.op, inputs)
        return step.run(inputs)

    def _note(self, op: JaxOp, inputs: list[Any]) -> None:
        found = _of_an_equation(op.eqn)
        if found is None and not op.primitive.startswith("custom_"):
            hidden = filter(None, map(_of_an_equation, inside(op.eqn)))
            self.unseen |= dict.fromkeys(hidden, f"it is inside a {op.primitive}, which cannot be taken apart.")
        # What a solver closes over, such as a factorisation, cannot be moved apart from its matrix.
        fixed = op.eqn.params.get("num_consts", sum(op.eqn.params.get("const_lengths", ())))
        wanted = [i for i, x in enumerate(inputs) if i >= fixed and _can_move(x)]
        if found and wanted:
            op, inputs = _on_the_first_shard(op, inputs)
            function, plain = functools.partial(_as_traced, op, by_itself(op)), _forward_of(op)
            self.rules.append(Rule(*found, op.frames, op.module, function, plain, inputs, wanted))
            if op.primitive == "custom_linear_solve":
                name, there_and_back = "the matvec of custom_linear_solve", functools.partial(_there_and_back, op)
                function = functools.partial(_as_traced, op, there_and_back)
                self.rules.append(Rule(name, found[1], op.frames, op.module, function, None, inputs, wanted))


def _on_the_first_shard(op: JaxOp, inputs: list[Any]) -> tuple[JaxOp, list[Any]]:
    """Inside a `shard_map`, the walk takes all shards as one batch. The rule was written for one of them."""
    within = [eqn for caller in op.callers if caller.primitive.name == "shard_map" for eqn in inside(caller)]
    for eqn in within:
        if eqn.primitive is op.eqn.primitive and eqn.source_info.traceback is op.eqn.source_info.traceback:
            first = [x[(0,) * (x.ndim - v.aval.ndim)] for x, v in zip(inputs, eqn.invars, strict=True)]
            return dataclasses.replace(op, eqn=eqn), first
    return op, inputs


def _there_and_back(op: JaxOp, operands: Sequence[Any]) -> Any:
    """The matrix times the solution. JAX's rule for the matrix takes this to be the right-hand side again."""
    matvec, lengths = op.eqn.params["jaxprs"].matvec, op.eqn.params["const_lengths"]
    fixed, sides = operands[: sum(lengths)], list(operands[sum(lengths) :])

    def there_and_back(sides: list[Any]) -> Any:
        solution = op.bind([*fixed, *sides])[: len(sides)]
        return jax.core.eval_jaxpr(matvec.jaxpr, matvec.consts, *fixed[: lengths.matvec], *solution)

    function = jax.custom_jvp(there_and_back)
    function.defjvp(lambda primals, tangents: (there_and_back(*primals), *tangents))
    return function(sides)


def _can_move(x: Any) -> bool:
    return hasattr(x, "dtype") and not is_key(x) and is_floating(x) and x.size > 0


def _as_traced(op: JaxOp, function: Callable[[Sequence[Any]], Any], *operands: Any) -> Any:
    """It was traced for its own dtypes, so it keeps them."""
    pairs = zip(operands, op.eqn.invars, strict=True)
    return function([x if is_key(v.aval) else jnp.asarray(x, v.aval.dtype) for x, v in pairs])


def _forward_of(op: JaxOp) -> Callable[..., Any] | None:
    closed = expanded(op.eqn) if op.primitive == "call_hi_primitive" else op.eqn.params.get("call_jaxpr")
    if closed is None:
        return None
    return functools.partial(_as_traced, op, lambda own: jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *own))


def rules_in(closed: Any, arrays: Sequence[Any], device: Any) -> tuple[list[Rule], Unseen]:
    """Those that a trace calls on these arrays, and those that it has where they cannot be got at."""
    finder = _Finder()
    FlatJaxpr(closed, rules=True, equation=JaxOp).run(arrays, JaxRecorder(finder, device))
    return finder.rules, finder.unseen


def is_differentiated(closed: Any) -> bool:
    """Whether a trace takes a derivative itself. The rules that this has used are then no longer in it."""
    return any("jvp(" in str(eqn.source_info.name_stack) for eqn in equations_of(closed))


def rules_called_by(run: Callable[[], Any]) -> tuple[list[Rule], Unseen]:
    """Without `jit`, the tracers of a gradient carry their numbers. Those of `vmap` or `checkpoint` do not."""
    rules: list[Rule] = []
    unseen: Unseen = {}

    def number_of(x: Any) -> Any:
        return x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x

    def handle(call: Any, thing: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        wanted = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer) and _can_move(x)]
        if wanted and (found := _of_an_object(thing)):

            def function(*given: Any) -> Any:
                args, kwargs = jax.tree.unflatten(tree, given)
                return thing(*args, **kwargs)

            numbers = list(map(number_of, leaves))
            if any(x is None for x in numbers):
                unseen[found] = _INSIDE_A_GRADIENT
            else:
                own = [np.asarray(x) if i in wanted else x for i, x in enumerate(numbers)]
                rules.append(Rule(*found, (), "", function, None, own, wanted))
        return call(thing, *args, **kwargs)

    with contextlib.ExitStack() as stack, jax.disable_jit():
        for kind in (jax.custom_jvp, jax.custom_vjp, _HI_PRIMITIVE):
            stack.enter_context(intercepted(kind, "__call__", handle))
        run()
    return rules, unseen
