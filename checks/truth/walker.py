"""A jaxpr as a flat list of steps, and a loop that runs them with whatever meaning the caller gives a step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

# Primitives that only wrap a function, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat", "remat2", "remat3"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_IDENTITIES = {"optimization_barrier", "stop_gradient", "copy", "copy_p", "pvary", "sharding_constraint"}


@dataclasses.dataclass(eq=False)
class Step:
    eqn: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    callers: tuple[Any, ...]  # the equations of the enclosing calls, outermost first
    options: dict[str, Any]  # for the programs inside it

    @functools.cached_property
    def name(self) -> str:
        return self.eqn.primitive.name

    @functools.cached_property
    def bodies(self) -> list["Program"]:
        """The branches of a cond, the test and body of a while, or the body of a scan."""
        params = self.eqn.params
        keys = ("cond_jaxpr", "body_jaxpr") if self.name == "while" else ("jaxpr",)
        jaxprs = params["branches"] if self.name == "cond" else [params[key] for key in keys]
        return [Program(jaxpr, callers=(*self.callers, self.eqn), **self.options) for jaxpr in jaxprs]


class Program:
    """Calls are inlined. `prune` drops unused steps, and `merge` those that repeat an earlier one.

    With `rules`, a call that has a custom derivative stays one step.
    """

    def __init__(
        self,
        closed: Any,
        *,
        merge: bool = False,
        prune: bool = True,
        rules: bool = False,
        callers: tuple[Any, ...] = (),
    ) -> None:
        self.constants: dict[int, tuple[Any, Any]] = {}
        self.steps: list[Step] = []
        self._options = {"prune": prune, "rules": rules}
        self._slots = self._arity = len(_open(closed)[0].invars)
        self._seen: dict[Any, Any] | None = {} if merge else None
        self.outputs = self._inline(closed, list(range(self._arity)), callers)
        self._expiring = self._prune(prune)
        self.largest = max((getattr(v.aval, "size", 0) for step in self.steps for v in step.eqn.outvars), default=0)

    def _fresh(self) -> int:
        self._slots += 1
        return self._slots - 1

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        try:
            if self._seen is None or key is None:
                return make()
            return self._seen[key] if key in self._seen else self._seen.setdefault(key, make())
        except TypeError:  # parameters that cannot be hashed
            return make()

    def _constant(self, value: Any, aval: Any) -> int:
        def make() -> int:
            self.constants[slot := self._fresh()] = (value, aval)
            return slot

        return self._once((repr(value), aval.dtype) if aval.shape == () else None, make)

    def _inline(self, closed: Any, arguments: Sequence[int], callers: tuple[Any, ...]) -> list[int]:
        jaxpr, constants = _open(closed)
        slots = dict(zip(jaxpr.invars, arguments, strict=True))
        slots.update((v, self._constant(c, v.aval)) for v, c in zip(jaxpr.constvars, constants, strict=True))

        def read(atom: Any) -> int:
            return self._constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else slots[atom]

        for eqn in jaxpr.eqns:
            inputs, name = tuple(map(read, eqn.invars)), eqn.primitive.name
            if name in _CALLS and not (self._options["rules"] and name.startswith("custom_")):
                outputs: Sequence[int] = self._inline(eqn.params[_CALLS[name]], inputs, (*callers, eqn))
            elif name in _IDENTITIES:
                outputs = inputs
            else:
                key = None if eqn.effects else (name, inputs, *eqn.params.items())
                outputs = self._once(key, functools.partial(self._add, eqn, inputs, callers))
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add(self, eqn: Any, inputs: tuple[int, ...], callers: tuple[Any, ...]) -> tuple[int, ...]:
        self.steps.append(Step(eqn, inputs, tuple(self._fresh() for _ in eqn.outvars), callers, self._options))
        return self.steps[-1].outputs

    def _prune(self, drop: bool) -> list[set[int]]:
        """Drop unused steps, and return for each step the slots that are not read after it."""
        needed, kept, expiring = set(self.outputs), [], []
        for step in reversed(self.steps):
            if not drop or needed.intersection(step.outputs):
                kept.append(step)
                expiring.append(set(step.inputs) - needed)
                needed.update(step.inputs)
        self.steps = kept[::-1]
        self.constants = {slot: constant for slot, constant in self.constants.items() if slot in needed}
        return expiring[::-1]

    def run(
        self,
        arguments: Sequence[Any],
        constant: Callable[[Any, Any], Any],
        apply: Callable[[Step, list[Any]], Sequence[Any]],
    ) -> list[Any]:
        values = dict(enumerate(arguments)) | {slot: constant(*pair) for slot, pair in self.constants.items()}
        for step, expiring in zip(self.steps, self._expiring, strict=True):
            values.update(zip(step.outputs, apply(step, [values[slot] for slot in step.inputs]), strict=True))
            for slot in expiring:
                del values[slot]
        return [values[slot] for slot in self.outputs]


def _open(closed: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
