"""Feeds every chunk of bit patterns through the subject and the reducing kernel."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from checks.devices import jax_device
from checks.dtypes import Accuracy
from checks.errors import Unsupported, UsageError
from checks.job import Job
from checks.judge import assertions
from checks.ondevice.bounds import Bound, free_memory
from checks.subjects import place_of
from checks.subjects.base import Subject
from checks.sweeps.kernel import Kernel
from checks.truth.reference import Reference, float64_scope
from checks.truth.wobble import is_exact

_CHUNK = {"cpu": 2**21, "gpu": 2**27}  # elements on one device at a time
_BYTES = 96  # for each of them: arguments, results, and float64 intermediates that do not fuse
_WIDTH = 2**15


class Misshapen(Exception):
    """A result of the wrong shape, dtype or device. The arguments are the kind and the message."""


@functools.lru_cache(maxsize=8)
def _kernel(reference: Reference, dtype: np.dtype, arity: int, devices: tuple[str, ...], chunk: int) -> Kernel:
    scalars, accuracy = [np.empty((), float)] * arity, Accuracy.of([dtype])
    value = Bound(dtype, accuracy, is_exact(reference.program("value", scalars)), accuracy.eps * reference.absolute)
    sharding = NamedSharding(Mesh(np.array(list(map(jax_device, devices))), ("patterns",)), PartitionSpec("patterns"))
    width = _WIDTH if dtype.itemsize * arity > 2 else 1
    return Kernel(
        reference, dtype, arity, chunk // width, width, (value, Bound(dtype, accuracy, floor=accuracy.eps)), sharding
    )


class Passes:
    """`table[quantity, statistic, row]` holds what the kernel found; quantity 0 is the value, the others gradients."""

    def __init__(
        self, job: Job, arity: int, span: range, announce: Callable[[str, str, str], None], split: int = 1
    ) -> None:
        self.span, self._announce = span, announce
        # A power of two of devices divides every chunk.
        self._devices = job.devices[: 1 << len(job.devices).bit_length() - 1]
        kind = self._devices[0][:3]
        free = min(free_memory(jax_device(device)) for device in self._devices) / job.sharers
        chunk = min(_CHUNK[kind] // split, 1 << max(int(min(free, 2**50) / _BYTES), 1).bit_length() - 1)
        if chunk < _WIDTH:
            raise UsageError(
                f"A sweep needs {_WIDTH * _BYTES / 2**20:.0f} MiB on {self._devices[0]}. Free some memory."
            )
        self._chunk = min(chunk * len(self._devices), len(span))
        self.kernel = _kernel(job.truth, np.dtype(job.dtype), arity, self._devices, self._chunk)
        self._subjects: list[Subject] = [job.subject(device) for device in self._devices]
        self.no_gradient = "" if job.order else "It was not asked for."

    def _call(self, quantity: str, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        shards = []
        for i, (subject, device) in enumerate(zip(self._subjects, self._devices, strict=True)):
            self._announce("sweep", quantity, self._devices[0])
            own = [subject.from_jax(x.addressable_data(i)) for x in arrays]
            outputs = [subject.value(own)] if quantity == "value" else subject.slopes(own)
            if problem := assertions.wrong_place([place_of(y) or "cpu" for y in outputs], device):
                raise Misshapen("device", problem)
            with jax.enable_x64(True):
                shards.append([jax.device_put(subject.to_jax(y), jax_device(device)) for y in outputs])
            due = [arrays[0].addressable_data(i)] * len(outputs)
            if problem := assertions.wrong_shape(shards[-1], due):
                raise Misshapen("shape", problem)
            if problem := assertions.wrong_dtype(shards[-1], [[x.dtype] for x in due]):
                raise Misshapen("dtype", problem)
        return [
            jax.make_array_from_single_device_arrays(arrays[0].shape, arrays[0].sharding, list(each))
            for each in zip(*shards, strict=True)
        ]

    def _run(self, number: int, ceilings: np.ndarray) -> jax.Array:
        start = np.uint32(self.span.start + number * self._chunk)
        results = self._call("value", self.kernel.make(start))
        if not self.no_gradient:
            try:  # on fresh arguments, in case the subject wrote to the first
                results += self._call("grad", self.kernel.make(start))
            except Unsupported as error:
                self.no_gradient = str(error).splitlines()[0]
        with float64_scope():
            return self.kernel.reduce(start, results, ceilings)

    def table(self, ceilings: np.ndarray | None = None) -> np.ndarray:
        """Only keys below a row's ceiling are considered, so a further pass finds the next worst of each open row."""
        rows, chunks = self.kernel.rows, len(self.span) // self._chunk
        if ceilings is None:
            ceilings = np.full((1 + self.kernel.arity, rows * chunks), 2**64 - 1, "uint64")
        wanted: Iterable[int] = np.flatnonzero(ceilings.reshape(len(ceilings), chunks, rows).any((0, 2))).tolist()
        found: dict[int, Any] = {}
        for number in wanted:
            previous = next(reversed(found), None)
            found[number] = self._run(number, ceilings[:, number * rows : (number + 1) * rows])
            if previous is not None:  # waiting one chunk behind bounds the memory, and keeps the device busy
                found[previous] = np.asarray(found[previous])
        blank = np.zeros(next(iter(found.values())).shape, "uint64")
        return np.concatenate([np.asarray(found.get(number, blank)) for number in range(chunks)], -1)
