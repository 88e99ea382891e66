"""PyTorch functions and modules, and through them Triton and CUDA extensions."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.autograd import forward_ad

from checks.cases.case import Case
from checks.cases.layouts import Storage, lay_out
from checks.devices import device_name, missing, split
from checks.errors import Unsupported
from checks.subjects.base import Outcome, Subject, flatten, unsupported_if
from refops._oracle import to_numpy

NO_RULE = (
    "you must implement",
    "forward ad",
    "forward-mode ad",
    "once_differentiable",
    "double backward",
    "no autograd formula",
    "on tensor that requires grad",
    "tensors that require gradient",
    "variable that requires grad. use",
    "don't support automatic differentiation",
    "derivative for",
    "has no attribute 'jvp'",
)


def to_torch(x: np.ndarray, device: Any) -> torch.Tensor:
    if x.dtype == jnp.bfloat16:
        return torch.from_numpy(x.view("int16").copy()).view(torch.bfloat16).to(device)
    return torch.from_numpy(np.array(x)).to(device)


def torch_device(device: str) -> torch.device:
    kind, index = split(device)
    found = torch.cuda.device_count() if kind == "gpu" else 1
    if index >= found:
        raise missing(device, "PyTorch", found, "With an NVIDIA driver, install a CUDA build of torch")
    return torch.device("cuda", index) if kind == "gpu" else torch.device("cpu")


def place_of(x: torch.Tensor) -> str:
    return device_name("gpu" if x.is_cuda else x.device.type, x.device.index)


@contextlib.contextmanager
def scope(device: torch.device) -> Iterator[None]:
    """Gradients on and the device current. The caller's random state is put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if "torch._dynamo" in sys.modules:  # past its limit, torch.compile would quietly run eagerly
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=512, accumulated_recompile_limit=4096))
        yield


def _is_autograd_class(thing: Any) -> bool:
    return isinstance(thing, type) and issubclass(thing, torch.autograd.Function)


