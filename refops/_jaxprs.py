"""The one jaxpr walker: a flat list of equations, run with whatever meaning an interpreter gives them."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jax.sharding import AbstractMesh, NamedSharding

from refops import _shards
from refops._x64 import enable_x64

Value = TypeVar("Value")

# Primitives that only wrap a function, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "pjit", "checkpoint", "remat", "remat2", "remat3"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
_ONLY_FOR_A_MESH = {
    *("sharding_constraint", "reshard", "pvary", "preduced", "vary_unreduced_cast", "reduced_vary_cast"),
    *("vary_unreduced_cast_p", "reduced_vary_cast_p"),  # their names before JAX 0.12
}
_BARRIER = "optimization_barrier"
_IDENTITIES = {"stop_gradient", "copy", "copy_p", *_ONLY_FOR_A_MESH}
_SHARDING_PARAMETERS = ("sharding", "out_sharding")  # of a step whose result has a type with explicit mesh axes
_NO_MESH = AbstractMesh((), ())
_MAKES_A_REF = {"new_ref", "empty_ref"}
CALLS_OUT = {"pure_callback", "io_callback", "ffi_call"}


def is_key(x: Any) -> bool:
    """Whether this is a random key, which NumPy cannot hold."""
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)


@dataclasses.dataclass(eq=False)
class Equation:
    """One primitive. Its operands and results are numbered slots of its program."""

    eqn: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    callers: tuple[Any, ...]  # the equations of the enclosing calls, outermost first
    options: dict[str, Any]  # for the programs inside it

    @functools.cached_property
    def primitive(self) -> str:
        return self.eqn.primitive.name

    @functools.cached_property
    def bodies(self) -> list["FlatJaxpr"]:
        """The branches of a cond, the test and body of a while, or the body of a scan. Others have none."""
        params = self.eqn.params
        if self.primitive == "cond":
            jaxprs = params["branches"]
        elif self.primitive == "while":
            jaxprs = [params["cond_jaxpr"], params["body_jaxpr"]]
        elif self.primitive == "scan":
            jaxprs = [params["jaxpr"]]
        else:
            jaxprs = []
        return [FlatJaxpr(jaxpr, callers=(*self.callers, self.eqn), **self.options) for jaxpr in jaxprs]

    @property
    def calls_out(self) -> bool:
        """Whether it runs code of the user's that no walker sees into."""
        return self.primitive in CALLS_OUT

    def bind(self, operands: Sequence[Any], **changed: Any) -> list[Any]:
        """The primitive itself, on JAX arrays that lie on no mesh."""
        primitive = self.eqn.primitive
        unsharded = {name: None for name in _SHARDING_PARAMETERS if name in self.eqn.params}
        params = primitive.get_bind_params(self.eqn.params | unsharded | changed)
        functions, params = params if isinstance(params, tuple) else ((), params)
        result = primitive.bind(*functions, *operands, **params)
        return list(result) if primitive.multiple_results else [result]


