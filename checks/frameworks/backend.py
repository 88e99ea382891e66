"""Where truth, tolerance and verdict are computed. The same code runs on the host, in NumPy, and on a device."""

import concurrent.futures
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from checks.core.formats import Format, join
from checks.frameworks.numbers import Numbers
from checks.program.program import Program
from refops.toolkit import widen


class Backend(Numbers):
    """The host. `jax.backend.Device` is a device, and `torch.backend.TorchBackend` serves a PyTorch reference."""

    fuses = False  # whether a chain of elementwise steps stores none of its intermediate results
    is_in_host_memory = True  # if so, `on_the_host` gives the same memory

    def widen(self, x: Any) -> Any:
        """Floats as float64, exactly."""
        return widen(x)

    def constant(self, x: Any) -> Any:
        """Like `widen`, for an array that is known before a program is traced."""
        return widen(x)

    def zeros(self, like: Any) -> Any:
        """In float64, if `like` is floating."""
        return self.widen(self.xp.zeros(like.shape, dtype=like.dtype))

    def hand_over(self, x: Any) -> Any:
        """A result, as an array of the backend that judges it."""
        return x

    def round(self, x: Any, format: Format) -> Any:
        return format.round(x)

    def join(self, real: Any, imag: Any) -> Any:
        return join(real, imag)

    def put(self, x: Any) -> Any:
        return np.asarray(x)

    def share(self, x: Any) -> Any:
        """Like `put`, for an array that nothing will write to. It need not be copied."""
        return self.put(x)

    def fetch(self, tree: Any) -> Any:
        """Its arrays on the host."""
        return tree

    def rows(self, x: Any, axis: Any, start: Any, count: int) -> Any:
        """Only a device judges in slices."""
        raise NotImplementedError

    def look_up(self, table: Any, positions: Any) -> Any:
        """The same positions in each row of the table."""
        return table.take(positions, 1)

    def moved(self, stack: Any, u: Any, eps: float, size: Any | None) -> Any:
        """stack · (1 + eps · u), or stack + size · u. The first layer of u is zero.

        Most of the host's time goes into this, and most of that into new memory. So a u that is no view is used up.
        """
        if size is not None:
            return stack + size * u
        if not u.flags.owndata or u.shape[1:] != stack.shape[1:]:
            return stack * (1 + eps * u)
        u *= eps
        u += 1
        u *= stack
        return u

    def scan(self, body: Callable[..., Any], state: Any, scanned: Any, reverse: bool) -> Any:
        """The host runs loops in Python instead."""
        raise NotImplementedError

    def occurrences(self, x: Any, length: int) -> Any:
        """How often each of the whole numbers below `length` occurs."""
        if not x.any():  # as with the marks of a sound result
            return np.eye(length, dtype=int)[0] * x.size
        return np.bincount(x.ravel(), minlength=length)

    def concatenated(
        self, total: int, function: Callable[[Any, int], list[Any]], at_once: int, threads: int
    ) -> list[Any]:
        """`function(first, count)` makes so many of `total` layers of each array. These are joined."""
        if at_once >= total:
            return function(0, total)

        def group(first: int) -> list[Any]:
            with self.scope():
                return function(first, min(at_once, total - first))

        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            groups = list((pool.map if threads > 1 else map)(group, range(0, total, at_once)))
        return list(map(np.concatenate, zip(*groups, strict=True)))

    def walk(
        self, program: Program, function: Callable[[Program, Any], Iterator[tuple[int, Any]]], key: Hashable, given: Any
    ) -> Iterator[tuple[int, Any]]:
        """`function(program, given)`. A model's device compiles it once for each `key` and each form of a program."""
        return function(program, given)

    def run(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        """`function(self, settings, *arrays)`. A device compiles it once for each (hashable) `settings`."""
        with self.scope():
            return function(self, settings, *arrays)

    def run_and_fetch(self, function: Callable[..., Any], settings: Any, *arrays: Any) -> Any:
        """Like `run`, for results of a few numbers each, which it brings to the host."""
        return self.run(function, settings, *arrays)


HOST = Backend()