class TorchSubject(Subject):
    def __init__(self, function: Any, device: str) -> None:
        super().__init__(function.apply if _is_autograd_class(function) else function, device)
        self._device = torch_device(device)

    @staticmethod
    def signature(function: Callable[..., Any]) -> inspect.Signature:
        owner: Any = getattr(function, "__self__", function)
        if _is_autograd_class(owner):
            parameters = list(inspect.signature(owner.forward).parameters.values())
            return inspect.Signature(parameters[owner.setup_context is torch.autograd.Function.setup_context :])
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)

    def _call(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return flatten(self.function(*arrays), torch.is_tensor)

    def _floating(self, arrays: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [y for y in self._call(arrays) if y.is_floating_point() or y.is_complex()]

    def run(self, case: Case, quantity: str) -> Outcome:
        # torch_vjp(g) = conj(jax_vjp(conj(g)))
        cotangents = [_conjugate(g) for g in case.cotangents] if quantity in ("grad", "grad2") else []
        layouts = [*(case.layouts or ["dense"] * len(case.arrays)), *[case.cotangent_layout] * len(cotangents)]
        stored: list[Storage] = list(map(lay_out, [*case.arrays, *cotangents], layouts))
        with scope(self._device):
            buffers = [to_torch(storage.buffer, self._device) for storage in stored]
            views = [buffer.as_strided(s.shape, s.strides).detach() for buffer, s in zip(buffers, stored, strict=True)]
            with contextlib.nullcontext() if quantity == "value" else unsupported_if(NO_RULE):
                outputs = self._measure(quantity, views[: len(case.arrays)], views[len(case.arrays) :], case)
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        arrays = [y if y is None else to_numpy(y).copy() for y in outputs]
        return Outcome(
            [y if y is None or not cotangents else _conjugate(y) for y in arrays],
            [place_of(y) for y in outputs if y is not None],
            [i for i, storage in enumerate(stored) if storage.differs_from(to_numpy(buffers[i]))],
        )

    def _measure(self, quantity: str, arrays: list[Any], cotangents: list[Any], case: Case) -> Sequence[Any]:
        if quantity == "value":
            return self._call(arrays)
        tangents = [t if t is None else to_torch(t, self._device) for t in case.tangents]
        if quantity == "jvp":
            return self._forward(arrays, tangents)
        moving = [x for x, t in zip(arrays, tangents, strict=True) if t is not None]
        if quantity == "grad2":
            first = pull(
                self._floating([x.requires_grad_(t is not None) for x, t in zip(arrays, tangents, strict=True)]),
                moving,
                [g.requires_grad_() for g in cotangents],
                again=True,
            )
            return pull(first, moving, [t for t in tangents if t is not None])
        floating = [x.requires_grad_() for x in arrays if x.is_floating_point() or x.is_complex()]
        try:
            return pull(self._floating(arrays), floating, cotangents)
        except RuntimeError:
            if len(moving) == len(floating):
                raise
        # Some losses refuse to differentiate their targets.
        fixed = [x if t is not None else x.detach() for x, t in zip(arrays, tangents, strict=True)]
        return pull(self._floating(fixed), floating, cotangents)

    def _forward(self, arrays: list[Any], tangents: list[Any]) -> list[Any]:
        with forward_ad.dual_level():
            # A tangent must share its primal's layout, which a stride of 0 makes impossible.
            duals = [
                x if t is None else forward_ad.make_dual(x.contiguous(), t)
                for x, t in zip(arrays, tangents, strict=True)
            ]
            pushed = [forward_ad.unpack_dual(y).tangent for y in self._floating(duals)]
            if all(t is None for t in pushed):
                raise Unsupported("the result carries no forward-mode derivative")
            return [t if t is None else t.clone() for t in pushed]

    def is_safe_on_cpu(self, case: Case) -> bool:
        """A raw CUDA kernel would fault on host pointers. There is none if replaying the ATen calls does the same."""
        from torch.fx.experimental.proxy_tensor import make_fx

        def both(*arrays: Any) -> list[Any]:
            outputs = self._call(arrays)
            wanted = [y for y in outputs if y.requires_grad]
            inputs = [x for x in arrays if x.requires_grad]
            return [*outputs, *(g for g in (pull(wanted, inputs, wanted) if wanted else ()) if g is not None)]

        def inputs(scale: float) -> list[Any]:
            tensors = [to_torch(x, self._device) for x in case.arrays]
            return [(x * scale).requires_grad_() if x.is_floating_point() or x.is_complex() else x for x in tensors]

        try:
            with scope(self._device):
                graph = make_fx(both)(*inputs(1))
                own = {getattr(node.target, "namespace", "aten") for node in graph.graph.nodes} <= {"aten", "prims"}
                pairs = zip(graph(*(x.detach() for x in inputs(0.5))), both(*inputs(0.5)), strict=True)
                return own and all(torch.allclose(a, b, 1e-2, 1e-2, equal_nan=True) for a, b in pairs)
        except Exception:
            return False

    def from_jax(self, x: Any) -> Any:
        return torch.from_dlpack(x.block_until_ready())

    def to_jax(self, y: Any) -> Any:
        if y.is_cuda:
            torch.cuda.current_stream(y.device).synchronize()
        return jax.dlpack.from_dlpack(y.detach().resolve_conj().contiguous())

    def value(self, arrays: Sequence[Any]) -> Any:
        with scope(self._device):
            return self._call(arrays)[0]

    def slopes(self, arrays: Sequence[Any]) -> Sequence[Any]:
        with scope(self._device), unsupported_if(NO_RULE):
            leaves = [x.detach().requires_grad_() for x in arrays]
            found = pull(self._call(leaves), leaves, [torch.full_like(leaves[0], -1)])
            return [torch.zeros_like(leaves[0]) if g is None else g for g in found]


class CompiledTorchSubject(TorchSubject):
    def __init__(self, function: Callable[..., Any], device: str) -> None:
        super().__init__(function, device)
        plain = self.function
        self.function = torch.compile(lambda *arrays: plain(*arrays))

    def _forward(self, arrays: list[Any], tangents: list[Any]) -> list[Any]:
        raise Unsupported("torch.compile has no forward mode")

    def is_safe_on_cpu(self, case: Case) -> bool:
        return False


def _conjugate(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.conj(x)) if x.dtype.kind == "c" else x


def pull(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], again: bool = False
) -> Sequence[Any]:
    pairs = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y is not None and y.requires_grad]
    if not pairs:
        raise Unsupported("the result is not connected to its inputs by autograd")
    ys, gs = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, inputs, gs, create_graph=again, allow_unused=True)
