"""One subject, one reference, one dtype: the unit of work."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from checks import subjects
from checks.cases.arrays import Maker
from checks.cases.shapes import like_examples, pinned_candidates, resolve
from checks.cases.suite import Suite
from checks.derivatives import QUANTITIES
from checks.devices import require_room
from checks.dtypes import is_floating
from checks.errors import Unsupported, UsageError
from checks.loading import load
from checks.result import Result
from checks.subjects.base import Subject
from checks.subjects.reference_subject import ReferenceSubject
from checks.truth.reference import Reference, reference_for
from refops._inputs import Inputs
from refops._oracle import widen

OWN = "refops"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """`kernel` is a function, its address as module:name, or None for the library's (or refops') own op."""

    reference: Callable[..., Any] | str
    framework: str = OWN
    kernel: Callable[..., Any] | str | None = None
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str | None = "float32"  # None keeps the examples' own
    devices: tuple[str, ...] = ("cpu",)
    examples: tuple[np.ndarray, ...] = ()
    fixed: tuple[int, ...] = ()  # examples that want no gradient
    shapes: Any = None
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    order: int = 1
    precision: str | None = None
    seed: int = 0
    brief: bool = False
    sweep: bool = False
    sharers: int = 1  # processes that sweep on the same devices at once

    @functools.cached_property
    def truth(self) -> Reference:
        return reference_for(self.reference, self.params, elementwise=self.sweep)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def adapter(self) -> type[Subject]:
        return subjects.adapter("jax" if self.framework == OWN else self.framework)

    def function(self) -> Callable[..., Any]:
        if self.kernel is not None:
            return load(self.kernel) if isinstance(self.kernel, str) else self.kernel
        if self.framework == OWN:
            return self.truth
        own = subjects.table(self.framework)[self.truth.name]
        if own is None:
            raise Unsupported(f"refops knows no such op in {self.framework}")
        return functools.partial(own, **self.truth.settings)

    def subject(self, device: str) -> Subject:
        if self.framework == OWN and not self.sweep:
            return ReferenceSubject(self.truth, device, QUANTITIES[self.order])
        return self.adapter(self.function(), device)

    def result(self, case: str, quantity: str, device: str, verdict: str, **details: Any) -> Result:
        dtype = self.dtype or next(x.dtype.name for x in self.examples if is_floating(x))
        subject = self.kernel if isinstance(self.kernel, str) else self.framework
        where: dict[str, Any] = {"op": self.truth.name, "params": self.truth.params, "subject": subject}
        return Result(**where, device=device, dtype=dtype, case=case, quantity=quantity, verdict=verdict, **details)

    def suite(self) -> Suite:
        op, inputs = self.truth.op, self._inputs()
        given = [x.dtype for x in self.examples] or [
            np.dtype({"index": "int32", "mask": "bool"}.get(arg.role, "float32")) for arg in inputs.args.values()
        ]
        dtypes = [np.dtype(self.dtype) if self.dtype and is_floating(np.empty(0, one)) else one for one in given]
        if self.framework.startswith("torch") and not self.examples:  # PyTorch indexes with 64 bits
            dtypes = [np.dtype("int64") if one.kind == "i" else one for one in dtypes]
        edges = [x for point in op._declared.points for x in point.arrays] if op and inputs.elementwise else []
        maker = Maker(inputs, self.truth.settings, dtypes, self.examples, edges)
        suite = Suite(maker, self.truth.outputs, self.seed, strided=self.adapter.strided, brief=self.brief)
        if self.shapes is None:
            suite.outputs(suite.abstract(resolve(inputs, {}, self.truth.settings)))
            return suite
        pinned = []
        for readings in pinned_candidates(self.shapes, inputs, self.truth.settings):
            pinned.append(next(filter(suite.accepts, readings), readings[0]))
            suite.outputs(suite.abstract(pinned[-1]))  # says why, if the reference refuses them
            require_room(max(map(math.prod, pinned[-1])))
        return dataclasses.replace(suite, pinned=pinned)

    def _inputs(self) -> Inputs:
        op, count = self.truth.op, len(self.examples)
        if op is None:
            if not count:
                raise UsageError(
                    f"The reference {self.truth.name} is not a refops op, so its arguments are unknown. "
                    "Pass example arrays after it."
                )
            inputs = like_examples(None, self.truth.argument_names(count), self.examples)
            self.truth.outputs(self.examples)
            logits = self.truth.logits(list(map(widen, self.examples)))
            args = {
                name: dataclasses.replace(
                    arg, role="target" if i in self.fixed and arg.floating else arg.role, maskable=logits[i]
                )
                for i, (name, arg) in enumerate(inputs.args.items())
            }
            return dataclasses.replace(inputs, args=args, maskable=any(logits))
        names = list(op._declared.inputs.args)
        least = sum(op._signature.parameters[name].default is inspect.Parameter.empty for name in names)
        if not count:
            count = self._arity(names, least) if self.kernel is not None else len(names)
            # Libraries reach their fused causal kernels only without a mask.
            count -= self.kernel is None and bool(self.truth.settings.get("causal"))
        if not least <= count <= len(names):
            raise UsageError(
                f"The kernel takes {count} array(s), but the reference is {op!r}. A kernel receives arrays only: "
                "bind its other arguments with a lambda, and tell the reference about them with `params`."
            )
        declared = op._declared.inputs
        declared = dataclasses.replace(declared, args={name: declared.args[name] for name in names[:count]})
        return like_examples(declared, names, self.examples) if self.examples else declared

    def _arity(self, names: Sequence[str], least: int) -> int:
        """Required positional parameters count, and so do optional ones that look like the op's optional arrays."""
        try:
            parameters = list(self.adapter.signature(self.function()).parameters.values())
        except (TypeError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            return least
        positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        count = sum(p.default is p.empty for p in positional)
        settings = {*self.truth.settings, "dim", "out", "dtype", "name", "is_causal", "sm_scale", "softmax_scale"}
        for p in positional[count : len(names)]:
            if count >= least and (p.default is not None or p.name in settings):
                break
            count += 1
        return max(count, least) if any(p.kind is p.VAR_POSITIONAL for p in parameters) else count
