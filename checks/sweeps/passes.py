"""Feeds every chunk of bit patterns through the subject and the screen."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from checks.core.case import Like, Operands
from checks.core.devices import split
from checks.core.errors import Unsupported, UsageError, first_line
from checks.core.formats import Format, coarsest, formats_of
from checks.core.result import Observation
from checks.core.words import Kind, Mode, Quantity, Verdict
from checks.frameworks.function import Evaluation, Function
from checks.frameworks.jax.backend import Device
from checks.judge import assertions
from checks.kernels.job import Job
from checks.kernels.subject import Announce
from checks.sweeps import screen
from checks.sweeps.screen import WIDEST_ROW, Screen
from checks.truth.computation import Computation
from checks.truth.expected import computation_of

_CHUNK = {"cpu": 2**21, "gpu": 2**27}  # elements on one device at a time
_UNFUSED = 8  # times the memory, for a reference whose steps are not compiled into one program
_BYTES = 96  # for each of them: arguments, results, and float64 intermediates that do not fuse
NO_CEILING = 2**64 - 1


class Misshapen(Exception):
    """A result that cannot be screened."""

    def __init__(self, seen: Observation) -> None:
        self.seen = seen


class TooCoarse(Exception):
    """A result of a dtype that is coarser than the sweep allows for."""

    def __init__(self, format: Format) -> None:
        self.format = format


def _power_of_two_up_to(n: float) -> int:
    return 1 << (max(int(n), 1).bit_length() - 1)


@functools.lru_cache(maxsize=8)
def _screen(
    value: Computation, gradient: Computation, dtype: np.dtype, arity: int, devices: tuple[Device, ...], chunk: int
) -> Screen:
    mesh = Mesh(np.array([backend.device for backend in devices]), ("patterns",))
    width = WIDEST_ROW if dtype.itemsize * arity > 2 else 1  # 2^16 patterns are few enough to keep each
    sharding = NamedSharding(mesh, PartitionSpec("patterns"))
    return Screen(value, gradient, dtype, arity, chunk // width, width, devices[0], sharding)


class Passes:
    """`table[output, line, row]` holds what the screen found; output 0 is the value, the others are gradients.

    `functions` are the subject on each device. Chunks are `parts` times smaller than usual.
    """

    def __init__(self, job: Job, functions: Sequence[Function], span: range, announce: Announce, parts: int) -> None:
        self.span, self._announce = span, announce
        self._functions = functions[: _power_of_two_up_to(len(functions))]  # so that they divide every chunk
        self._backends = tuple(Device(function.device) for function in self._functions)
        first, arity, dtype = functions[0], len(functions[0].call.arrays), np.dtype(job.dtype)
        usual = _CHUNK[split(first.device)[0]] // parts // (1 if job.truth.is_traced else _UNFUSED)
        room = min(backend.free_memory() for backend in self._backends) / job.sharers / _BYTES
        chunk = _power_of_two_up_to(min(usual, room))
        if chunk < WIDEST_ROW:
            raise UsageError(
                f"A sweep needs {WIDEST_ROW * _BYTES / 2**20:.0f} MiB on {first.device}. Free some memory."
            )
        self._chunk = min(chunk * len(self._functions), len(span))
        like = [Like((2,), dtype)] * arity
        computations = [computation_of(job.truth, one, like, job.precision) for one in (Quantity.VALUE, Quantity.GRAD)]
        self.screen = _screen(*computations, dtype, arity, self._backends, self._chunk)
        self._lacking = {} if job.order else {Mode.TRAINING: ""}  # why a mode is not run
        if not first.has_inference_mode:
            self._lacking[Mode.INFERENCE] = ""
        self._differs: dict[Mode, dict[int, Any]] = {mode: {} for mode in Mode}  # from the plain value, by chunk
        self._kept_cotangent: Any = None
        self.faults: dict[Kind, Observation] = {}  # that leave the numbers to be judged

    @property
    def no_gradient(self) -> str:
        """Why the subject has none, if one was asked for."""
        return self._lacking.get(Mode.TRAINING, "")

    def _evaluate(self, number: int, mode: Mode | None) -> Evaluation:
        """On fresh arguments each time, in case the subject writes to them."""
        quantity = Quantity.GRAD if mode is Mode.TRAINING else Quantity.VALUE
        given = Operands(self.screen.make(self._start(number)), [self._cotangent()] if mode is Mode.TRAINING else [])
        values, gradients = [], []
        for i, (function, backend) in enumerate(zip(self._functions, self._backends, strict=True)):
            self._announce("sweep", quantity, self._functions[0].device)
            shard = given.map(lambda x, i=i: x.addressable_data(i))  # type: ignore[misc]
            found = function.evaluate(quantity, shard.map(function.from_jax), inference=mode is Mode.INFERENCE)
            values.append(self._fetch(function, backend, found.values[:1], shard.arrays[0]))
            gradients.append(self._fetch(function, backend, found.derivatives, shard.arrays[0]))
        whole = functools.partial(jax.make_array_from_single_device_arrays, (self._chunk,), self.screen.sharding)
        return Evaluation(
            *([whole(list(each)) for each in zip(*shards, strict=True)] for shards in (values, gradients))
        )

    def _cotangent(self) -> jax.Array:
        """One serves all chunks, unless the subject's arrays are views of memory that it could write to."""
        if self._kept_cotangent is None or self._functions[0].strided:
            self._kept_cotangent = self.screen.make_cotangent()
        return self._kept_cotangent

    def _fetch(self, function: Function, backend: Device, results: Sequence[Any], like: Any) -> list[jax.Array]:
        if problem := assertions.wrong_place([function.place_of(y) for y in results if y is not None], backend.name):
            self.faults[Kind.DEVICE] = Observation(Verdict.FAIL, Kind.DEVICE, problem)
        with backend.scope():
            found = [backend.xp.zeros(like.shape, like.dtype) if y is None else function.to_jax(y) for y in results]
            found = list(map(backend.put, found))
            if problem := assertions.wrong_shape(found, [like] * len(found)):
                raise Misshapen(Observation(Verdict.FAIL, Kind.SHAPE, problem))
            if problem := assertions.wrong_dtype(found, [[like.dtype]] * len(found)):
                if not self.screen.value.reference.spec.outputs.any_dtype:
                    self.faults[Kind.DTYPE] = Observation(Verdict.FAIL, Kind.DTYPE, problem)
                returned = coarsest(formats_of(found))
                if returned and not returned.only_stores and returned.eps > self.screen.value.precision.eps:
                    raise TooCoarse(returned)
                found = [y.real.astype(like.dtype) for y in found]
        return found

    def _start(self, number: int) -> np.uint32:
        return np.uint32(self.span.start + number * self._chunk)

    def _results(self, number: int, only: Mode | None) -> list[jax.Array]:
        """The value and the gradients, or else the value in the mode `only`."""
        results = self._evaluate(number, only).values
        if only:
            return results
        for mode in Mode:
            if mode in self._lacking:
                continue
            try:
                values, gradients = self._evaluate(number, mode)
            except Unsupported as error:
                if self._differs[mode]:  # it has worked before
                    raise RuntimeError(str(error)) from error
                self._lacking[mode] = first_line(error)
                continue
            self._differs[mode][number] = screen.differ(results[0], values[0])
            results = [*results, *gradients]
        return results

    def rows_that_differ(self, mode: Mode) -> np.ndarray:
        """Those of the chunks whose value in this mode is not the plain one, bit for bit."""
        chunks = [bool(self._differs[mode].get(number, False)) for number in range(len(self.span) // self._chunk)]
        return np.repeat(chunks, self.screen.rows)

    def table(self, ceilings: np.ndarray | None = None, only: Mode | None = None) -> np.ndarray:
        """Only keys below a row's ceiling are considered, so a further pass finds the next worst of each open row."""
        rows, chunks = self.screen.rows, len(self.span) // self._chunk
        if ceilings is None:
            ceilings = np.full((1 + self.screen.arity, rows * chunks), NO_CEILING, "uint64")
        found: dict[int, Any] = {}
        for number in np.flatnonzero(ceilings.reshape(len(ceilings), chunks, rows).any((0, 2))).tolist():
            previous, results = next(reversed(found), None), self._results(number, only)
            with self.screen.backend.scope():
                found[number] = self.screen.reduce(self._start(number), results, ceilings[:, number * rows :][:, :rows])
            if previous is not None:  # waiting one chunk behind bounds the memory, and keeps the device busy
                found[previous] = np.asarray(found[previous])
        blank = np.zeros(next(iter(found.values())).shape, "uint64")
        return np.concatenate([np.asarray(found.get(number, blank)) for number in range(chunks)], -1)