class FlatJaxpr:
    """Calls are inlined. `prune` drops unused equations, and `merge` those that repeat an earlier one.

    With `rules`, a call that has a custom derivative stays one equation. `equation` is the class to make them of.
    If it is `opened`, a direct solver is inlined too, and a loop that `vmap` has batched becomes a plain one. If it
    `takes_constants`, those that the function closes over are arguments, before the others. A program that is to be
    compiled as its author's was keeps its `barriers`.

    It is a program for one device: a `shard_map` is inlined too, with its shards as a batch. Along `summed_axes` of a
    mesh, results that should be the same on all shards and are not get added up, as a `psum` would have done.
    """

    def __init__(
        self,
        closed: Any,
        *,
        merge: bool = False,
        prune: bool = True,
        rules: bool = False,
        opened: bool = False,
        takes_constants: bool = False,
        barriers: bool = False,
        equation: type[Equation] = Equation,
        callers: tuple[Any, ...] = (),
        summed_axes: Collection[str] = (),
    ) -> None:
        self.constants: dict[int, tuple[Any, Any]] = {}  # value and abstract value, by slot
        self.equations: list[Any] = []
        jaxpr = _open(closed)[0]
        self.arity = self._slots = len(jaxpr.invars) + takes_constants * len(jaxpr.constvars)
        self._options: dict[str, Any] = {
            "prune": prune,
            "rules": rules,
            "opened": opened,
            "barriers": barriers,
            "equation": equation,
            "summed_axes": summed_axes,
        }
        self._merge = merge
        self._seen: dict[Any, Any] = {}
        self.outputs = self._inline(closed, list(range(self.arity)), callers)
        self._expiring = self._prune(prune)

    def everything(self) -> Iterator["FlatJaxpr"]:
        """This program, and those inside its loops and branches."""
        yield self
        for equation in self.equations:
            for body in equation.bodies:
                yield from body.everything()

    def _fresh(self) -> int:
        self._slots += 1
        return self._slots - 1

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if not self._merge or key is None:
            return make()
        try:
            known = key in self._seen
        except TypeError:  # parameters that cannot be hashed
            return make()
        if not known:
            self._seen[key] = make()
        return self._seen[key]

    def _constant(self, value: Any, aval: Any) -> int:
        def make() -> int:
            slot = self._fresh()
            self.constants[slot] = (value, aval)
            return slot

        if aval.shape or is_key(aval):
            return make()
        return self._once((np.asarray(value, aval.dtype).tobytes(), aval.dtype), make)

    def _inline(self, closed: Any, arguments: Sequence[int], callers: tuple[Any, ...]) -> list[int]:
        jaxpr, constants = _open(closed)
        given = len(arguments) - len(jaxpr.invars)  # constants
        if any(eqn.primitive.name in _MAKES_A_REF for eqn in jaxpr.eqns):
            return list(self._add(_as_one_call(jaxpr, constants[given:], given), tuple(arguments), callers))
        slots = dict(zip([*jaxpr.constvars[:given], *jaxpr.invars], arguments, strict=True))
        pairs = zip(jaxpr.constvars[given:], constants[given:], strict=True)
        slots.update((v, self._constant(c, v.aval)) for v, c in pairs)

        def read(atom: Any) -> int:
            return self._constant(atom.val, atom.aval) if isinstance(atom, core.Literal) else slots[atom]

        for eqn in jaxpr.eqns:
            inputs, name = tuple(map(read, eqn.invars)), eqn.primitive.name
            if name in _CALLS and not (self._options["rules"] and name.startswith("custom_")):
                outputs: Sequence[int] = self._inline(eqn.params[_CALLS[name]], inputs, (*callers, eqn))
            elif name == "call_hi_primitive" and not self._options["rules"]:
                outputs = self._inline(expanded(eqn), inputs, (*callers, eqn))
            elif name == "shard_map" and (batched := _without_shards(eqn, self._options)):
                outputs = self._inline(batched, inputs, (*callers, eqn))
            elif name == "custom_linear_solve" and self._options["opened"] and _is_direct(eqn):
                matvec, vecmat, solve, _ = lengths = eqn.params["const_lengths"]
                own = [*inputs[matvec + vecmat :][:solve], *inputs[sum(lengths) :]]
                outputs = self._inline(eqn.params["jaxprs"].solve, own, (*callers, eqn))
            elif name == "while" and self._options["opened"] and eqn.params["cond_jaxpr"].out_avals[0].shape:
                outputs = self._inline(_as_a_plain_loop(eqn), inputs, (*callers, eqn))
            elif name in _IDENTITIES or (name == _BARRIER and not self._options["barriers"]) or _moves_onto_a_mesh(eqn):
                outputs = inputs
            else:
                key = None if eqn.effects else (name, inputs, *eqn.params.items())
                outputs = self._once(key, functools.partial(self._add, eqn, inputs, callers))
            slots.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add(self, eqn: Any, inputs: tuple[int, ...], callers: tuple[Any, ...]) -> tuple[int, ...]:
        outputs = tuple(self._fresh() for _ in eqn.outvars)
        self.equations.append(self._options["equation"](eqn, inputs, outputs, callers, self._options))
        return outputs

    def _prune(self, drop: bool) -> list[set[int]]:
        """Drop unused equations, and return for each equation the slots that are not read after it."""
        needed, kept, expiring = set(self.outputs), [], []
        for equation in reversed(self.equations):
            if not drop or needed.intersection(equation.outputs):
                kept.append(equation)
                expiring.append({*equation.inputs, *equation.outputs} - needed)
                needed.update(equation.inputs)
        self.equations = kept[::-1]
        self.constants = {slot: constant for slot, constant in self.constants.items() if slot in needed}
        return expiring[::-1]

    def run(self, arguments: Sequence[Value], interpreter: "JaxprWalker[Value]") -> list[Value]:
        values = dict(enumerate(arguments))
        values |= {slot: interpreter.constant(*pair) for slot, pair in self.constants.items()}
        for equation, expiring in zip(self.equations, self._expiring, strict=True):
            results = interpreter.apply(equation, [values[slot] for slot in equation.inputs])
            values.update(zip(equation.outputs, results, strict=True))
            for slot in expiring:
                del values[slot]
        return [values[slot] for slot in self.outputs]


