"""`Op` and the `@op` decorator: one declaration gives the function, its derivative, edges and registry entry."""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from refops._arguments import as_array, prepare, static
from refops._display import as_html
from refops._inputs import Inputs
from refops._numerics import inside_a_reference
from refops._outputs import Convention, Outputs
from refops._rules import Function, with_partials


@dataclasses.dataclass(frozen=True)
class Point:
    """A literal edge: the value at `args` and, if given, the gradient of its sum for each floating argument."""

    args: Any
    value: Any
    grad: Any = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self.args if isinstance(self.args, tuple) else (self.args,)


@dataclasses.dataclass(frozen=True)
class Declaration:
    inputs: Inputs
    outputs: Outputs
    points: Sequence[Point]
    variants: Sequence[Mapping[str, Any]]  # parameters worth checking, the most usual first
    absolute: bool  # values are held to an absolute error of eps, not only a relative one
    tails: bool  # it is called for its tails, so in float64 only a relative error is allowed, in derivatives too
    conventions: Sequence[Convention]
    defaults: Mapping[str, Any]
    required: int  # how many of the arrays must be given


class Op:
    """A reference: call it like any JAX function. `name` is its key in `refops.OPS`."""

    def __init__(self, function: Function, declared: Declaration) -> None:
        functools.update_wrapper(self, function)
        self.name: str = function.__name__
        self._declared = declared
        self._function = function
        self._signature = inspect.signature(function)
        annotations = {name: p.annotation for name, p in self._signature.parameters.items()}
        self._takes_text = {name for name, kind in annotations.items() if str in (kind, *typing.get_args(kind))}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}. The call is {self._usage()}") from None
        try:
            optional = {name for name, p in self._signature.parameters.items() if p.default is None}
            arrays = {
                name: as_array(name, x)
                for name, x in given.items()
                if name in self._declared.inputs.args and not (x is None and name in optional)
            }
            params = tuple(
                (name, static(name, given.get(name, default), default, name in self._takes_text))
                for name, default in self._declared.defaults.items()
            )
            # 1, 1.0 and True hash alike, so their text keeps them apart in the cache.
            return _jitted(self, params, repr(params))(arrays)
        except (TypeError, ValueError) as error:
            if type(error) not in (TypeError, ValueError):
                raise
            raise type(error)(f"{self.name}: {error}") from None

    def _usage(self) -> str:
        plain = [p.replace(annotation=p.empty) for p in self._signature.parameters.values()]
        return f"{self.name}{inspect.Signature(plain)}"

    def __repr__(self) -> str:
        return f"refops.{self._usage()}"

    def _repr_html_(self) -> str:
        return as_html(self)

    def __reduce__(self) -> str:
        return self.name


def declaration_of(reference: Op) -> Declaration:
    return reference._declared


@functools.lru_cache(maxsize=4096)
def _jitted(reference: Op, params: tuple[tuple[str, Any], ...], text: str) -> Function:
    def run(arrays: dict[str, Array]) -> Any:
        with inside_a_reference():
            inputs = reference._declared.inputs
            working, dtype = prepare(inputs, {name: jnp.asarray(x) for name, x in arrays.items()})  # as `jit` does
            result = reference._function(*(working.get(name) for name in inputs.args), **dict(params))
            outputs, tree = jax.tree.flatten(result)
            for i, y in enumerate(outputs):
                if jnp.issubdtype(y.dtype, jnp.floating) and i not in reference._declared.outputs.own_dtype:
                    outputs[i] = y.astype(jnp.finfo(dtype).dtype)
            return jax.tree.unflatten(tree, outputs)

    run.__name__ = run.__qualname__ = reference.name
    return jax.jit(run)


_REGISTRY: dict[str, Op] = {}
OPS: Mapping[str, Op] = types.MappingProxyType(_REGISTRY)


def op(
    *,
    inputs: Inputs,
    points: Sequence[Point],
    partials: Function | None = None,
    variants: Sequence[Mapping[str, Any]] = ({},),
    absolute: bool = False,
    tails: bool = False,
    conventions: Sequence[Convention] = (),
    outputs: Outputs | None = None,
) -> Callable[[Function], Op]:
    """Declare a reference. Without `partials`, the derivative is that of the pieces it is built from."""

    def declare(function: Function) -> Op:
        parameters = inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        required = sum(p.kind is not p.KEYWORD_ONLY and p.default is p.empty for p in parameters)
        declared = Declaration(
            inputs, outputs or Outputs(), points, variants, absolute, tails, conventions, defaults, required
        )
        _REGISTRY[function.__name__] = Op(with_partials(partials)(function) if partials else function, declared)
        return _REGISTRY[function.__name__]

    return declare
