"""Finds the calls of custom ops in a computation, and gives each to `torch.library.opcheck`."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from checks.core.errors import describe, first_line, loses_the_device
from checks.core.result import Observation
from checks.core.words import Kind, Verdict
from checks.frameworks.torch import private
from checks.frameworks.torch.modes import EachOp

_PYTORCHS_OWN = ("aten", "prims", "prim", "profiler", "higher_order", "refops")
# Each of opcheck's tests, with what it is about. One that is not passed spoils those after it.
_TESTS = {
    "test_schema": "what its schema says that it writes to and returns views of",
    "test_autograd_registration": "how its derivative is registered",
    "test_faketensor": "its fake implementation",
    "test_aot_dispatch_dynamic": "its results and gradients as torch.compile traces them",
}
_LACKING = (
    "no fake impl",
    "no abstract impl",
    "meta kernel",
    "with meta tensors",
    "no autograd formula",
    "nyi",
    "unsupportedoperator",
    "dynamicoutputshape",
    "datadependent",
    "data-dependent",
    "not implemented for '",
)


class OpCall(NamedTuple):
    op: Any
    args: Any
    kwargs: Any


class _Differentiated(torch.overrides.TorchFunctionMode):
    """Notes the ops that autograd sees. One inside the `forward` of a Function needs no derivative of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.ops: set[Any] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            self.ops.add(getattr(func, "overloadpacket", func))
        return func(*args, **(kwargs or {}))


def calls_in(run: Callable[[], Any]) -> list[OpCall]:
    """The first call of each, on copies of its arguments."""
    found: dict[Any, OpCall] = {}
    differentiated = _Differentiated()

    def handle(func: Any, args: Any, kwargs: Any) -> Any:
        if getattr(func, "namespace", "aten") not in _PYTORCHS_OWN and func not in found:
            needs_gradients = func.overloadpacket in differentiated.ops

            def copy_of(x: torch.Tensor) -> torch.Tensor:
                return x.detach().clone().requires_grad_(x.requires_grad and needs_gradients)

            found[func] = OpCall(func, *private.pytree.tree_map_only(torch.Tensor, copy_of, (args, kwargs)))
        return func(*args, **kwargs)

    with contextlib.suppress(Exception), differentiated, EachOp(handle):  # other checks report what it raises
        run()
    return list(found.values())


def observation(call: OpCall) -> Observation | None:
    """Of the first test that it fails or cannot take."""
    for test, topic in _TESTS.items():
        outcome = torch.library.opcheck(*call, test_utils=test, raise_exception=False)[test]
        if not isinstance(outcome, Exception):
            continue
        if loses_the_device(outcome):
            raise outcome
        if any(phrase in repr(outcome).lower() for phrase in _LACKING):
            return Observation.remark(f"Not checked: {call.op} in opcheck's {test}. {first_line(outcome)}")
        message = f"{call.op} fails {test} of torch.library.opcheck, which is about {topic}."
        return Observation(Verdict.FAIL, Kind.RAISED, message, evidence=tuple(describe(outcome).splitlines()))
    return None
