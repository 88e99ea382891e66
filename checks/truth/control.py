"""cond, while and scan as Python loops, so that a walker sees every step inside them."""

import abc
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from checks.truth.walker import Program, Step

Value = TypeVar("Value")


class Interpreter(abc.ABC, Generic[Value]):
    """Runs programs on values of its own kind."""

    @abc.abstractmethod
    def constant(self, value: Any, aval: Any) -> Value: ...

    @abc.abstractmethod
    def primitive(self, step: Step, inputs: list[Value]) -> Sequence[Value]: ...

    @abc.abstractmethod
    def integer(self, value: Value) -> int:
        """A predicate or branch index."""

    @abc.abstractmethod
    def item(self, value: Value, index: int) -> Value: ...

    @abc.abstractmethod
    def stack(self, items: Sequence[Value]) -> Value: ...

    def run(self, program: Program, arguments: Sequence[Value]) -> list[Value]:
        return program.run(arguments, self.constant, self.apply)

    def apply(self, step: Step, inputs: list[Value]) -> Sequence[Value]:
        if step.name == "cond":
            return self.run(step.bodies[self.integer(inputs[0])], inputs[1:])
        if step.name == "while" and step.eqn.params["cond_jaxpr"].out_avals[0].shape == ():
            return self._while(step, inputs)
        if step.name == "scan" and step.eqn.params["length"]:
            return self._scan(step, inputs)
        return self.primitive(step, inputs)

    def _while(self, step: Step, inputs: list[Value]) -> list[Value]:
        test, body = step.bodies
        first = step.eqn.params["cond_nconsts"]
        second = first + step.eqn.params["body_nconsts"]
        state = inputs[second:]
        while self.integer(self.run(test, [*inputs[:first], *state])[0]):
            state = self.run(body, [*inputs[first:second], *state])
        return state

    def _scan(self, step: Step, inputs: list[Value]) -> list[Value]:
        params = step.eqn.params
        # Scanned operands and results have one axis more outside the body than inside.
        inner = params["jaxpr"]
        scanned = sum(v.aval.ndim != a.ndim for v, a in zip(step.eqn.invars, inner.in_avals, strict=True))
        carried = sum(v.aval.ndim == a.ndim for v, a in zip(step.eqn.outvars, inner.out_avals, strict=True))
        fixed = len(inputs) - scanned - carried
        state, rows = inputs[fixed : fixed + carried], {}
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            items = [self.item(x, i) for x in inputs[fixed + carried :]]
            results = self.run(step.bodies[0], [*inputs[:fixed], *state, *items])
            state, rows[i] = results[:carried], results[carried:]
        return [*state, *map(self.stack, zip(*(rows[i] for i in sorted(rows)), strict=True))]
