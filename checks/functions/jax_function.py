"""JAX functions over pytrees."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checks.cases.numbers import direction
from checks.derivatives import measure
from checks.devices import jax_device
from checks.dtypes import is_floating
from checks.errors import UsageError, describe
from checks.functions.base import Arrays, Disturb, Event, Function, RealMap, Rule, to_real
from checks.functions.jax_recorder import Recorder
from checks.subjects.base import unsupported_if
from checks.subjects.jax_subject import NO_RULE, place_of
from checks.truth.primitives import bind
from checks.truth.walker import Program, Step
from refops._oracle import is_array

_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@contextlib.contextmanager
def _scope(device: str, wide: bool = False) -> Iterator[None]:
    with jax.enable_x64(wide or jax.enable_x64.value), jax.default_device(jax_device(device)):
        with jax.debug_nans(False), jax.debug_infs(False):
            yield


class _Jitted:
    """Jitted if the function allows it, else called as it is."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._call = function, jax.jit(function)

    def __call__(self, *args: Any) -> Any:
        try:
            return self._call(*args)
        except _NEEDS_VALUES:
            self._call = self._function  # type: ignore[assignment]
            return self._function(*args)


class _JaxMap(RealMap):
    def __init__(self, function: Callable[..., Any], like: Sequence[Any], device: str, wide: bool) -> None:
        self._function, self._like, self._where = function, like, (device, wide)
        self._compiled = {q: _Jitted(lambda *xs, q=q: measure(function, q, *xs)) for q in ("value", "grad", "jvp")}
        with _scope(*self._where):
            try:
                dtypes = _dtypes_downstream(Program(jax.make_jaxpr(function)(*like)), len(like))
            except _NEEDS_VALUES:
                dtypes = set()
        self.eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes | {x.dtype for x in like})

    def _measure(self, quantity: str, xs: Arrays, cotangents: Arrays, tangents: Arrays) -> Arrays:
        with _scope(*self._where), unsupported_if(NO_RULE if quantity != "value" else ()):
            primals, directions = (
                [jnp.asarray(x, y.dtype) for x, y in zip(group, self._like, strict=False)] for group in (xs, tangents)
            )
            found = self._compiled[quantity](primals, list(map(jnp.asarray, cotangents)), directions)
        return [np.asarray(y).astype(float) for y in found]

    def values(self, xs: Arrays) -> Arrays:
        return self._measure("value", xs, [], [])

    def pull(self, xs: Arrays, cotangents: Arrays) -> Arrays:
        return self._measure("grad", xs, cotangents, [])

    def push(self, xs: Arrays, tangents: Arrays) -> Arrays:
        return self._measure("jvp", xs, [], tangents)

    def gradient(self, cotangents: Arrays) -> RealMap:
        def pulled(*xs: Any) -> Any:
            return measure(self._function, "grad", xs, list(map(jnp.asarray, cotangents)), ())

        with unsupported_if(NO_RULE):
            return _JaxMap(pulled, self._like, *self._where)


def _dtypes_downstream(program: Program, arity: int) -> set[Any]:
    """The floating dtypes of everything that depends on an argument."""
    tainted = set(range(arity))
    dtypes: set[Any] = set()
    for step in program.steps:
        if tainted.intersection(step.inputs):
            floating = {
                slot: v.aval.dtype
                for slot, v in zip(step.outputs, step.eqn.outvars, strict=True)
                if is_floating(v.aval)
            }
            tainted.update(floating)
            dtypes.update(floating.values())
            for body in step.bodies if step.name in ("cond", "while", "scan") else ():
                dtypes |= _dtypes_downstream(body, len(step.inputs))
    return dtypes


