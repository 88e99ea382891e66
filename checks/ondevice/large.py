"""One large result against its reference. Only counts and suspect elements reach the host."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from checks.dtypes import Accuracy, is_floating, limits
from checks.ondevice.bounds import Bound, compile_if_it_fits, widened, wrong_zero
from checks.ondevice.wobble import DeviceWobbler
from checks.truth.reference import Reference, float64_scope
from checks.truth.wobble import DRAWS, is_exact
from refops._oracle import widen

_PIECE = 2**20  # suspects are fetched from this many elements at a time


@dataclasses.dataclass(frozen=True)
class Worst:
    """What is left after the wobble has been paid for."""

    wrong: int
    swamped: int
    place: tuple[int, ...]
    actual: Any
    truth: Any
    units: float


class Large:
    """Built once for each reference and set of shapes, because it compiles."""

    def __init__(
        self, reference: Reference, y: Any, arrays: Sequence[Any], device: Any, precision: str | None, strict: bool
    ) -> None:
        self._reference, self._device, self._strict = reference, device, strict
        self._flushes = device.platform == "cpu"
        self.wide = [jax.ShapeDtypeStruct(x.shape, widen(np.empty(0, x.dtype)).dtype) for x in arrays]
        self.elementwise = reference.elementwise and all(x.shape in (y.shape, ()) for x in arrays)
        self.accuracy = Accuracy.of([x.dtype for x in (y, *arrays)], precision)
        exact = is_exact(reference.program("value", self.wide)) and not self.accuracy.reduced
        floor = self.accuracy.eps * (reference.absolute and not strict)
        self._bound = Bound(y.dtype, self.accuracy, exact, floor)
        self._compiled: dict[Any, Any] = {}

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with float64_scope(), jax.default_device(self._device):
            if function.__name__ not in self._compiled:
                self._compiled[function.__name__] = compile_if_it_fits(function, self._device, *arguments)
            return self._compiled[function.__name__](*arguments)

    def _pair(self, y: Array, arrays: Sequence[Array]) -> tuple[Array, Array]:
        truth = self._reference(*(widened(x, self._flushes) for x in arrays))
        return widened(y, self._flushes), jax.tree.leaves(truth)[0]

    def _loose(self, tight: Array) -> Array:
        if self._strict or self._bound.exact:
            return tight
        rows = (
            0
            if self.elementwise or not tight.ndim
            else jnp.where(jnp.isfinite(tight), tight, 0).mean(-1, keepdims=True)
        )
        flushed = limits(self._bound.dtype)[1] / self.accuracy.limit * (self._bound.dtype != "float16")
        return tight + rows + (self._bound.floor + flushed)

    def _unsettled(self, actual: Array, truth: Array, unit: Array) -> Array:
        return ~self._bound.clears(actual, truth, unit) | self._strict & wrong_zero(actual, truth)

    def _suspects(self, y: Array, arrays: Sequence[Array]) -> Array:
        actual, truth = self._pair(y, arrays)
        return self._unsettled(actual, truth, self._loose(self._bound.tight(truth)))

    def _any_suspect(self, y: Array, arrays: Sequence[Array]) -> Array:
        if not (self.elementwise and self._flushes and y.size > _PIECE):
            return self._suspects(y, arrays).any()
        # The CPU would store the float64 intermediates, so it takes a piece at a time.
        starts = jnp.arange(0, y.size, _PIECE)
        return lax.map(lambda start: self._piece(start, y, arrays)[0].any(), starts).any()

    def is_cleared(self, y: Array, arrays: Sequence[Array]) -> bool:
        """Whether the cheap bound settles every element."""
        return not self._call(self._any_suspect, y, arrays)

    def _piece(self, start: Array, y: Array, arrays: Sequence[Array]) -> tuple[Array, list[Array]]:
        size = min(_PIECE, y.size)
        y, *arrays = cut = [
            lax.dynamic_slice(x.ravel(), [start], [size]) if x.ndim else jnp.broadcast_to(x, size) for x in (y, *arrays)
        ]
        return self._suspects(y, arrays), cut

    def _count_in_piece(self, start: Array, y: Array, arrays: Sequence[Array]) -> Array:
        return self._piece(start, y, arrays)[0].sum()

    def _gathered(self, start: Array, y: Array, arrays: Sequence[Array]) -> list[Array]:
        suspect, cut = self._piece(start, y, arrays)
        (places,) = jnp.nonzero(suspect, size=suspect.size)
        return [places, *(x[places] for x in cut)]

    def suspects(self, y: Array, arrays: Sequence[Array]) -> Iterator[list[np.ndarray]]:
        """For an elementwise op: flat positions, results and arguments of the unsettled elements, piece by piece."""
        for start in range(0, y.size, _PIECE):
            start = max(min(start, y.size - _PIECE), 0)
            if count := int(self._call(self._count_in_piece, np.int64(start), y, arrays)):
                with float64_scope():
                    room = 1 << (count - 1).bit_length()  # few distinct lengths, so few compilations
                    places, *rest = (
                        np.asarray(x[:room])[:count] for x in self._call(self._gathered, np.int64(start), y, arrays)
                    )
                yield [places + start, *rest]

    def _with_wobble(self, y: Array, arrays: Sequence[Array]) -> dict[str, Array]:
        actual, truth = self._pair(y, arrays)
        program, wide = self._reference.program("value", self.wide), [widened(x, self._flushes) for x in arrays]

        def draw(seed: Array, spread: Array) -> Array:
            wobbler = DeviceWobbler(self.accuracy.eps, jax.random.key(seed))
            return jnp.maximum(spread, wobbler(program, wide)[0].spread())

        wobble = jnp.zeros(truth.shape)
        if is_floating(truth) and not self._bound.exact:
            wobble = lax.fori_loop(0, DRAWS, draw, wobble)
        tight, size = self._bound.tight(truth) + wobble, jnp.where(jnp.isfinite(truth), jnp.abs(truth), 0)
        swamped = jnp.isfinite(truth) & ~(self.accuracy.limit * tight <= size.max(initial=1) / 2)
        unit = self._loose(tight) + jnp.where(swamped & jnp.isfinite(wobble), wobble, 0).max()
        wrong = self._unsettled(actual, truth, jnp.where(jnp.isnan(unit), jnp.inf, unit))
        units = jnp.where(wrong, jnp.nan_to_num(jnp.abs(actual - truth) / unit, nan=jnp.inf), -1).ravel()
        at = jnp.argmax(units)
        found = {"wrong": wrong.sum(), "swamped": (swamped & ~wrong).sum(), "at": at, "units": units[at]}
        return found | {"actual": actual.ravel()[at], "truth": truth.ravel()[at]}

    def worst(self, y: Array, arrays: Sequence[Array]) -> Worst:
        found = {name: x.item() for name, x in jax.device_get(self._call(self._with_wobble, y, arrays)).items()}
        return Worst(place=tuple(map(int, np.unravel_index(found.pop("at"), y.shape))), **found)


large_for = functools.lru_cache(maxsize=16)(Large)
