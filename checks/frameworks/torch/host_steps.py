"""The steps that `walker.py` gives to a hook. Their operands and results are NumPy arrays, on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from checks.core.formats import narrow
from checks.frameworks.steps import Stack, Step, StepKind, aligned, depth_of, draw
from checks.frameworks.torch.memory import View
from checks.frameworks.torch.steps import COMPARISONS, AtenStep, format_of, outputs_of, tensors_in
from checks.frameworks.torch.tensors import numpy_dtype, to_torch, wide_dtype
from refops.toolkit import to_numpy, widen


class TorchStep(AtenStep):
    """It has run already, when the hook gets it. It keeps none of the tensors."""

    def __init__(self, func: Any, args: Any, kwargs: Any, outputs: Sequence[torch.Tensor]) -> None:
        super().__init__(func, args, kwargs, outputs)
        self._results = [to_numpy(y).copy() for y in outputs]
        leaves, self._tree = pytree.tree_flatten((args, kwargs))
        self._devices = {i: x.device for i, x in enumerate(leaves) if tensors_in(x)}
        self._settings = [None if i in self._devices else x for i, x in enumerate(leaves)]
        self._dtypes = [numpy_dtype(x.dtype) for x in tensors_in(leaves)]

    def results(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._results

    def _call(self, arrays: Sequence[np.ndarray], setting: Callable[[Any], Any]) -> list[np.ndarray]:
        leaves = list(map(setting, self._settings))
        for (i, device), x in zip(self._devices.items(), arrays, strict=False):
            leaves[i] = to_torch(x, device)
        args, kwargs = pytree.tree_unflatten(leaves, self._tree)
        found = list(map(to_numpy, outputs_of(self._func, args, kwargs, self._func(*args, **kwargs))))
        # Shapes may follow the values, as after a boolean index. The later steps have those of the real run.
        return found if [y.shape for y in found] == [y.shape for y in self._results] else self._results

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._call(arrays, lambda x: x)

    def _run_once_wide(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        try:
            return self._call(arrays, lambda x: wide_dtype(x) if isinstance(x, torch.dtype) else x)
        except (RuntimeError, NotImplementedError):  # it has no float64 kernel
            return self.run(list(map(narrow, arrays, self._dtypes)))

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        if self.kind is StepKind.COMPARISON:
            return [COMPARISONS[self._plain](*aligned(stacks))]
        draws = [self._run_once_wide([draw(x, number) for x in stacks]) for number in range(depth_of(stacks))]
        return [widen(np.stack(each)) for each in zip(*draws, strict=True)]


class UnseenStep(Step):
    """Numbers that cannot be computed again: random ones, and those of a kernel that ATen does not see."""

    def __init__(self, name: str, kind: StepKind, outputs: Sequence[torch.Tensor]) -> None:
        self.name, self.kind, self.format = name, kind, format_of(outputs)
        self._results = [to_numpy(y).copy() for y in outputs]

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self._results

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        return [widen(y)[None] for y in self._results]


class Rearrangement(Step):
    """From what was written through some views, in that order, to what another one shows."""

    name, kind = "view", StepKind.EXACT

    def __init__(self, written: Sequence[View], read: View) -> None:
        self._written, self._read = written, read

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self.run_wide([x[None] for x in arrays], np)[0][0, ...]]

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        storages = np.zeros((depth_of(stacks), max(view.end for view in (*self._written, self._read))), stacks[0].dtype)
        for view, stack in zip(self._written, stacks, strict=True):
            view.within(storages)[...] = view.signed(stack)
        return [self._read.signed(self._read.within(storages).copy())]
