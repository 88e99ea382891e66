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
from checks.core.layouts import AnyLayout, Layout
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function, Pullback
from checks.frameworks.jax import devices
from checks.frameworks.jax.bound import JaxBound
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
_MOST_FETCHED = 2**22  # elements that are compared on the host, which is quicker than compiling for them


@jax.jit
def _are_equal(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.array_equal(a, b, equal_nan=True)


def needs_x64(arrays: Sequence[Any]) -> bool:
    return any(x.dtype in (np.float64, np.complex128) for x in arrays)


def no_rule_for(quantity: Quantity) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if quantity is Quantity.VALUE else no_rule_if(_NO_RULE, _BROKEN_RULE)


class JaxFunction(Function):
    """Each quantity is jitted by itself, with the user's own compiler settings."""

    library = "JAX"
    strided = False
    compiles = True
    keeps_state = False
    is_jitted = True
    xp = jnp
    find_device = staticmethod(devices.jax_device)
    bound_class = JaxBound
    bound: JaxBound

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

    def _place(self, x: Any, layout: AnyLayout, may_write: bool = False) -> tuple[Any, Callable[[], bool]]:
        """The only way to write to a JAX array is to donate it."""
        own = self.adopt(x)
        return own, lambda: not may_write and own.is_deleted()

    def copy(self, own: Any) -> Any:
        with jax.enable_x64(self._x64 or needs_x64([own])):
            return jax.device_put(own, self._device, may_alias=False)

    def has_same_bits(self, a: Any, b: Any) -> bool:
        if a.size <= _MOST_FETCHED:
            return np.asarray(a).tobytes() == np.asarray(b).tobytes()
        with devices.plain_settings(self._device):
            return bool(_are_equal(a, b))

    def begin(self, arrays: Sequence[Any], chosen: Sequence[int]) -> tuple[list[Any], Pullback]:
        """JAX keeps nothing between the passes, so each backward pass has a forward pass of its own."""
        gradient = self._compile(functools.partial(measure, self.flat, Quantity.GRAD, chosen=tuple(chosen)))

        def pull(cotangents: Sequence[np.ndarray], layout: Layout) -> Sequence[Any]:
            with self._settings(arrays), no_rule_for(Quantity.GRAD):
                return gradient(Operands(arrays, list(map(self.adopt, cotangents)))).derivatives

        return self.value(list(map(self.copy, arrays))).values, pull

    def from_jax(self, x: Any) -> Any:
        return x

    @staticmethod
    def to_jax(y: Any) -> Any:
        return y

    def flat(self, *arrays: Any) -> list[Any]:
        """The function from its arrays to a flat list."""
        outputs = self._results(arrays, jax.tree.leaves)
        if not outputs:
            raise TypeError("the function returned no array")
        return [y if hasattr(y, "dtype") else jnp.asarray(y) for y in outputs]

    def _compile(self, function: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
        return jax.jit(function) if self.is_jitted else function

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

    is_jitted = False
