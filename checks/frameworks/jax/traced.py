"""A JAX function that is traced, so that it can be walked. References and models are of this kind."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax._src.interpreters import partial_eval

from checks.core.call import Call
from checks.core.case import Operands
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.function import ONE_AT_A_TIME
from checks.frameworks.jax.derivatives import measure
from checks.frameworks.jax.devices import in_mesh, plain_settings
from checks.frameworks.jax.function import JaxFunction, needs_x64, no_rule_for
from checks.frameworks.jax.record import JaxOp, JaxRecorder
from checks.frameworks.jax.shards import mesh_around, on_no_mesh
from checks.program.program import Recording
from checks.program.step import Interpreter, Value
from checks.program.survey import Survey, survey_of
from refops.toolkit import EXACT, TEXTBOOK, FlatJaxpr, depends_on_dtype, widen

_MOST_KNOWN = 512  # traces and facts, of about a hundred shapes. An op's are kept for as long as the process runs.
_TRACES_BETWEEN_CLEARINGS = 1024  # they leave some 50 MB in JAX
_traces = itertools.count(1)


def _forget_traces() -> None:
    """JAX keeps its trace of each `jnp` function at each shape for good. This leaves compiled code alone."""
    partial_eval.trace_to_jaxpr.cache_clear()  # type: ignore[attr-defined]


class TracedFunction(JaxFunction):
    """`x64` says whether JAX's default dtypes are 64 bits wide for it."""

    def __init__(self, fn: Callable[..., Any], call: Call, device: str, x64: bool) -> None:
        super().__init__(fn, call, device)
        self._x64, self._wide = x64, False
        self._known: dict[Any, Any] = {}

    def _variant(self, **changes: Any) -> Self:
        return super()._variant(**changes, _compiled={}, _known={}, _cleanup=contextlib.ExitStack())

    def widened(self) -> Self:
        """It is traced for float64 arrays, whatever the dtypes of the operands."""
        return self._variant(_x64=True, _wide=True)

    def _remember(self, key: Any, make: Callable[[], Any]) -> Any:
        if (found := self._known.get(key)) is not None:
            return found
        with ONE_AT_A_TIME:
            if key not in self._known:  # another thread may have been making it
                self._known[key] = make()
            if len(self._known) > _MOST_KNOWN:
                del self._known[next(iter(self._known))]
            return self._known[key]

    def _abstract(self, x: Any) -> jax.ShapeDtypeStruct:
        dtype = widen(np.empty(0, x.dtype)).dtype if self._wide and is_floating(x) else x.dtype
        return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(dtype))

    def _trace(self, function: Callable[[Operands], Any], operands: Operands) -> tuple[Any, Any]:
        """The jaxpr, and the shapes and dtypes of its results."""
        if next(_traces) % _TRACES_BETWEEN_CLEARINGS == 0:
            _forget_traces()
        with self.scope(), plain_settings(self._device, self._x64 or needs_x64(operands.arrays)):
            with in_mesh(mesh_around(self.call)):
                traced, results = jax.make_jaxpr(function, return_shape=True)(operands.map(self._abstract))
        return traced, jax.tree.map(on_no_mesh, results)

    def _flat_jaxpr(self, quantity: Quantity, operands: Operands) -> tuple[FlatJaxpr, list[Any]]:
        """With the shapes and dtypes of its results."""

        def make() -> tuple[FlatJaxpr, list[Any]]:
            with no_rule_for(quantity):
                traced, like = self._trace(lambda own: measure(self.flat, quantity, own).of(quantity), operands)
            return FlatJaxpr(traced, merge=True, equation=JaxOp), list(like)

        return self._remember((quantity, operands.signature(), TEXTBOOK.value, EXACT.value), make)

    def outputs(self, arrays: Sequence[Any]) -> Sequence[Any]:
        def make() -> Sequence[Any]:
            return self._trace(lambda operands: self.flat(*operands.arrays), Operands(arrays))[1]

        return self._remember(("outputs", Operands(arrays).signature()), make)

    def require(self, quantity: Quantity, operands: Operands) -> None:
        self._flat_jaxpr(quantity, operands)

    def survey(self, arrays: Sequence[Any]) -> Survey:
        def make() -> Survey:
            recording = Recording()
            arguments = [recording.argument(self._abstract(x)) for x in arrays]
            return survey_of(recording, arguments, self.walk(recording, Quantity.VALUE, Operands(arrays), arguments))

        return self._remember(self._flat_jaxpr(Quantity.VALUE, Operands(arrays))[0], make)

    def is_the_same_as(self, wide: "TracedFunction", arrays: Sequence[Any]) -> bool:
        """Whether `wide`, which is this function traced in float64, computes what this one does."""

        def compare() -> bool:
            own, own_like = self._flat_jaxpr(Quantity.VALUE, Operands(arrays))
            try:
                widened, wide_like = wide._flat_jaxpr(Quantity.VALUE, Operands(arrays))
            except Exception:  # it insists on its own dtype, as a loop with a float32 state does
                return False
            return [y.shape for y in own_like] == [y.shape for y in wide_like] and not depends_on_dtype(own, widened)

        return self._remember(("same", Operands(arrays).signature()), compare)

    def walk(
        self, interpreter: Interpreter[Value], quantity: Quantity, operands: Operands, values: Sequence[Value]
    ) -> list[Value]:
        return self._flat_jaxpr(quantity, operands)[0].run(values, JaxRecorder(interpreter, self._device))
