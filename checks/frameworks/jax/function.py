"""The adapter for JAX functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.core.call import Call
from checks.core.case import Operands
from checks.core.errors import no_rule_if
from checks.core.layouts import Layout
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function
from checks.frameworks.jax import devices
from checks.frameworks.jax.derivatives import measure

NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)  # what a function that cannot be traced raises
_NO_RULE = (
    "can't apply forward-mode autodiff",
    "do not support jvp",
    "does not support jvp",
    "cannot be differentiated",
    "differentiation rule",
    "reverse-mode differentiation does not work",
    "transpose rule",
    "linearization failed",
)
_BROKEN_RULE = ("translation rule",)  # the rule exists, but does not compile for this device


def needs_x64(arrays: Sequence[Any]) -> bool:
    return any(x.dtype in (np.float64, np.complex128) for x in arrays)


def no_rule_for(quantity: Quantity) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if quantity is Quantity.VALUE else no_rule_if(_NO_RULE, _BROKEN_RULE)


class JaxFunction(Function):
    """Each quantity is jitted by itself, with the user's own compiler settings."""

    library = "JAX"
    strided = False
    compiles = True
    find_device = staticmethod(devices.jax_device)

    def __init__(self, fn: Callable[..., Any], call: Call, device: str) -> None:
        super().__init__(fn, call, device)
        self._x64 = jax.enable_x64.value
        self._compiled: dict[Quantity, Callable[..., Evaluation]] = {}

    @staticmethod
    def gpu_name(device: str) -> str:
        return devices.jax_device(device).device_kind

    @staticmethod
    def place_of(x: Any) -> str:
        return devices.place_of(x) if isinstance(x, jax.Array) else "cpu"

    def put(self, x: np.ndarray) -> Any:
        with jax.enable_x64(self._x64 or needs_x64([x])):
            return jax.device_put(x, self._device)

    def _place(self, x: np.ndarray, layout: Layout) -> tuple[Any, Callable[[], bool]]:
        """The only way to write to a JAX array is to donate it."""
        own = self.put(x)
        return own, own.is_deleted

    def from_jax(self, x: Any) -> Any:
        return x

    @staticmethod
    def to_jax(y: Any) -> Any:
        return y

    def flat(self, *arrays: Any) -> list[Any]:
        """The function from its arrays to a flat list."""
        args, kwargs = self.call.rebuild(arrays)
        outputs = jax.tree.leaves(self.fn(*args, **kwargs))
        if not outputs:
            raise TypeError("the function returned no array")
        return [y if hasattr(y, "dtype") else jnp.asarray(y) for y in outputs]

    def _compile(self, function: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
        return jax.jit(function)

    @contextlib.contextmanager
    def _settings(self, arrays: Sequence[Any]) -> Iterator[None]:
        with jax.enable_x64(self._x64 or needs_x64(arrays)), jax.default_device(self._device):
            with jax.debug_nans(False), jax.debug_infs(False):
                yield

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        if quantity not in self._compiled:
            self._compiled[quantity] = self._compile(functools.partial(measure, self.flat, quantity))
        with self._settings(operands.arrays), no_rule_for(quantity):
            return self._compiled[quantity](operands)


class EagerJaxFunction(JaxFunction):
    """Called as it is, for a function that cannot be jitted."""

    def _compile(self, function: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
        return function
