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
from checks.core.devices import is_gpu
from checks.core.errors import no_rule_if
from checks.core.layouts import AnyLayout, Layout
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation, Function, Pullback
from checks.frameworks.jax import devices, shards
from checks.frameworks.jax.bound import JaxBound
from checks.frameworks.jax.derivatives import measure
from refops.toolkit import enable_x64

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
    untraceable: Exception | None = None  # what it raises under jit, if that is why it is not jitted
    xp = jnp
    find_device = staticmethod(devices.jax_device)
    bound_class = JaxBound
    bound: JaxBound

    def __init__(self, fn: Callable[..., Any], call: Call, device: str) -> None:
        super().__init__(fn, call, device)
        self._x64 = jax.enable_x64.value
        self._compiled: dict[Quantity, Callable[..., Evaluation]] = {}
        self._meshes: list[Any] | None = None  # all that it uses, once a trace has shown them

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
                return gradient(self._for_its_mesh(Operands(arrays, list(map(self.adopt, cotangents))))).derivatives

        return self.value(list(map(self.copy, arrays))).values, pull

    def from_jax(self, x: Any) -> Any:
        return x

    @staticmethod
    def to_jax(y: Any) -> Any:
        return y

    def flat(self, *arrays: Any) -> list[Any]:
        """The function from its arrays to a flat list. It shards them as the examples were."""
        outputs = self._results(shards.as_given(self.call, arrays), jax.tree.leaves)
        if not outputs:
            raise TypeError("the function returned no array")
        return [shards.gathered(y) if hasattr(y, "dtype") else jnp.asarray(y) for y in outputs]

    def mesh_sizes(self, arrays: Sequence[Any]) -> dict[str, int]:
        """The mesh axes that it uses, through `shard_map`, `jax.set_mesh` or sharded examples."""
        return {name: size for mesh in self._meshes_at(arrays) for name, size in mesh.shape.items()}

    def _meshes_at(self, arrays: Sequence[Any]) -> list[Any]:
        if self._meshes is None:
            try:
                self._meshes = [*shards.meshes_of(self.call), *shards.meshes_in(self._traced_at(arrays))]
            except NEEDS_VALUES:
                self._meshes = [*shards.meshes_of(self.call), *shards.meshes_among(self.bound.referred_to)]
            except Exception:  # a run on these arrays raises it again, and others may show more
                return shards.meshes_of(self.call)
        return self._meshes

    def _traced_at(self, arrays: Sequence[Any]) -> Any:
        with self.scope(), self._settings(arrays):
            like = [jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays]
            return jax.make_jaxpr(lambda *own: self.flat(*own))(*like)

    def mesh_divides(self, arrays: Sequence[Any]) -> bool:
        """Whether arrays of these shapes can be split among its shards."""
        if not shards.can_be_given(self.call, arrays):
            return False
        try:
            self._traced_at(arrays)
        except Exception as error:  # any other is the function's own, which a run will report
            return not shards.is_about_dividing(error)
        return True

    def unsummed_axes(self, quantity: Quantity, operands: Operands) -> dict[str, int]:
        operands = operands.map(np.asarray)
        with self.scope(), self._settings(operands.arrays):
            try:
                closed = jax.make_jaxpr(functools.partial(measure, self.flat, quantity))(operands)
            except Exception:  # it cannot be traced, or has no such derivative, so there is no evidence
                return {}
            return shards.unsummed_axes(closed, operands)

    def _for_its_mesh(self, operands: Operands) -> Operands:
        """JAX refuses to spread arrays that are committed to one device, so a mesh gets them by way of the host."""
        if len(devices.devices_of(self._device.platform)) == 1 or not self._meshes_at(operands.arrays):
            return operands
        return operands.map(lambda x: jax.device_put(np.asarray(x)))

    def _places(self, results: Sequence[Any]) -> list[str]:
        """All devices of a mesh count as its own, if they are of the same kind."""
        places = super()._places(results)
        if not self._meshes:
            return places
        return [self.device if is_gpu(place) == is_gpu(self.device) else place for place in places]

    def _compile(self, function: Callable[..., Evaluation]) -> Callable[..., Evaluation]:
        return jax.jit(function) if self.is_jitted else function

    @contextlib.contextmanager
    def _settings(self, arrays: Sequence[Any]) -> Iterator[None]:
        with enable_x64(self._x64 or needs_x64(arrays)), jax.default_device(self._device):
            with jax.debug_nans(False), jax.debug_infs(False), devices.in_mesh(shards.mesh_around(self.call)):
                yield

    def _evaluate(self, quantity: Quantity, operands: Operands, inference: bool) -> Evaluation:
        if quantity not in self._compiled:
            self._compiled[quantity] = self._compile(functools.partial(measure, self.flat, quantity))
        with self._settings(operands.arrays), no_rule_for(quantity):
            return self._compiled[quantity](self._for_its_mesh(operands))


class EagerJaxFunction(JaxFunction):
    """Called as it is, for a function that cannot be jitted."""

    is_jitted = False
