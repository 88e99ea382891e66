"""JAX functions whose compiled programs are used again: the references as subjects, and the kernels of sweeps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from checks.core.call import Call
from checks.core.case import Case, Operands
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Outcome
from checks.frameworks.jax import cache
from checks.frameworks.jax.derivatives import measure
from checks.frameworks.jax.devices import quick_compilation
from checks.frameworks.jax.function import JaxFunction

_KEPT = 16  # compiled kernels: those of the last few sweeps


class PackedFunction(JaxFunction):
    """Compiling dominates, so all quantities of a shape share one program, which is kept on disk under `identity`."""

    def __init__(
        self, fn: Callable[..., Any], call: Call, device: str, quantities: Sequence[Quantity], identity: Any
    ) -> None:
        super().__init__(fn, call, device)
        self._quantities, self._identity = quantities, (identity, quantities)
        self._executables: dict[Any, Any] = {}
        self._latest: tuple[Case | None, Any] = (None, None)

    def _build(self, operands: Any) -> Any:
        def everything(*operands: Any) -> list[Any]:
            return [tuple(measure(self.flat, quantity, Operands(*operands))) for quantity in self._quantities]

        return jax.jit(everything, keep_unused=True).lower(*operands).compile(quick_compilation(self.device))

    def run(self, case: Case, quantity: Quantity, inference: bool = False) -> Outcome:
        if self._latest[0] is not case:
            with self._settings(case.arrays):
                operands = jax.device_put((case.arrays, case.cotangents, case.tangents), self._device)
                key = Operands(*operands).signature()
                if key not in self._executables:
                    build = functools.partial(self._build, operands)
                    self._executables[key] = cache.compiled((self._identity, key), self._device, build)
                self._latest = case, self._executables[key](*operands)
        found = Evaluation(*self._latest[1][self._quantities.index(quantity)])
        values, derivatives = (list(map(np.asarray, group)) for group in found)
        return Outcome(values, derivatives, self._places(found.of(quantity)))


class _Lowered:
    """Equal to another if both are the same program, constants included."""

    def __init__(self, lowered: Any, operands: Operands, device: Any) -> None:
        self.lowered, text = lowered, lowered.as_text()
        # The text says neither which callback is called, nor what a constant holds that JAX passes as an argument.
        main = next(part for part in lowered.compiler_ir().body.operations if part.sym_name.value == "main")
        is_whole = "callback" not in text and len(main.arguments) == len(operands.flat())
        self._key = (text, device) if is_whole else object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lowered) and self._key == other._key


@functools.lru_cache(maxsize=_KEPT)
def _executable(program: _Lowered) -> Any:
    return program.lowered.compile()


class ReusedFunction(JaxFunction):
    """It is traced afresh, but a program that is the same as an earlier one is reused."""

    def _compile(self, function: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
        executables: dict[Any, Any] = {}

        def call(operands: Operands) -> Evaluation:
            key = operands.signature()
            if key not in executables:
                lowered = jax.jit(function, keep_unused=True).lower(operands)
                executables[key] = _executable(_Lowered(lowered, operands, self._device))
            return executables[key](operands)

        return call