def _open(closed: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def _moves_onto_a_mesh(eqn: Any) -> bool:
    return eqn.primitive.name == "device_put" and any(isinstance(one, NamedSharding) for one in eqn.params["devices"])


def _without_shards(eqn: Any, options: dict[str, Any]) -> Any:
    """The jaxpr of a `shard_map` for one device. None if a batch cannot take one of its steps: then it stays whole."""

    def body(*blocks: Any) -> list[Any]:
        walker = Retracer(tuple(_shards.manual_axes(eqn)))
        return FlatJaxpr(eqn.params["jaxpr"], **options).run(blocks, walker)

    try:
        with jax.sharding.use_abstract_mesh(_NO_MESH):
            return _traced(lambda *xs: _shards.over_shards(eqn, body, xs, options["summed_axes"]), eqn.invars)
    except Exception:
        return None


def _as_one_call(jaxpr: Any, constants: Sequence[Any], given: int) -> Any:
    """Reads and writes of a mutable array are no flow of values, so the function that makes one stays whole."""
    whole = jax.jit(lambda *xs: jax.core.eval_jaxpr(jaxpr, [*xs[:given], *constants], *xs[given:]))
    return _traced(whole, [*jaxpr.constvars[:given], *jaxpr.invars]).eqns[-1]


def _is_direct(solver: Any) -> bool:
    return all(equation.primitive != "while" for equation in FlatJaxpr(solver.params["jaxprs"].solve).equations)


def _as_a_plain_loop(eqn: Any) -> Any:
    """Under `vmap`, a loop runs until all elements are done, and those that are done keep their state."""
    test, body = FlatJaxpr(eqn.params["cond_jaxpr"]), FlatJaxpr(eqn.params["body_jaxpr"])
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]

    def loop(*operands: Any) -> list[Any]:
        def goes_on(state: list[Any]) -> Any:
            return test.run([*operands[:first], *state], Retracer())[0]

        def turn(carried: list[Any]) -> list[Any]:
            going, *state = carried
            pairs = zip(body.run([*operands[first:second], *state], Retracer()), state, strict=True)
            state = [jnp.where(jnp.expand_dims(going, range(going.ndim, x.ndim)), y, x) for y, x in pairs]
            return [goes_on(state), *state]

        state = list(operands[second:])
        return jax.lax.while_loop(lambda carried: carried[0].any(), turn, [goes_on(state), *state])[1:]

    return _traced(loop, eqn.invars)