class JaxFunction(Function):
    framework = "jax"

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        super().__init__(fn, args)
        self._moving = [i for i, x in enumerate(self._leaves) if is_array(x) and is_floating(x)]
        # Python floats beside arrays are settings, such as an eps.
        self._moving = self._moving or [i for i, x in enumerate(self._leaves) if isinstance(x, float | complex)]
        given = [np.asarray(self._leaves[i]) for i in self._moving]
        self.arrays = [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in given]
        self.names = [self._leaf_names[i] for i in self._moving]
        places = [place_of(x) for x in self._leaves if isinstance(x, jax.Array)]
        self.device = (places or [place_of(jnp.zeros(()))])[0].partition(" and ")[0]

    def _flat(self, *arrays: Any) -> list[Any]:
        moved = dict(zip(self._moving, arrays, strict=True))
        leaves = [
            moved.get(i, jnp.asarray(x) if isinstance(x, np.ndarray) and x.dtype.kind in "iub" else x)
            for i, x in enumerate(self._leaves)
        ]
        outputs = jax.tree.leaves(self.fn(*jax.tree.unflatten(self._tree, leaves)))
        numbers = [jnp.asarray(y) for y in outputs if is_array(y) or isinstance(y, float)]
        return [y for y in numbers if jnp.issubdtype(y.dtype, jnp.number) or y.dtype == bool]

    def real_map(self, wide: bool) -> RealMap:
        def real(*xs: Any) -> list[Any]:
            joined = [
                jax.lax.complex(x[..., 0], x[..., 1]) if a.dtype.kind == "c" else x
                for x, a in zip(xs, self.arrays, strict=True)
            ]
            outputs = filter(is_floating, self._flat(*joined))
            return [jnp.stack([y.real, y.imag], -1) if jnp.iscomplexobj(y) else y for y in outputs]

        like = [
            jax.ShapeDtypeStruct(to_real(x).shape, float if wide else jnp.finfo(x.dtype).dtype) for x in self.arrays
        ]
        return _JaxMap(real, like, self.device, wide)

    def _whole(self, seed: int | None) -> Callable[..., tuple[list[Any], list[Any]]]:
        def whole(*arrays: Any) -> tuple[list[Any], list[Any]]:
            if seed is None:
                return self._flat(*arrays), []

            def split(*arrays: Any) -> tuple[list[Any], list[Any]]:
                outputs = self._flat(*arrays)
                return list(filter(is_floating, outputs)), outputs

            floating, pull, outputs = jax.vjp(split, *arrays, has_aux=True)
            rng = np.random.default_rng(seed)
            return outputs, list(pull([jnp.asarray(direction(rng, y.shape, y.dtype)) for y in floating]))

        return whole

    def run(self, device: str, seed: int | None) -> tuple[Arrays, Arrays]:
        with _scope(device), unsupported_if(NO_RULE if seed is not None else ()):
            found = _Jitted(self._whole(seed))(*jax.device_put(self.arrays, jax_device(device)))
        if strays := {place_of(y) for y in jax.tree.leaves(found) if self.arrays} - {device}:
            raise UsageError(
                f"{self.name} computed on {strays.pop()} when given arrays on {device}. Do not pin a device."
            )
        return jax.tree.map(np.asarray, found)

    def record(self, device: str, seed: int | None, disturb: Disturb | None = None) -> list[Event]:
        with _scope(device):
            try:
                traced = jax.make_jaxpr(self._whole(seed))(*self.arrays)
            except _NEEDS_VALUES as error:
                raise UsageError(
                    f"{self.name} must be traceable by jax.jit to be taken apart.\n{describe(error)}"
                ) from error
            return Recorder(jax_device(device), disturb).record(Program(traced, prune=False), self.names, self.arrays)

    def rules(self) -> list[Rule]:
        recorder = Recorder(jax_device(self.device), None)
        with _scope(self.device):
            recorder.record(Program(jax.make_jaxpr(self._flat)(*self.arrays), rules=True), self.names, self.arrays)
        found = []
        for step, event in recorder.custom:
            rule = step.eqn.params.get("bwd") or step.eqn.params.get("jvp_jaxpr_fun")
            written = getattr(getattr(rule, "debug_info", None), "func_src_info", "")
            fixed = step.eqn.params.get("num_consts", 0)
            found.append(
                Rule(event, functools.partial(_bound, step, event.inputs, fixed), event.inputs[fixed:], written)
            )
        return found


def _bound(step: Step, given: Arrays, fixed: int, *moved: Any) -> list[Any]:
    """The step was traced for its own dtypes, so it keeps them."""
    return bind(step, [jnp.asarray(x, like.dtype) for x, like in zip([*given[:fixed], *moved], given, strict=True)])
