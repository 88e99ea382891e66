"""A reference that adds parts up in a float32 loop computes a sum, which no sound kernel rounds at every turn."""

from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.frameworks.steps import Hook, Stack, Step, StepKind, Value
from checks.frameworks.torch.steps import plain_name
from checks.frameworks.torch.wide_steps import Exact

_LONGEST_FORMULA = 3  # additions in a row. More than these, with nothing else reading between them, are a loop.


class Accumulators(Generic[Value]):
    """A residual stream or a recurrence's state is none, since other ops read it after each addition."""

    def __init__(self, hook: Hook[Value]) -> None:
        self._hook = hook
        self._additions: Any = WeakIdKeyDictionary()  # in a row, by the storage of their result
        self._totals: Any = WeakIdKeyDictionary()  # the storages of the results that were spared their rounding

    def revised(
        self, func: Any, operands: Sequence[torch.Tensor], result: torch.Tensor, step: Step, inputs: list[Value]
    ) -> list[Value]:
        """Marks a step that adds to an accumulator. Any other gets each total among its `inputs` rounded, once."""
        storages = [x.untyped_storage() for x in operands]
        before = [self._additions.pop(storage, 0) for storage in storages]
        if plain_name(func) == "add" and len(operands) == 2 and result.dtype in (torch.float32, torch.float64):
            self._additions[result.untyped_storage()] = 1 + max(before)
            if max(before) >= _LONGEST_FORMULA:
                step.in_float32 = self._totals[result.untyped_storage()] = True
                return inputs
        totals = [i for i, storage in enumerate(storages) if storage in self._totals]
        return [self._hook.step(_Stored(), [x])[0] if i in totals else x for i, x in enumerate(inputs)]


class _Stored(Exact):
    """A total, as a kernel may keep it in its own dtype."""

    name, kind = "total", StepKind.ARITHMETIC

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        return list(stacks)
