"""The recorder for a user's own model, which runs as it always does. Its kernels may be out of PyTorch's sight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from checks.frameworks.torch import ops
from checks.frameworks.torch.memory import View, whole_storage
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.private import storage_address
from checks.frameworks.torch.record import Recorder
from checks.frameworks.torch.steps import operands_of
from checks.frameworks.torch.tensors import is_plain, tensors_in
from checks.program.program import unseen
from checks.program.step import Interpreter, Value


def run_without_asserting(func: Any, args: Any, kwargs: Any) -> Any:
    """After an assertion on the GPU itself, the process could never use it again. So the host asserts first."""
    if ops.asserts_on_the_device(func) and args[0].is_cuda:
        if not TORCH.is_finite(args[0]):
            raise RuntimeError(f"{ops.plain_name(func)} was given a probability that is NaN or infinite")
        if args[0].dtype == torch.bool and not args[0]:
            raise RuntimeError(args[1] if len(args) > 1 else "an assertion failed")
    return func(*args, **kwargs)


class ModelRecorder(Recorder[Value]):
    """`tensors` are the user's own, with their names."""

    def __init__(
        self, interpreter: Interpreter[Value], tensors: Sequence[tuple[str, torch.Tensor]], on_a_gpu: bool
    ) -> None:
        super().__init__(interpreter, on_a_gpu)
        self._names = {storage_address(x): name for name, x in reversed(tensors)}
        self._contents: Any = WeakIdKeyDictionary()  # of each storage that no op has written, with their view

    def start(self, x: torch.Tensor, contents: torch.Tensor) -> None:
        """From here on, `x` has no history. It holds `contents`, which never change."""
        self.give(x, self.interpreter.argument(contents))
        self._contents[x.untyped_storage()] = View.of(x), contents

    def hand_out(self, x: torch.Tensor, is_the_first: bool) -> None:
        """Its numbers are about to leave PyTorch. `is_the_first` says that no other have since the last op."""

    def kernel(self, tensors: Sequence[torch.Tensor]) -> None:
        """Something unseen has read or written these."""
        for x in tensors:
            if self.memory.knows(x) and not self._is_unchanged(x):
                whole = whole_storage(x)
                self.give(whole, self.never_written(whole))

    def _is_unchanged(self, x: torch.Tensor) -> bool:
        view, contents = self._contents.get(x.untyped_storage(), (None, None))
        return view is not None and torch.equal(
            x.as_strided(view.shape, view.strides, view.offset), contents.to(x.dtype)
        )

    def _write(self, x: torch.Tensor, value: Value, is_new: bool) -> None:
        super()._write(x, value, is_new)
        self._contents.pop(x.untyped_storage(), None)

    def _compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        """What comes out of a nested or sparse tensor alone has been computed out of sight."""
        result = super()._compute(func, args, kwargs)
        is_from_another_layout = args and torch.is_tensor(args[0]) and not is_plain(args[0])
        if self.models_rounding and is_from_another_layout and not operands_of(func, args, kwargs):
            for y in tensors_in(result):
                self.give(y, self.never_written(y))
        return result

    def _placed(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return args, kwargs

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return run_without_asserting(func, args, kwargs)

    def _kept(self, x: torch.Tensor) -> torch.Tensor:
        """A parameter needs no copy: whatever the run writes to it is put back before the program is used."""
        return x if self._names.get(storage_address(x), "").startswith("parameter") else x.clone()

    def first_met(self, whole: torch.Tensor) -> Value:
        contents = self._kept(whole)
        self._contents[whole.untyped_storage()] = View.of(whole), contents
        return self.interpreter.argument(contents)

    def never_written(self, whole: torch.Tensor) -> Value:
        return unseen(self.interpreter, whole.clone())

    def _note_a_sparse_result(self, func: Any) -> None:
        """What is read from it later counts as the model has computed it."""
