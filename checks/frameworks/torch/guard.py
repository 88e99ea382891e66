"""What a user's model runs under. It puts back whatever the run overwrites, and notices unseen kernels."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from checks.frameworks.torch import hooks, ops, private
from checks.frameworks.torch.memory import whole_storage
from checks.frameworks.torch.model_record import ModelRecorder, run_without_asserting
from checks.frameworks.torch.modes import EachOp
from checks.frameworks.torch.private import storage_address
from checks.frameworks.torch.steps import operands_of
from checks.frameworks.torch.tensors import is_plain, tensors_in


class Guard:
    """`tensors` are the user's own, with their names. The `recorder`, if there is one, gets every op."""

    def __init__(self, tensors: Sequence[tuple[str, torch.Tensor]], recorder: ModelRecorder[Any] | None) -> None:
        self._users = {storage_address(x): (name, x) for name, x in reversed(tensors)}
        self._recorder = recorder
        self._before: dict[int, torch.Tensor] = {}
        self._handed: list[torch.Tensor] = []
        self._unwritten: set[int] = set()
        self._is_paused = False

    @property
    def overwritten(self) -> list[torch.Tensor]:
        return [self._users[address][1] for address in self._before]

    def changed(self) -> list[torch.Tensor]:
        """Those that an op or a kernel could have overwritten, and did."""
        pairs = zip(self.overwritten, self._before.values(), strict=True)
        return [x for x, old in pairs if not torch.equal(whole_storage(x).view(torch.uint8), old.view(torch.uint8))]

    def save(self, x: torch.Tensor) -> None:
        address = storage_address(x)
        if address in self._users and address not in self._before:
            self._before[address] = whole_storage(x).clone()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            for address, before in self._before.items():
                storage = self._users[address][1].untyped_storage()
                torch.empty(0, dtype=before.dtype, device=before.device).set_(storage)[: len(before)] = before

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with hooks.handouts(self._notice_handout), EachOp(self._op):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For refops' own work between the model's ops."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            with private.no_dispatch_modes(), private.no_function_modes(), private.no_autocast(), torch.no_grad():
                yield
        finally:
            self._is_paused = was_paused

    def _notice_handout(self, x: torch.Tensor, is_writable: bool) -> None:
        if self._is_paused or not is_plain(x) or private.is_inside_a_transform():
            return
        with self.paused():
            if self._recorder:
                self._recorder.hand_out(x, is_the_first=not self._handed)
            if is_writable and not any(x is other for other in self._handed):
                self._handed.append(x)
                if not self._users.get(storage_address(x), ("",))[0].startswith("parameter"):
                    self.save(x)

    def settle(self, read: Sequence[torch.Tensor] = ()) -> None:
        """A kernel has run if memory was handed out, or if memory is `read` that no op has written."""
        if self._unwritten:
            self._handed += [x for x in read if storage_address(x) in self._unwritten]
        if self._handed:
            handed, self._handed = self._handed, []
            self._unwritten.difference_update(map(storage_address, handed))
            if self._recorder:
                self._recorder.kernel(handed)

    def _op(self, func: Any, args: Any, kwargs: Any) -> Any:
        was_paused, self._is_paused = self._is_paused, True
        try:
            for x in ops.written_by(func, args, kwargs):
                self.save(x)
                self._unwritten.discard(storage_address(x))
            if not self._recorder:
                return run_without_asserting(func, args, kwargs)
            self.settle(operands_of(func, args, kwargs))
            result = self._recorder.op(func, args, kwargs)
        finally:
            self._is_paused = was_paused
        if ops.allocates(func):
            self._unwritten.update(map(storage_address, tensors_in(result)))
        elif self._unwritten:
            self._unwritten.difference_update(map(storage_address, tensors_in(result)))
        return result
