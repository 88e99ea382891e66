"""One subject, one reference, one dtype: the unit of work."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.arrays import Maker
from checks.cases.plan import Entry, Scope
from checks.cases.shapes import pinned_candidates
from checks.cases.suite import Suite
from checks.core.call import COTANGENT, Call, Leaf, Role, name_of, the_reference
from checks.core.case import LAWS, NOISE, PLAIN, RULES, Like, families_of
from checks.core.devices import is_gpu, split
from checks.core.errors import OutsideDomain, Unsupported, UsageError
from checks.core.formats import Format, is_floating, is_floating_dtype, only_stores
from checks.core.result import Topic
from checks.core.shelf import NOWHERE
from checks.core.spec import Shapes, Spec
from checks.core.words import QUANTITIES_OF_ORDER, Effort, Law
from checks.frameworks import registry
from checks.frameworks.function import Function
from checks.frameworks.jax.backend import require_room_for
from checks.frameworks.jax.devices import devices_of
from checks.frameworks.jax.function import JaxFunction
from checks.frameworks.jax.packed import PackedFunction
from checks.judge.backends import backend_for, is_judged_on_a_gpu, placed
from checks.kernels import signatures
from checks.kernels.binding import Binding
from checks.kernels.domain import require_inside, require_structures, widest_that_works, within
from checks.kernels.loading import load
from checks.truth import specs
from checks.truth.allowed_sizes import in_steps, steps_among, with_sizes
from checks.truth.eager import EagerReference
from checks.truth.expected import Expected
from checks.truth.inference import inferred
from checks.truth.reference import Reference, reference_for
from refops.toolkit import declaration_of

OWN = "refops"  # in place of a framework: the references themselves are the subject


def _test_workers() -> int:
    return int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """`kernel` is a function, its address as module:name, or None for the library's (or refops') own op."""

    reference: Callable[..., Any] | str
    framework: str = OWN
    kernel: Callable[..., Any] | str | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str | None = "float32"  # None keeps the examples' own
    devices: tuple[str, ...] = ("cpu",)
    examples: tuple[Any, ...] = ()  # in NumPy; large floating ones in JAX, on their device
    wanted: tuple[int, ...] = ()  # the examples that ask for a gradient
    shapes: Any = None
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    order: int = 1
    precision: Format | None = None
    seed: int = 0
    effort: Effort = Effort.DEFAULT
    deadline: float = math.inf  # by the system's clock, at which the user's budget is spent
    brief: bool = False
    sweep: bool = False
    with_laws: bool = False  # even if the subject is a library's op, or refops' own
    sharers: int = dataclasses.field(default_factory=_test_workers)  # processes that share its devices
    binding: Binding | None = None  # None if the kernel takes positional arrays and nothing else
    kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    chosen: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the value of each `one_of`
    writes: tuple[str | int, ...] = ()
    sizes: Any = None
    configs: Any = None  # which configurations of Triton's tuner are run
    is_a_solution: bool = False  # of a problem file: nothing is due of it beyond the value at the examples' shape
    without_gradient: tuple[int, ...] = ()  # the arrays for which a solution gives none
    only_plain_gradients: bool = False  # the other cases are judged by their value alone
    remarks: tuple[str, ...] = ()  # for the report
    title: Topic | None = None  # what to call the op and the subject, if not by their own names
    opening: Sequence[str] = ()  # of the call or command that reruns a case, if it cannot be worked out here

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def truth(self) -> Reference:
        return self.binding.reference if self.binding else reference_for(self.reference, self.params, self.sweep)

    @functools.cached_property
    def topic(self) -> Topic:
        dtype = self.dtype or next((x for x in self.examples if is_floating(x)), self.examples[0]).dtype.name
        subject = self.kernel if isinstance(self.kernel, str) else self.framework
        names = self.title or Topic(self.truth.name, subject, dtype)
        return Topic(names.op, names.subject, dtype, {**self.truth.params, **self.chosen}, self._kernels_name())

    def _kernels_name(self) -> str:
        """Empty where the op's name, or the command's title, says more."""
        if self.title or not self.examples or not callable(self.kernel):
            return ""
        owner = getattr(self.kernel, "__self__", None)
        name = name_of(owner if name_of(self.kernel) in ("apply", "forward") and owner is not None else self.kernel)
        return "kernel" if name == "<lambda>" else name

    @property
    def adapter(self) -> type[Function]:
        return registry.adapter("jax" if self.framework == OWN else self.framework)

    @property
    def is_library(self) -> bool:
        """Whether the subject is a framework's own op, which need not exist for every dtype."""
        return self.kernel is None and self.framework != OWN

    @property
    def wants_a_gradient(self) -> bool:
        """Whether an example or a parameter asks for one."""
        return not self.is_a_solution and bool(self.wanted or self.adapter.wants_gradient(self.kernel))

    @property
    def is_quick(self) -> bool:
        return self.effort is Effort.QUICK

    @property
    def runs_its_whole_plan(self) -> bool:
        """Or at least the plain case, at a shape of refops' own choice."""
        return not self.only and self.shapes is None and PLAIN not in self.skip and self.deadline == math.inf

    @property
    def has_large_tangents(self) -> bool:
        """Forward mode and second order are checked at a large size only if the user has pinned it."""
        return self.shapes is not None and not self.is_a_solution

    is_judged_on_a_gpu = staticmethod(is_judged_on_a_gpu)

    def callable(self) -> Callable[..., Any]:
        if self.kernel is not None:
            return load(self.kernel) if isinstance(self.kernel, str) else self.kernel
        if self.framework == OWN:
            return self.truth  # type: ignore[return-value]
        own = registry.table(self.framework)[self.truth.name]
        if own is None:
            raise Unsupported(f"refops knows no such op in {self.framework}")
        return functools.partial(own, **self.truth.settings)

    @functools.cached_property
    def call(self) -> Call:
        return self._call_for(self.suite.spec)

    def _call_for(self, spec: Spec) -> Call:
        own = self.truth.call
        roles = {name: Role.TARGET if arg.role == "target" else Role.DATA for name, arg in spec.args.items()}
        roles |= {list(roles)[i]: Role.FIXED for i in self.without_gradient}
        if self.binding and self.examples:
            call, given = self.binding.call, iter(roles.items())
            leaves = [leaf if leaf.role is Role.SETTING else _in_its_role(leaf, *next(given)) for leaf in call.leaves]
            call = call.but(leaves=tuple(leaves))
        else:
            call = Call.of_arrays(roles).but(keywords=self.kwargs)
            if self.binding:
                call = call.but(canonical=self.binding.call.canonical, mesh=self.binding.call.mesh)
        if own and own.written:
            call = call.but(written=own.written, returns=own.returns)
        return call.but(writable=self._writable(list(roles)), writes_cotangent=COTANGENT in self.writes)

    def _writable(self, names: Sequence[str]) -> tuple[int, ...]:
        if not self.writes:
            return ()
        tops = self.binding.call.tops if self.binding and self.examples else range(len(names))
        return signatures.positions_of(self.writes, names, tops, self.callable())

    def function(self, device: str) -> Function:
        if self.framework != OWN:
            return self.adapter(self.callable(), self.call, device)
        identity = self.truth.name, self.truth.settings
        order = 0 if self.truth.spec.outputs.quantised else self.order
        return PackedFunction(self.callable(), self.call, device, QUANTITIES_OF_ORDER[order], identity)

    @functools.cached_property
    def suite(self) -> Suite:
        """The jobs of one gate share it, unless their kernels take or write other arguments."""
        shelf = self.binding.shelf if self.binding else NOWHERE
        spec = self._declared_spec() if self.truth.op else shelf.get("spec", self._inferred_spec)
        spec = self._as_described(spec)
        steps = self._steps_of_its_mesh(spec)
        spec = in_steps(spec, steps)
        shelf = shelf.part(len(spec.args), spec.written, self.dtype, repr(self.shapes), *steps.items())
        suite = shelf.get("suite", lambda: self._suite_for(spec).on(shelf))
        if isinstance(self.truth, EagerReference):  # another suite may have lent it its own since
            self.truth.stand_in = suite.maker.stand_in
        return suite

    def _steps_of_its_mesh(self, spec: Spec) -> dict[str, int]:
        """For each dimension that a JAX kernel splits among shards, the number that its sizes must divide by."""
        if self.kernel is None or not issubclass(self.adapter, JaxFunction):
            return {}
        count = len(devices_of(split(self.devices[0])[0]))
        if count < 2:
            return {}

        def like(shapes: Shapes) -> list[Like]:
            return list(map(Like, shapes, self._dtypes(spec)))

        with self.adapter(self.callable(), self._call_for(spec), self.devices[0]) as function:
            usual = like(tuple(x.shape for x in self.examples) or spec.shapes())
            shards = math.prod(function.mesh_sizes(usual).values())
            if not self.examples and not function.mesh_divides(usual):  # so no trace has shown the mesh
                shards = max(shards, count)
            return steps_among(spec, shards, lambda shapes: function.mesh_divides(like(shapes)))

    def _suite_for(self, spec: Spec) -> Suite:
        leaves = self.binding.call.arrays if self.binding else []
        trained = [i for i, leaf in enumerate(leaves) if leaf.role is Role.PARAMETER]
        maker = Maker(spec, self._dtypes(spec), self.examples, trained)
        if isinstance(self.truth, EagerReference):
            self.truth.stand_in = maker.stand_in
        # The references are pure programs that XLA tiles by itself, so they have no state and no tiles to cross.
        only_small = self.framework == OWN
        on_a_gpu = not only_small and all(map(self.is_judged_on_a_gpu, self.devices))
        scope = Scope((), self.effort, on_a_gpu, self.adapter.strided, self.brief, only_small)
        tries_a_giant = on_a_gpu and self.kernel is not None
        scope = dataclasses.replace(scope, loops_in_python=not self.truth.is_traced, tries_a_giant=tries_a_giant)
        scope = dataclasses.replace(scope, laws=self._laws())
        if self.binding and self.adapter.strided:
            scope = dataclasses.replace(scope, example_layouts=self.binding.layouts)
        suite = Suite(maker, self.truth.outputs, self.truth.cost, scope, self.seed)
        if not spec.declared and not self._is_inside(suite):
            suite = within(suite, widest_that_works(suite, self._is_inside, or_the_span=True) or {})
        if self.shapes is None:
            suite.outputs(suite.abstract(spec.shapes()))  # says why, if the reference refuses them
            return suite
        pinned = []
        for readings in pinned_candidates(self.shapes, spec):
            pinned.append(next(filter(suite.accepts, readings), readings[0]))
            arrays = suite.abstract(pinned[-1])
            outputs = suite.outputs(arrays)
            for device in self.devices:
                require_room_for(arrays, outputs, device)
        return dataclasses.replace(suite, scope=dataclasses.replace(scope, pinned=pinned))

    def _laws(self) -> tuple[str, ...]:
        """Those of a user's kernel are always tried. Those of hundreds of ops take too long for that."""
        is_named = any(families_of(name) & LAWS for name in self.only)
        is_asked_for = self.with_laws or self.effort is Effort.THOROUGH or is_named
        if self.is_a_solution or self.sweep or (self.kernel is None and not is_asked_for):
            return ()
        left_out = {Law.MODES} if self.order < 2 else set()
        left_out |= {Law.LINEARITY, Law.WANTED} if not self.order else set()
        left_out |= set() if any(map(is_gpu, self.devices)) else {Law.CAPTURE}
        laws = [law.value for law in Law if law not in left_out] if registry.has_transforms(self.adapter) else []
        return (*([RULES] if self.order and not self.truth.op else []), *laws)

    def _is_inside(self, suite: Suite) -> bool:
        """Whether the reference takes plain values, of either sign unless the suite has other domains."""
        device = self.devices[0]
        try:
            case = suite.case(Entry(NOISE, NOISE if suite.maker.spreads else PLAIN, suite.plan.spec.shapes()))
            assert case
            backend = backend_for(self.truth, case.arrays, device, self.is_judged_on_a_gpu(device))
            require_inside(Expected(self.truth, placed(case, backend, with_tangents=False), backend=backend))
        except OutsideDomain:
            return False
        except UsageError:  # it refuses the shape, or cannot be afforded, which the run itself will say
            pass
        return True

    def _as_described(self, spec: Spec) -> Spec:
        """With what the user has said through `arg`, `sizes` and `writes`."""
        own = self.truth.call
        spec = dataclasses.replace(spec, written=(*self._writable(list(spec.args)), *(own.written if own else ())))
        aliases: dict[str, str] = {}
        if self.binding:
            spec = dataclasses.replace(spec, domains={**spec.domains, **self.binding.domains})
            for i, dims in self.binding.dims.items():
                aliases |= dict(zip(dims, spec.arg_list[i].dims.split(), strict=True))
        for name, arg in spec.args.items():
            aliases |= {f"{name}[{axis}]": dim for axis, dim in enumerate(arg.dims.split())}
        return spec if self.sizes is None else with_sizes(spec, self.sizes, aliases)

    def _dtypes(self, spec: Spec) -> list[np.dtype]:
        usual = {"index": self.adapter.index_dtype, "mask": "bool"}
        declared = [np.dtype(arg.dtype or usual.get(arg.role, "float32")) for arg in spec.arg_list]
        given = [x.dtype for x in self.examples] or declared
        if self.dtype is None:
            return given
        # Where float8 elements stand beside wider scales, a dtype is meant for those of its own sort.
        wanted, floating = np.dtype(self.dtype), set(filter(is_floating_dtype, given))
        replaced = {one for one in floating if only_stores(one) == only_stores(wanted)} or floating
        return [wanted if one in replaced else one for one in given]

    def _inferred_spec(self) -> Spec:
        truth, examples = self.truth, self.examples
        if not examples:
            raise UsageError(
                f"{the_reference(truth.name)} is not a refops op, so its arguments are unknown. "
                "Pass example arrays after it."
            )
        truth.outputs(examples)  # says why, if the reference refuses them
        roles = [leaf.role for leaf in self.binding.call.arrays] if self.binding else [Role.DATA] * len(examples)
        targets = [
            i
            for i, role in enumerate(roles)
            if role is Role.FIXED or (role is Role.DATA and self.wanted and i not in self.wanted)
        ]
        dims, domains = (self.binding.dims, self.binding.domains) if self.binding else ({}, {})
        return inferred(truth, examples, dims, domains, targets)

    def _declared_spec(self) -> Spec:
        assert self.truth.op
        spec, least = self.truth.spec, declaration_of(self.truth.op).required
        if self.examples:
            count = len(self.examples)
        elif self.kernel is not None:
            count = signatures.arity(
                self.adapter, self.callable(), least, len(spec.args), self.kwargs, self.truth.settings
            )
        else:  # libraries draw their own masks, and reach a fused kernel for an implicit one only if they get no other
            last = spec.arg_list[-1]
            is_left_out = (spec.implicit_mask and last.role == "mask") or (last.drawn and self.is_library)
            count = len(spec.args) - 1 if is_left_out else len(spec.args)
        if not least <= count <= len(spec.args):
            raise UsageError(
                f"The kernel takes {count} array(s), but the reference is {self.truth.op!r}. Pass its other arguments "
                "in `kwargs`, or bind them with a lambda and tell the reference about them with `params`."
            )
        spec = specs.with_first_arguments(spec, count)
        require_structures(spec, self.examples)
        return specs.without_unused_dimensions(specs.like_examples(spec, self.examples) if self.examples else spec)


def _in_its_role(leaf: Leaf, name: str, role: Role) -> Leaf:
    role = role if leaf.role is Role.DATA or role is Role.FIXED else leaf.role
    return Leaf(name, role, slot=leaf.slot, sharding=leaf.sharding)