def form_of(closed: Any) -> Hashable:
    """What two traces have in common if they differ only in the constants that they close over."""
    jaxpr = _open(closed)[0]
    numbers = {v: i for i, v in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    found: list[Any] = [v.aval for v in numbers]

    def atom(x: Any) -> Hashable:
        return (np.asarray(x.val).tobytes(), x.aval) if isinstance(x, core.Literal) else numbers[x]

    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        if name in _CALLS:  # JAX keeps the trace of a jitted function, so that one stands for itself
            inner = params[_CALLS[name]]
            settings = inner if name in ("jit", "pjit") else _form_of_a_setting(inner)
        else:
            settings = tuple((key, _form_of_a_setting(value)) for key, value in params.items())
        found.append((eqn.primitive, settings, *map(atom, eqn.invars)))
        numbers.update({v: (len(found), i) for i, v in enumerate(eqn.outvars)})  # type: ignore[misc]
    return (*found, *map(atom, jaxpr.outvars))


def _form_of_a_setting(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_form_of_a_setting, value))
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr) and not _open(value)[1]:
        return form_of(value)
    return value


def expanded(eqn: Any) -> Any:
    """The jaxpr of what a hijax primitive computes."""
    primitive = eqn.params["_prim"]
    return _traced(
        lambda *xs: jax.tree.leaves(primitive.expand(*jax.tree.unflatten(primitive.in_tree, xs))), eqn.invars
    )


def _traced(function: Callable[..., Any], variables: Sequence[Any]) -> Any:
    like = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type) for v in variables]
    with enable_x64(jax.enable_x64.value or any(x.dtype in (float, complex, int) for x in like)):
        return jax.make_jaxpr(function)(*like)


