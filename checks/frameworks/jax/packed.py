"""JAX functions whose compiled programs are used again: the references as subjects, and the kernels of sweeps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from checks.core.call import Call
from checks.core.case import Case, Operands
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Outcome
from checks.frameworks.jax import cache
from checks.frameworks.jax.derivatives import measure
from checks.frameworks.jax.devices import quick_compilation
from checks.frameworks.jax.function import JaxFunction

_KEPT = 16  # compiled kernels: those of the last few sweeps
# Families with shapes of their own, at which forward mode and second order are not checked, so need not be compiled.
_WITHOUT_TANGENTS = {"long", "tall"}


class PackedFunction(JaxFunction):
    """Compiling dominates, so the quantities of a shape share one program, which is kept on disk under `identity`."""

    def __init__(
        self, fn: Callable[..., Any], call: Call, device: str, quantities: Sequence[Quantity], identity: Any
    ) -> None:
        super().__init__(fn, call, device)
        self._quantities, self._identity = quantities, identity
        self._executables: dict[Any, Any] = {}
        self._case: Case | None = None
        self._outcomes: dict[Quantity, Outcome] = {}  # of that case

    def _build(self, quantities: Sequence[Quantity], operands: Operands) -> Any:
        def everything(*operands: Any) -> list[Any]:
            return [tuple(measure(self.flat, quantity, Operands(*operands))) for quantity in quantities]

        return jax.jit(everything, keep_unused=True).lower(*operands).compile(quick_compilation(self.device))

    def _run_together(self, case: Case, quantities: Sequence[Quantity]) -> dict[Quantity, Outcome]:
        with self._settings(case.arrays):
            operands = jax.device_put(Operands(case.arrays, case.cotangents, case.tangents), self._device)
            key = quantities, operands.signature()
            if key not in self._executables:
                build = functools.partial(self._build, quantities, operands)
                self._executables[key] = cache.compiled((self._identity, key), self._device, build)
            results = self._executables[key](*operands)
        fetched = jax.device_get(results)  # all at once, since each wait for a shared GPU is long
        return {
            quantity: Outcome(values, derivatives, self._places(Evaluation(*own).of(quantity)))
            for quantity, own, (values, derivatives) in zip(quantities, results, fetched, strict=True)
        }

    def run(self, case: Case, quantity: Quantity, inference: bool = False) -> Outcome:
        if case is not self._case or quantity not in self._outcomes:
            fewer = tuple(one for one in self._quantities if not one.takes_tangents)
            are_enough = quantity in fewer and case.families & _WITHOUT_TANGENTS
            self._outcomes = self._run_together(case, fewer if are_enough else self._quantities)
            self._case = case
        return self._outcomes[quantity]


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
