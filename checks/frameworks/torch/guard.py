"""The mode under which a user's model runs. It puts back whatever the run overwrites, and notices unseen kernels."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from checks.frameworks.torch import patches, steps
from checks.frameworks.torch.memory import whole_storage
from checks.frameworks.torch.modes import ALLOCATIONS, Mode, only_takes_a_view
from checks.frameworks.torch.numbers import TORCH
from checks.frameworks.torch.steps import plain_name, tensors_in

# These assert on the GPU itself, after which the process could never use it again.
_ASSERTING = ("multinomial", "binary_cross_entropy", "_assert_async")


def address_of(x: torch.Tensor) -> int:
    """Of its storage. It is another's once that has been freed."""
    return torch._C._storage_address(x)


class Guard(Mode):
    """`tensors` are the user's own, with their names. Subclasses define `_op` and `_kernel`."""

    def __init__(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        super().__init__()
        self._users = {address_of(x): (name, x) for name, x in reversed(tensors)}
        self._before: dict[int, torch.Tensor] = {}
        self._handed: list[torch.Tensor] = []
        self._unwritten: set[int] = set()
        self._is_paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """It is switched off anyway, and doing so again would double the cost of each op."""
        return False

    @property
    def overwritten(self) -> list[torch.Tensor]:
        return [self._users[address][1] for address in self._before]

    def changed(self) -> list[torch.Tensor]:
        """Those that an op or a kernel could have overwritten, and did."""
        pairs = zip(self.overwritten, self._before.values(), strict=True)
        return [x for x, old in pairs if not torch.equal(whole_storage(x).view(torch.uint8), old.view(torch.uint8))]

    def save(self, x: torch.Tensor) -> None:
        address = address_of(x)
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
        with patches.handouts(self._notice_handout), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For refops' own work between the model's ops."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                with torch.no_grad():
                    yield
        finally:
            self._is_paused = was_paused

    def _notice_handout(self, x: torch.Tensor, is_writable: bool) -> None:
        if self._is_paused or not tensors_in(x) or torch._C._are_functorch_transforms_active():
            return
        with self.paused():
            self._read(x)
            if is_writable and not any(x is other for other in self._handed):
                self._handed.append(x)
                if not self._users.get(address_of(x), ("",))[0].startswith("parameter"):
                    self.save(x)

    def settle(self, read: Sequence[torch.Tensor] = ()) -> None:
        """A kernel has run if memory was handed out, or if memory is `read` that no op has written."""
        if self._unwritten:
            self._handed += [x for x in read if address_of(x) in self._unwritten]
        if self._handed:
            handed, self._handed = self._handed, []
            self._unwritten.difference_update(map(address_of, handed))
            self._kernel(handed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if only_takes_a_view(func) or (type(self) is Guard and _is_harmless(func)):
            return func(*args, **kwargs or {})
        return self.watch(func, args, kwargs or {})

    def watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, operands = plain_name(func), tensors_in((args, kwargs))
        written = steps.outputs_of(func, args, kwargs, None)
        was_paused, self._is_paused = self._is_paused, True
        try:
            for x in written:
                self.save(x)
                self._unwritten.discard(address_of(x))
            self.settle(() if steps.takes_only_a_form(name) else operands)
            result = self._op(func, args, kwargs, operands, written)
        finally:
            self._is_paused = was_paused
        if name in ALLOCATIONS:
            self._unwritten.update(map(address_of, tensors_in(result)))
        elif self._unwritten:
            self._unwritten.difference_update(map(address_of, tensors_in(result)))
        return result

    def _op(self, func: Any, args: Any, kwargs: Any, operands: list[torch.Tensor], written: list[torch.Tensor]) -> Any:
        _require_no_assertion(func, args)
        return func(*args, **kwargs)

    def _read(self, x: torch.Tensor) -> None:
        """Its numbers are about to leave PyTorch."""

    def _kernel(self, tensors: list[torch.Tensor]) -> None:
        """Something unseen has read or written these."""


@functools.cache
def _is_harmless(func: Any) -> bool:
    name = plain_name(func)
    return bool(name) and not (func._schema.is_mutable or "batch_norm" in name or name in _ASSERTING)


def _require_no_assertion(func: Any, args: Any) -> None:
    name = plain_name(func)
    if name not in _ASSERTING or not args[0].is_cuda:
        return
    if not TORCH.is_finite(args[0]):
        raise RuntimeError(f"{name} was given a probability that is NaN or infinite")
    if name == "_assert_async" and not args[0]:
        raise RuntimeError(args[1] if len(args) > 1 else "an assertion failed")
