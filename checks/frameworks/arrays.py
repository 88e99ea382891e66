"""The half of an adapter that knows no function: it puts arrays on a device, lays them out and compares them."""

import abc
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from checks.core.layouts import AnyLayout, Layout, Order, Storage, Strides, far_apart, lay_out
from checks.frameworks.jax import devices
from checks.frameworks.numbers import Numbers
from refops.toolkit import to_numpy


class Arrays(abc.ABC):
    """A framework's arrays on one device. Constructing it raises UsageError if the device is missing."""

    device_kinds: ClassVar[tuple[str, ...]] = ("cpu", "gpu")
    strided: ClassVar[bool] = True  # whether its arrays can have strides
    keeps_state: ClassVar[bool] = True  # whether its arrays can be written to, and so carry something between calls
    xp: Any = np  # its array functions
    index_dtype: ClassVar[str] = "int32"
    _is_poisoned = False

    def __init__(self, device: str) -> None:
        self.device, self._device = device, self.find_device(device)

    @staticmethod
    @abc.abstractmethod
    def find_device(device: str) -> Any:
        """The framework's own object for it."""

    @staticmethod
    def gpu_name(device: str) -> str:
        return ""

    @staticmethod
    @abc.abstractmethod
    def place_of(x: Any) -> str:
        """The device that an array is on."""

    def free_gpu_memory(self) -> float:
        """The bytes that the framework could still allocate on its GPU."""
        return devices.free_memory(self.device)

    @abc.abstractmethod
    def put(self, x: np.ndarray) -> Any:
        """A copy on the device."""

    def view(self, buffer: Any, storage: Storage) -> Any:
        """The array that `storage` describes, in `buffer`. Frameworks that have strides define this."""
        raise NotImplementedError

    def empty(self, length: int, dtype: np.dtype) -> Any:
        """A buffer that is never touched, and so costs only addresses on the host."""
        raise NotImplementedError

    @staticmethod
    def layout_of(x: Any) -> AnyLayout:
        return Layout.DENSE

    @staticmethod
    def copy_of_an_example(x: Any) -> Any:
        """On its own device. It asks for a gradient if the example does."""
        return copy.deepcopy(x)

    def adopt(self, x: Any) -> Any:
        """A copy of an array of a case, which may be on the host or in JAX."""
        return self.copy(self.from_jax(x)) if self._is_here(x) else self.put(np.asarray(x))

    def laid_out(self, arrays: Sequence[Any], layouts: Sequence[AnyLayout]) -> list[Any]:
        """Copies of the arrays of a case, which are dense if it has no layouts."""
        if not layouts:
            return list(map(self.adopt, arrays))
        return [self._place(x, layout)[0] for x, layout in zip(arrays, layouts, strict=True)]

    def refill(self, own: Any, x: Any) -> None:
        """In place."""
        own[...] = self.adopt(x)

    def copy(self, own: Any) -> Any:
        return self.put(to_numpy(own))

    def has_same_bits(self, a: Any, b: Any) -> bool:
        return to_numpy(a).tobytes() == to_numpy(b).tobytes()

    def as_rows(self, arrays: Sequence[Any]) -> tuple[Any, Any]:
        """Array functions, and for these a table in float64 with each array as a row."""
        return np, np.stack([Numbers().wide(to_numpy(x)).ravel() for x in arrays])

    def kept(self, y: Any) -> Any:
        """A result that no later call can write to."""
        return self.copy(y) if self.keeps_state else y

    def are_identical(self, first: Sequence[Any], second: Sequence[Any]) -> bool:
        """Bit for bit, so that there is nothing to judge. The arrays may be its own, the host's or JAX's."""
        return len(first) == len(second) and all(map(self._is_identical, first, second))

    def _is_identical(self, a: Any, b: Any) -> bool:
        if a is None or b is None:
            return a is b
        if tuple(a.shape) != tuple(b.shape):
            return False
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
            return to_numpy(a).dtype == to_numpy(b).dtype and Arrays.has_same_bits(self, a, b)
        a, b = (self.from_jax(x) if isinstance(x, jax.Array) else x for x in (a, b))
        return a.dtype == b.dtype and self.has_same_bits(a, b)

    def from_jax(self, x: Any) -> Any:
        """Without a copy, where the framework can share memory."""
        return self.put(np.asarray(x))

    @staticmethod
    def to_jax(y: Any) -> Any:
        """Something that `jax.device_put` takes. Without a copy, where the framework can share memory."""
        return to_numpy(y)

    def _is_here(self, x: Any) -> bool:
        return isinstance(x, jax.Array) and x.dtype.kind != "c" and devices.place_of(x) == self.device

    @contextlib.contextmanager
    def _with_nan_after_each_argument(self) -> Iterator[None]:
        self._is_poisoned = True
        try:
            yield
        finally:
            self._is_poisoned = False

    def _place(self, x: Any, layout: AnyLayout, may_write: bool = False) -> tuple[Any, Callable[[], bool]]:
        """A copy on the device, and a test of whether it, or the memory around it, was written to without leave."""
        if not self.strided:
            return self.adopt(x), lambda: False
        if layout is Layout.FAR:
            layout = far_apart(np.asarray(x))
        if isinstance(layout, Order):
            layout = layout.strides(x.shape)
        if isinstance(layout, Strides):
            own = self._with_strides(x, layout)
        elif layout is Layout.DENSE and self._is_here(x):
            own = self.adopt(x)
        else:
            storage = lay_out(np.asarray(x), layout, self._is_poisoned)
            buffer = self.put(storage.buffer)
            return self.view(buffer, storage), lambda: storage.differs_from(to_numpy(buffer), may_write)
        return own, lambda: not may_write and not self._is_identical(own, x)

    def _with_strides(self, x: Any, layout: Strides) -> Any:
        storage = Storage(np.empty(0, x.dtype), x.shape, layout.strides, layout.offset)
        own = self.view(self.empty(storage.length, x.dtype), storage)
        once = tuple(slice(None if stride else 1) for stride in layout.strides)
        self.refill(own[(*once, ...)], x[once] if 0 in layout.strides else x)
        return own
