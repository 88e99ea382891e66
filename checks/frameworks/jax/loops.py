"""Keeps JAX's loops rolled while `jit` is switched off, and counts their turns.

Without `jit`, JAX would trace a loop's body once for each turn. It still does so for a loop that is not reached through
`jax.lax`, as after `from jax.lax import scan`. That takes longer, and comes to the same.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from checks.core.patching import intercepted

_FIRST_TURN = np.int32(0)


class Loops:
    """Each loop carries the number of its turn before its own state. The parameters have the names of JAX's."""

    def __init__(self) -> None:
        self.turns: list[Any] = []  # of the loops whose bodies are being traced, outermost first

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(intercepted(jax.lax, "scan", self._scan))
            stack.enter_context(intercepted(jax.lax, "map", self._map))
            stack.enter_context(intercepted(jax.lax, "fori_loop", self._fori_loop))
            stack.enter_context(intercepted(jax.lax, "while_loop", self._while_loop))
            yield

    def _at(self, turn: Any, body: Callable[..., Any], *args: Any) -> Any:
        self.turns.append(turn)
        try:
            with jax.disable_jit():
                return body(*args)
        finally:
            self.turns.pop()

    def _scan(self, scan: Any, /, f: Any, init: Any, *args: Any, **kwargs: Any) -> Any:
        def body(carried: Any, item: Any) -> Any:
            turn, state = carried
            state, result = self._at(turn, f, state, item)
            return (turn + 1, state), result

        with jax.disable_jit(False):
            (_, last), results = scan(body, (_FIRST_TURN, init), *args, **kwargs)
        return last, results

    def _map(self, map: Any, /, f: Any, xs: Any, *, batch_size: int | None = None) -> Any:
        if batch_size is not None:
            return map(f, xs, batch_size=batch_size)
        return jax.lax.scan(lambda _, item: (None, f(item)), None, xs)[1]

    def _fori_loop(self, loop: Any, /, lower: Any, upper: Any, body_fun: Any, init_val: Any, **kwargs: Any) -> Any:
        def body(index: Any, carried: Any) -> Any:
            return self._next(functools.partial(body_fun, index), carried)

        with jax.disable_jit(False):
            return loop(lower, upper, body, (_FIRST_TURN, init_val), **kwargs)[1]

    def _while_loop(self, loop: Any, /, cond_fun: Any, body_fun: Any, init_val: Any) -> Any:
        def goes_on(carried: Any) -> Any:
            return self._at(carried[0], cond_fun, carried[1])

        with jax.disable_jit(False):
            return loop(goes_on, functools.partial(self._next, body_fun), (_FIRST_TURN, init_val))[1]

    def _next(self, body: Callable[[Any], Any], carried: Any) -> Any:
        turn, state = carried
        return turn + 1, self._at(turn, body, state)
