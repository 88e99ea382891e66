"""The hand-written parts of a jaxpr: rules for derivatives, batches and meshes, and the rules of foreign primitives."""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax.extend import core
from jax.interpreters import ad, batching

from checks.frameworks.transforms import Part, Written
from checks.program.step import Frame

_NOT_BY_HAND = (*jax.__path__, __file__.rpartition("/")[0])  # JAX's own rules, and refops' markers
_ONE_AT_A_TIME = (None, "sequential", "sequential_unrolled")  # with these `vmap_method`s, a callback sees no batch


def inside(eqn: Any) -> Iterator[Any]:
    """The equations of its parts, at any depth."""
    for jaxpr in core.jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield inner
            yield from inside(inner)


def equations_of(closed: Any) -> list[Any]:
    return [inner for eqn in closed.jaxpr.eqns for inner in (eqn, *inside(eqn))]


def written_in(info: Any) -> Frame:
    return info.func_filename or "", info.func_lineno or 0


def is_by_hand(place: Frame) -> bool:
    return bool(place[0]) and not place[0].startswith(_NOT_BY_HAND)


def _callers_of(eqn: Any) -> list[Frame]:
    traceback = eqn.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def _held_by(thing: Any, depth: int = 3) -> Iterator[Any]:
    """It, and what it wraps. JAX keeps a rule in a closure, a partial or a small object of its own."""
    yield thing
    if isinstance(thing, functools.partial):
        parts = [thing.func, *thing.args]
    elif inspect.isfunction(thing):
        parts = [cell.cell_contents for cell in thing.__closure__ or ()]
    elif isinstance(thing, tuple | list):
        parts = list(thing)
    else:
        parts = [getattr(thing, name) for name in ("rule", "f") if hasattr(thing, name)]
    for part in parts if depth else ():
        yield from _held_by(part, depth - 1)


def _place_of(rule: Any) -> Frame:
    """Of the first function that it holds and that is not JAX's own."""
    codes = [thing.__code__ for thing in _held_by(rule) if inspect.isfunction(thing)]
    return next(filter(is_by_hand, ((code.co_filename, code.co_firstlineno) for code in codes)), ("", 0))


def _of_a_primitive(primitive: Any) -> dict[Part, Frame]:
    tables: dict[Part, Any] = {
        Part.FORWARD_MODE: ad.primitive_jvps,
        Part.TRANSPOSE: ad.primitive_transposes,
        Part.BATCHING: batching.fancy_primitive_batchers,
        Part.LOWERING: mlir._lowerings,
    }
    rules = {part: table.get(primitive) for part, table in tables.items()}
    return {part: _place_of(rule) for part, rule in (rules | {Part.EAGER: primitive.impl}).items()}


def parts_of(eqn: Any) -> list[Written]:
    """Of this equation itself, and not of those inside it."""
    name, params = eqn.primitive.name, eqn.params
    if name == "custom_jvp_call":
        places = {Part.FORWARD_MODE: written_in(params["jvp_jaxpr_fun"].debug_info)}
    elif name == "custom_vjp_call":
        places = {Part.FORWARD: written_in(params["fwd_jaxpr_thunk"].debug_info)}
        places[Part.BACKWARD] = written_in(params["bwd"].debug_info)
    elif name == "custom_vmap_call":
        places = {Part.BATCHING: _place_of(params["rule"])}
    elif name == "linear_call":
        places = {Part.TRANSPOSE: _place_of(params["transpose_thunk"])}
    elif name == "custom_linear_solve" and params["jaxprs"].transpose_solve:
        places = {Part.TRANSPOSE: written_in(params["jaxprs"].transpose_solve.jaxpr.debug_info)}
    elif name == "custom_partitioning":
        places = {Part.PARTITIONING: _place_of(params["partition"])}
    elif name == "call_hi_primitive":
        methods = {Part.FORWARD: "vjp_fwd", Part.BACKWARD: "vjp_bwd_retval", Part.FORWARD_MODE: "jvp"}
        methods |= {Part.BATCHING: "batch", Part.TRANSPOSE: "transpose"}
        kind = type(params["_prim"])
        name, places = kind.__name__, {part: _place_of(getattr(kind, own, None)) for part, own in methods.items()}
    elif params.get("vmap_method") not in _ONE_AT_A_TIME:
        name = f"{name} (vmap_method={params['vmap_method']!r})"
        places = {Part.BATCHING: next(filter(is_by_hand, _callers_of(eqn)), ("", 0))}
    else:
        places = _of_a_primitive(eqn.primitive)
    if function := params.get("call_jaxpr") or params.get("call") or params.get("callee"):
        name = function.jaxpr.debug_info.func_name if places and hasattr(function, "jaxpr") else name
    return [Written(name, part, place) for part, place in places.items() if is_by_hand(place)]


def parts_in(equations: Sequence[Any]) -> list[Written]:
    return list(dict.fromkeys(written for eqn in equations for written in parts_of(eqn)))


def cuts_in(equations: Sequence[Any]) -> list[tuple[str, Frame]]:
    """Each `stop_gradient` but those with which JAX's own functions, such as its softmax, steady themselves."""
    found = []
    for eqn in equations:
        if eqn.primitive.name == "stop_gradient" and eqn.source_info.traceback:
            names = [frame.function_name for frame in eqn.source_info.traceback.frames]
            outermost = max((i for i, name in enumerate(names) if name == "stop_gradient"), default=-1)
            found += _callers_of(eqn)[outermost + 1 : outermost + 2]
    return [("stop_gradient", place) for place in found if is_by_hand(place)]
