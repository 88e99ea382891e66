"""Traces a function whose Python code branches on its values, along the branches that one call takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core

_MOST_STEPS = 2**14  # which take some seconds: tracing a step takes ten times as long as running it
# All arrays stay in memory until the trace ends. So a step counts once more for each so many elements, up to a limit.
_ELEMENTS_OF_A_STEP, _MOST_FOR_ONE_STEP = 2**14, 2**6


class _Tracer(core.Tracer):
    """Stands for `staged`, which is `make_jaxpr`'s. Its numbers are computed only if Python asks for them."""

    def __init__(self, trace: "_Trace", staged: Any, numbers: Callable[[], Any]) -> None:
        super().__init__(trace, jax.typeof(staged))
        self.staged, self.numbers = staged, numbers

    def to_concrete_value(self) -> Any:
        self._trace.catch_up()
        found = self.numbers()
        if not jnp.issubdtype(self.dtype, jnp.inexact):
            self._trace.choices[id(self)] = self, found
        return found

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """JAX hands NumPy a mask that is used as an index. What NumPy does to a float could not be followed."""
        if jnp.issubdtype(self.dtype, jnp.inexact):
            return super().__array__(*args, **kwargs)
        return np.asarray(self.to_concrete_value())


class _Trace(core.Trace):
    """Passes each step on to `parent`."""

    def __init__(self, parent: Any) -> None:
        super().__init__()
        self._parent, self._steps = parent, 0
        self.choices: dict[int, tuple[_Tracer, Any]] = {}  # the integers and booleans that Python has asked for
        self._waiting: list[Callable[[], Any]] = []  # each computes the numbers of a step

    def catch_up(self) -> None:
        """Computes the steps so far in their order. From the last one backwards, a long chain would be too deep."""
        waiting, self._waiting = self._waiting, []
        for numbers in waiting:
            numbers()

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, _Tracer) else _Tracer(self, self._parent.stage_value(value), lambda: value)

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: dict[str, Any], /) -> Any:
        size = max((x.size for x in operands if isinstance(x, _Tracer)), default=0)
        self._steps += min(1 + size // _ELEMENTS_OF_A_STEP, _MOST_FOR_ONE_STEP)
        if self._steps > _MOST_STEPS:
            raise RuntimeError("It takes too many steps.")

        def bound(xs: list[Any]) -> Sequence[Any]:
            found = primitive.bind(*xs, **params)
            return found if primitive.multiple_results else [found]

        @functools.cache
        def numbers() -> Sequence[Any]:
            with core.eval_context():
                return bound([x.numbers() if isinstance(x, _Tracer) else x for x in operands])

        self._waiting.append(numbers)
        with core.set_current_trace(self._parent):
            staged = bound(list(map(_staged, operands)))
        results = [_Tracer(self, y, lambda i=i: numbers()[i]) for i, y in enumerate(staged)]  # type: ignore[misc]
        return results if primitive.multiple_results else results[0]

    def process_call(self, primitive: Any, function: Any, operands: Sequence[Any], params: Any, /) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*operands)

    def process_custom_jvp_call(self, primitive: Any, function: Any, rule: Any, operands: Any, /, **_: Any) -> Any:
        """Any derivative has been taken by now."""
        return self.process_call(primitive, function, operands, {})

    def process_custom_vjp_call(self, primitive: Any, function: Any, *rules_and_operands: Any, **_: Any) -> Any:
        return self.process_call(primitive, function, rules_and_operands[-1], {})


def _staged(x: Any) -> Any:
    return x.staged if isinstance(x, _Tracer) else x


def along_its_branches(function: Callable[..., Any], arrays: Sequence[Any]) -> Callable[..., Any]:
    """The function, for `make_jaxpr`, as it is for these arrays. It raises if a later trace takes other branches."""
    first_choices: list[list[Any]] = []

    def traced(*staged: Any) -> Any:
        with core.eval_context():
            numbers = list(map(jnp.asarray, arrays))
        with core.take_current_trace() as parent:
            trace = _Trace(parent)
            given = [_Tracer(trace, x, lambda own=own: own) for x, own in zip(staged, numbers, strict=True)]  # type: ignore[misc]
            with core.set_current_trace(trace):
                result = function(*given)
        choices = [np.asarray(found).tobytes() for _, found in trace.choices.values()]
        first_choices.append(choices)
        if choices != first_choices[0]:
            raise RuntimeError("The function takes other branches.")
        return jax.tree.map(_staged, result)

    return traced
