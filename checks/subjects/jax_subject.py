"""JAX functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.cases.case import Case
from checks.derivatives import measure
from checks.devices import device_name, jax_device
from checks.subjects.base import Outcome, Subject, unsupported_if

NO_RULE = (
    "can't apply forward-mode autodiff",
    "do not support jvp",
    "does not support jvp",
    "cannot be differentiated",
    "differentiation rule",
    "reverse-mode differentiation does not work",
    "transpose rule",
    "linearization failed",
)


def place_of(x: jax.Array) -> str:
    return " and ".join(
        sorted(device_name(d.platform, jax.local_devices(backend=d.platform).index(d)) for d in x.devices())
    )


class _Lowered:
    def __init__(self, lowered: Any, device: Any) -> None:
        self.lowered, text = lowered, lowered.as_text()
        self._key = object() if "callback" in text else (text, device)  # the text does not say which callback

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Lowered) and self._key == other._key


@functools.lru_cache(maxsize=16)
def _executable(program: _Lowered) -> Any:
    return program.lowered.compile()


class JaxSubject(Subject):
    """Each quantity is jitted by itself, with the user's own compiler settings."""

    strided = False
    _compile: Callable[..., Any] = staticmethod(jax.jit)

    def __init__(self, function: Callable[..., Any], device: str) -> None:
        super().__init__(function, device)
        self._device = jax_device(device)
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._programs: dict[Any, Callable[..., Any]] = {}

    @contextlib.contextmanager
    def _scope(self, arrays: Sequence[Any]) -> Iterator[None]:
        wide = any(x.dtype.name in ("float64", "complex128") for x in arrays)
        with jax.enable_x64(wide or jax.enable_x64.value), jax.default_device(self._device):
            with jax.debug_nans(False), jax.debug_infs(False):  # NaN is put in on purpose
                yield

    def _operands(self, case: Case, quantity: str) -> Any:
        cotangents = case.cotangents if quantity in ("grad", "grad2") else ()
        tangents = case.tangents if quantity in ("jvp", "grad2") else ()
        return jax.device_put((case.arrays, cotangents, tangents), self._device)

    def _program(self, quantity: str) -> Callable[..., Any]:
        if quantity not in self._programs:
            self._programs[quantity] = self._compile(functools.partial(measure, self.function, quantity))
        return self._programs[quantity]

    def run(self, case: Case, quantity: str) -> Outcome:
        with self._scope(case.arrays), contextlib.nullcontext() if quantity == "value" else unsupported_if(NO_RULE):
            operands = self._operands(case, quantity)
            outputs = self._program(quantity)(*operands)
            if not outputs and quantity == "value":
                raise TypeError("the function returned no array")
            return outcome_of(outputs, [i for i, x in enumerate(operands[0]) if x.is_deleted()])

    def from_jax(self, x: Any) -> Any:
        return x

    def _reused(self, name: str, *operands: Any) -> Any:
        """The function is traced afresh for each subject, but an identical program is not compiled again."""
        if name not in self._compiled:
            program = self._program("value") if name == "value" else self._compile(self._slopes)
            self._compiled[name] = (
                _executable(_Lowered(program.lower(*operands), self._device)) if hasattr(program, "lower") else program
            )
        return self._compiled[name](*operands)

    def _slopes(self, arrays: Sequence[Any]) -> Any:
        return measure(self.function, "grad", arrays, [jnp.full_like(arrays[0], -1)], ())

    def value(self, arrays: Sequence[Any]) -> Any:
        with self._scope(arrays):
            return self._reused("value", arrays, (), ())[0]

    def slopes(self, arrays: Sequence[Any]) -> Sequence[Any]:
        with self._scope(arrays), unsupported_if(NO_RULE):
            return self._reused("slopes", arrays)


def outcome_of(outputs: Sequence[Any], overwritten: Sequence[int] = ()) -> Outcome:
    places = [place_of(y) if isinstance(y, jax.Array) else "cpu" for y in outputs]
    return Outcome([np.asarray(y) for y in outputs], places, overwritten)


class EagerJaxSubject(JaxSubject):
    """Called as it is, for a function that cannot be jitted."""

    _compile = staticmethod(lambda function: function)
