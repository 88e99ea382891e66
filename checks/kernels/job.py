"""One subject, one reference, one dtype: the unit of work."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks.cases.arrays import Maker
from checks.cases.plan import Scope
from checks.cases.shapes import pinned_candidates
from checks.cases.suite import Suite
from checks.core.call import Call, Role, positional_parameters
from checks.core.devices import is_gpu
from checks.core.errors import Unsupported, UsageError
from checks.core.formats import Format, is_floating, is_floating_dtype
from checks.core.result import Topic
from checks.core.spec import Spec
from checks.core.words import QUANTITIES_OF_ORDER, Effort
from checks.frameworks import registry
from checks.frameworks.function import Function
from checks.frameworks.jax.backend import require_room_for
from checks.frameworks.jax.devices import judging_device
from checks.frameworks.jax.packed import PackedFunction
from checks.kernels.loading import load
from checks.truth import specs
from checks.truth.reference import JaxReference, reference_for
from refops.toolkit import declaration_of

OWN = "refops"  # in place of a framework: the references themselves are the subject
# Optional parameters of a kernel that are None by default, and yet no arrays.
_USUAL_SETTINGS = {"dim", "out", "dtype", "name", "is_causal", "sm_scale", "softmax_scale"}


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
    brief: bool = False
    sweep: bool = False
    sharers: int = 1  # processes that sweep on the same devices at once

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def truth(self) -> JaxReference:
        return reference_for(self.reference, self.params, elementwise=self.sweep)

    @functools.cached_property
    def topic(self) -> Topic:
        dtype = self.dtype or next(x.dtype.name for x in self.examples if is_floating(x))
        subject = self.kernel if isinstance(self.kernel, str) else self.framework
        return Topic(self.truth.name, subject, dtype, self.truth.params)

    @property
    def adapter(self) -> type[Function]:
        return registry.adapter("jax" if self.framework == OWN else self.framework)

    @property
    def is_library(self) -> bool:
        """Whether the subject is a framework's own op, which need not exist for every dtype."""
        return self.kernel is None and self.framework != OWN

    @property
    def is_quick(self) -> bool:
        return self.effort is Effort.QUICK

    @staticmethod
    def is_judged_on_a_gpu(device: str) -> bool:
        return is_gpu(device) and is_gpu(judging_device(device))

    def callable(self) -> Callable[..., Any]:
        if self.kernel is not None:
            return load(self.kernel) if isinstance(self.kernel, str) else self.kernel
        if self.framework == OWN:
            return self.truth
        own = registry.table(self.framework)[self.truth.name]
        if own is None:
            raise Unsupported(f"refops knows no such op in {self.framework}")
        return functools.partial(own, **self.truth.settings)

    @property
    def call(self) -> Call:
        args = self.suite.spec.args
        return Call.of_arrays({name: Role.TARGET if arg.role == "target" else Role.DATA for name, arg in args.items()})

    def function(self, device: str) -> Function:
        if self.framework != OWN:
            return self.adapter(self.callable(), self.call, device)
        identity = self.truth.name, self.truth.settings
        return PackedFunction(self.truth, self.call, device, QUANTITIES_OF_ORDER[self.order], identity)

    @functools.cached_property
    def suite(self) -> Suite:
        spec = self._declared_spec() if self.truth.op else self._inferred_spec()
        maker = Maker(spec, self._dtypes(spec), self.examples)
        # The references are pure programs that XLA tiles by itself, so they have no state and no tiles to cross.
        only_small = self.framework == OWN
        on_a_gpu = not only_small and all(map(self.is_judged_on_a_gpu, self.devices))
        scope = Scope((), self.effort, on_a_gpu, self.adapter.strided, self.brief, only_small)
        suite = Suite(maker, self.truth.outputs, self.truth.cost, scope, self.seed)
        if self.shapes is None:
            suite.outputs(suite.abstract(spec.shapes()))  # says why, if the reference refuses them
            return suite
        pinned = []
        for readings in pinned_candidates(self.shapes, spec):
            pinned.append(next(filter(suite.accepts, readings), readings[0]))
            suite.outputs(suite.abstract(pinned[-1]))
            for device in self.devices:
                require_room_for(suite.abstract(pinned[-1]), device)
        return dataclasses.replace(suite, scope=dataclasses.replace(scope, pinned=pinned))

    def _dtypes(self, spec: Spec) -> list[np.dtype]:
        usual = {"index": self.adapter.index_dtype, "mask": "bool"}
        given = [x.dtype for x in self.examples] or [np.dtype(usual.get(arg.role, "float32")) for arg in spec.arg_list]
        return [np.dtype(self.dtype) if self.dtype and is_floating_dtype(one) else one for one in given]

    def _inferred_spec(self) -> Spec:
        truth, examples = self.truth, self.examples
        if not examples:
            raise UsageError(
                f"The reference {truth.name} is not a refops op, so its arguments are unknown. "
                "Pass example arrays after it."
            )
        truth.outputs(examples)  # says why, if the reference refuses them
        fixed = [i for i in range(len(examples)) if self.wanted and i not in self.wanted]
        return specs.inferred(truth.argument_names(len(examples)), examples, truth.survey(examples), fixed)

    def _declared_spec(self) -> Spec:
        assert self.truth.op
        spec, least = self.truth.spec, declaration_of(self.truth.op).required
        if self.examples:
            count = len(self.examples)
        elif self.kernel is not None:
            count = self._arity(list(spec.args), least)
        else:  # libraries reach their fused kernels for an implicit mask only if they get no other
            count = len(spec.args) - 1 if spec.implicit_mask else len(spec.args)
        if not least <= count <= len(spec.args):
            raise UsageError(
                f"The kernel takes {count} array(s), but the reference is {self.truth.op!r}. A kernel receives arrays "
                "only: bind its other arguments with a lambda, and tell the reference about them with `params`."
            )
        spec = specs.with_first_arguments(spec, count)
        return specs.like_examples(spec, self.examples) if self.examples else spec

    def _arity(self, names: Sequence[str], least: int) -> int:
        """Required positional parameters count, and so do optional ones that look like the op's optional arrays."""
        kernel, adapter = self.callable(), self.adapter
        try:
            signature = adapter.signature(kernel)
        except (TypeError, ValueError):  # built-in functions have none
            return least
        positional = positional_parameters(signature)
        count = sum(p.default is p.empty for p in positional)
        for p in positional[count : len(names)]:
            if count >= least and (p.default is not None or p.name in {*self.truth.settings, *_USUAL_SETTINGS}):
                break
            count += 1
        takes_any_number = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
        return max(count, least) if takes_any_number else count
