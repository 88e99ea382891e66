"""The references themselves as the subject. Compiling dominates, so all quantities of a shape share one program."""

from collections.abc import Sequence
from typing import Any

import jax

from checks.cases.case import Case
from checks.derivatives import measure
from checks.subjects import cache
from checks.subjects.base import Outcome
from checks.subjects.jax_subject import JaxSubject, outcome_of
from checks.truth.reference import Reference, signature_of


class ReferenceSubject(JaxSubject):
    def __init__(self, reference: Reference, device: str, quantities: Sequence[str]) -> None:
        super().__init__(reference, device)
        self._quantities, self._identity = quantities, (reference.name, reference.settings, quantities)
        self._latest: tuple[Case | None, Any] = (None, None)

    def _build(self, operands: Any) -> Any:
        def everything(*operands: Any) -> dict[str, Any]:
            return {quantity: measure(self.function, quantity, *operands) for quantity in self._quantities}

        options: Any = {"xla_gpu_autotune_level": 0} if self.device.startswith("gpu") else None
        return jax.jit(everything, keep_unused=True).lower(*operands).compile(options)

    def run(self, case: Case, quantity: str) -> Outcome:
        if self._latest[0] is not case:
            with self._scope(case.arrays):
                operands = self._operands(case, "grad2")
                if (key := signature_of(operands)) not in self._programs:
                    self._programs[key] = cache.compiled(
                        (self._identity, key), self._device, lambda: self._build(operands)
                    )
                self._latest = case, self._programs[key](*operands)
        return outcome_of(self._latest[1][quantity])
