"""A large model's arrays, kept on its own device: what is done to them there, and the float64 walks of its segments.

Each function is compiled once for each shape, and each walk once for each form of a segment. Layers repeat, so these
are few. For a small model, and on a CPU, NumPy is done sooner than XLA has compiled.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.core.devices import is_gpu
from checks.core.formats import is_floating
from checks.frameworks.backend import HOST, Backend
from checks.frameworks.jax.backend import Device
from checks.frameworks.jax.devices import quick_compilation
from checks.frameworks.jax.record import JaxOp
from checks.frameworks.numbers import NUMPY
from checks.program.program import Node, Program
from refops.toolkit import form_of, is_key, stays_narrow, to_numpy

_LARGE = 2**23  # elements in a model's parameters and arguments. The host takes about a minute over so many.
_AT_ONCE = 2**26  # elements: half a gigabyte in float64


def is_worth_a_device(device: str, elements: int) -> bool:
    return is_gpu(device) and elements >= _LARGE


def backend_for(device: str, elements: int) -> Backend:
    """For a model on this device, with so many elements in its parameters and arguments."""
    return OnDevice(device) if is_worth_a_device(device, elements) else HOST


_is_finite = jax.jit(lambda x: jnp.isfinite(x).all())
_are_equal = jax.jit(jnp.array_equal)


@jax.jit
def _extremes(x: Any) -> Any:
    x = (abs(x) if jnp.iscomplexobj(x) else x).astype(float)
    return jnp.stack([x.min(where=jnp.isfinite(x), initial=np.inf), x.max(where=jnp.isfinite(x), initial=-np.inf)])


def _is_an_operand(node: Node) -> bool:
    """Of a compiled walk. The rounding model looks at the value of a constant that is a single number."""
    return node.step is None and not (node.is_constant and node.contents.size == 1 and not is_key(node.contents))


def _form_of_a_segment(program: Program) -> Hashable:
    """What two programs have in common if only their operands differ. None if one of its steps cannot be compiled."""
    numbers, found = {node: number for number, node in enumerate(program.nodes)}, list[Hashable]()
    for node in program.nodes:
        if node.step is None:
            value = None if _is_an_operand(node) else np.asarray(node.contents).tobytes()
            found.append((node.is_constant, node.contents.shape, node.contents.dtype, value))
        elif isinstance(op := node.step.op, JaxOp) and not stays_narrow(op):
            inputs = tuple((numbers[one.node], one.output) for one in node.inputs)
            inputs += tuple(v.aval.dtype for v in op.eqn.invars)  # it may be given a narrower model's arrays
            found.append((op.eqn.primitive, *op.eqn.params.items(), node.step.tags, inputs))
        else:
            return None
    return (*found, *((numbers[one.node], one.output) for one in program.outputs))


class OnDevice(Device):
    """It works only inside its `scope`, since JAX has no float64 outside. A single number may still be NumPy's."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._programs: dict[Hashable, Any] = {}

    def adopt(self, x: Any, beside: Any) -> Any:
        with self.scope():
            return self.put(x if isinstance(x, jax.Array) else to_numpy(x))

    def put(self, x: Any) -> Any:
        if isinstance(x, jax.core.Tracer):
            return x
        return jax.device_put(x, self.device)

    def cast(self, x: Any, dtype: Any) -> Any:
        return x.astype(dtype)

    def wide(self, x: Any) -> Any:
        return self.widen(jnp.asarray(x)) if is_floating(x) else jnp.asarray(x, float)

    def is_finite(self, x: Any) -> bool:
        if not isinstance(x, jax.Array):
            return NUMPY.is_finite(x)
        return not is_floating(x) or bool(_is_finite(x))

    def not_finite(self, x: Any) -> Any:
        return ~jnp.isfinite(x)

    def is_nan(self, x: Any) -> Any:
        return jnp.isnan(x)

    def are_equal(self, a: Any, b: Any) -> bool:
        return a.dtype == b.dtype and bool(_are_equal(a, b))

    def count(self, where: Any) -> int:
        return int(jnp.count_nonzero(where))

    def extremes(self, x: Any) -> tuple[float, float]:
        least, largest = np.asarray(_extremes(x)).tolist() if isinstance(x, jax.Array) else NUMPY.extremes(x)
        return least, largest

    def at_once(self, x: Any) -> int:
        return _AT_ONCE

    def with_part(self, x: Any, place: Any, part: Any) -> Any:
        return x.at[place].set(part)

    def fused(self, function: Callable[..., Any], *settings: Hashable) -> Callable[..., Any]:
        return functools.partial(_jitted(function, 1 + len(settings)), self, *settings)

    def hand_over(self, x: Any) -> Any:
        """The judge gets only some rows, and works on the host."""
        return np.asarray(x)

    def look_up(self, table: Any, positions: Any) -> Any:
        """A draw may be walked with no truth beside it, so the first row counts too."""
        return jnp.asarray(table).at[:, positions.astype("int32")].get(mode="promise_in_bounds")

    def moved(self, stack: Any, u: Any, eps: float, size: Any | None) -> Any:
        return stack * (1 + eps * u) if size is None else stack + size * u

    def concatenated(
        self, total: int, function: Callable[[Any, int], list[Any]], at_once: int, threads: int
    ) -> list[Any]:
        """The judge's draws, which few arrays need. They are traced each time, but compiled once for all layers."""
        loop = functools.partial(super().concatenated, total, function, at_once, threads)
        closed = jax.make_jaxpr(lambda: loop())()
        return self._compiled(form_of(closed), functools.partial(jax.core.eval_jaxpr, closed.jaxpr), closed.consts)

    def _compiled(self, key: Hashable, function: Callable[..., Any], *arrays: Any) -> Any:
        """`function(*arrays)`. Only the executable is kept, and so none of the arrays that the function refers to."""
        arrays = jax.device_put(arrays, self.device)
        key = key, jax.tree.structure(arrays), *map(jax.typeof, jax.tree.leaves(arrays))
        if key not in self._programs:
            self._programs[key] = jax.jit(function).lower(*arrays).compile(quick_compilation(self.name))
        return self._programs[key](*arrays)

    def walk(
        self, program: Program, function: Callable[[Program, Any], Iterator[tuple[int, Any]]], key: Hashable, given: Any
    ) -> Iterator[tuple[int, Any]]:
        form, operands = _form_of_a_segment(program), list(filter(_is_an_operand, program.nodes))
        if form is None:
            return function(program, given)

        def traced(contents: Sequence[Any], given: Any) -> dict[int, Any]:
            return dict(function(program.with_contents(dict(zip(operands, contents, strict=True))), given))

        return iter(self._compiled((key, form), traced, [node.contents for node in operands], given).items())


@functools.cache
def _jitted(function: Callable[..., Any], settings: int) -> Any:
    return jax.jit(function, static_argnums=range(settings))