class JaxprWalker(abc.ABC, Generic[Value]):
    """Runs programs on values of its own kind. Loops and branches run in Python, so it sees every step inside them."""

    @abc.abstractmethod
    def constant(self, value: Any, aval: Any) -> Value: ...

    @abc.abstractmethod
    def primitive(self, equation: Any, inputs: list[Value]) -> Sequence[Value]: ...

    @abc.abstractmethod
    def integer(self, value: Value) -> int:
        """A predicate or branch index."""

    @abc.abstractmethod
    def item(self, value: Value, index: int) -> Value: ...

    @abc.abstractmethod
    def stack(self, items: Sequence[Value]) -> Value: ...

    def apply(self, equation: Equation, inputs: list[Value]) -> Sequence[Value]:
        name, params = equation.primitive, equation.eqn.params
        if name == "cond":
            return equation.bodies[self.integer(inputs[0])].run(inputs[1:], self)
        if name == "while" and params["cond_jaxpr"].out_avals[0].shape == ():
            return self._while(equation, inputs)
        if name == "scan" and params["length"]:
            return self._scan(equation, inputs)
        return self.primitive(equation, inputs)

    def _while(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        test, body = equation.bodies
        first = equation.eqn.params["cond_nconsts"]
        second = first + equation.eqn.params["body_nconsts"]
        state = inputs[second:]
        while self.integer(test.run([*inputs[:first], *state], self)[0]):
            state = body.run([*inputs[first:second], *state], self)
        return state

    @staticmethod
    def scan_operands(equation: Equation, inputs: list[Value]) -> tuple[list[Value], list[Value], list[Value]]:
        """Those that stay fixed, the first state, and those that are scanned."""
        eqn, inner = equation.eqn, equation.eqn.params["jaxpr"]
        # Scanned operands and results have one axis more outside the body than inside.
        scanned = sum(v.aval.ndim != a.ndim for v, a in zip(eqn.invars, inner.in_avals, strict=True))
        carried = sum(v.aval.ndim == a.ndim for v, a in zip(eqn.outvars, inner.out_avals, strict=True))
        fixed = len(inputs) - scanned - carried
        return inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]

    def _scan(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        fixed, state, scanned = self.scan_operands(equation, inputs)
        eqn, carried, rows = equation.eqn, len(state), {}
        turns = range(eqn.params["length"])
        for i in reversed(turns) if eqn.params["reverse"] else turns:
            items = [self.item(x, i) for x in scanned]
            results = equation.bodies[0].run([*fixed, *state, *items], self)
            state, rows[i] = results[:carried], results[carried:]
        return [*state, *map(self.stack, zip(*(rows[i] for i in turns), strict=True))]


class ArrayWalker(JaxprWalker[Any]):
    """A walker whose values are JAX arrays."""

    def integer(self, value: Any) -> int:
        return int(value)

    def item(self, value: Any, index: int) -> Any:
        return value[index]

    def stack(self, items: Sequence[Any]) -> Any:
        return jnp.stack(list(items))


class TracedWalker(ArrayWalker):
    """A walker that can run inside `jit`, since loops and branches stay JAX's own."""

    def inside(self, body: FlatJaxpr, operands: Sequence[Any]) -> list[Any]:
        """Runs a branch, or a part of a loop."""
        return body.run(operands, self)

    def loop(self, goes_on: Callable[[Any], Any], turn: Callable[[Any], Any], state: list[Any]) -> list[Any]:
        return jax.lax.while_loop(goes_on, turn, state)

    def apply(self, equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        name, params = equation.primitive, equation.eqn.params
        if name == "cond":
            branches = [functools.partial(self.inside, body) for body in equation.bodies]
            return jax.lax.switch(inputs[0], branches, inputs[1:])
        if name == "while" and params["cond_jaxpr"].out_avals[0].shape == ():
            (test, body), first = equation.bodies, params["cond_nconsts"]
            second = first + params["body_nconsts"]
            return self.loop(
                lambda state: self.inside(test, [*inputs[:first], *state])[0],
                lambda state: self.inside(body, [*inputs[first:second], *state]),
                inputs[second:],
            )
        if name == "scan":
            fixed, start, scanned = self.scan_operands(equation, inputs)

            def turn(state: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
                results = self.inside(equation.bodies[0], [*fixed, *state, *items])
                return results[: len(state)], results[len(state) :]

            last, rows = jax.lax.scan(turn, start, scanned, params["length"], params["reverse"])
            return [*last, *rows]
        return self.primitive(equation, inputs)


class Retracer(TracedWalker):
    """Runs a program as it is, but on no mesh. Inside a `shard_map`, `axes` name the batches that are its shards."""

    def __init__(self, axes: Sequence[str] = ()) -> None:
        self._axes = axes

    def constant(self, value: Any, aval: Any) -> Any:
        if is_key(aval) or isinstance(value, jax.core.Tracer):
            return value
        return np.asarray(value, aval.dtype)

    def apply(self, equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        """Each step keeps its source line and its named scopes."""
        scopes = source_info_util.current_name_stack()
        for eqn in (*equation.callers[self._depth(equation) :], equation.eqn):
            scopes += eqn.source_info.name_stack
        with source_info_util.user_context(equation.eqn.source_info.traceback, name_stack=scopes):
            return super().apply(equation, inputs)

    @staticmethod
    def _depth(equation: Equation) -> int:
        """How many of its callers are written anew around it, and so have their scopes already."""
        loops = [i for i, eqn in enumerate(equation.callers, 1) if eqn.primitive.name in ("scan", "while", "cond")]
        return max(loops, default=0)

    def primitive(self, equation: Equation, inputs: list[Any]) -> Sequence[Any]:
        params = equation.eqn.params
        if collective := _shards.COLLECTIVES.get(equation.primitive):
            return [collective(jnp.asarray(x), equation.eqn) for x in inputs]
        if "call_jaxpr" in params:  # a function with a rule, whose own steps may be collectives
            return equation.bind(inputs, call_jaxpr=self._retraced(params["call_jaxpr"]))
        if equation.primitive == "custom_linear_solve":
            parts = [None if part is None else self._retraced(part) for part in params["jaxprs"]]
            return equation.bind(inputs, jaxprs=type(params["jaxprs"])(*parts))
        try:
            return equation.bind(inputs)
        except NotImplementedError:
            if not self._axes:
                raise
            return _shards.shard_by_shard(equation.bind, inputs, self._axes)

    def _retraced(self, old: Any) -> Any:
        """A function that a step holds. It may have no constants of its own, so these stay inside a `jit`."""
        program = FlatJaxpr(old)
        new = _traced(jax.jit(lambda *operands: program.run(operands, self)), old.jaxpr.invars)
        return core.ClosedJaxpr(new.jaxpr.replace(debug_info=old.jaxpr.debug_info), new.consts)
