"""ATen operations as steps."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from checks.core.errors import mentions
from checks.core.formats import FLOAT32, TF32, Format, coarsest
from checks.frameworks.steps import Stack, Step, StepKind
from checks.frameworks.torch.tensors import is_floating_tensor, numpy_dtype

_NAMES = {
    StepKind.EXACT: """abs neg relu hardtanh threshold clamp clamp_min clamp_max maximum minimum fmax fmin where
        masked_fill max min amax amin aminmax argmax argmin sort topk cummax cummin max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool2d clone _unsafe_view view cat stack flip roll repeat tril triu
        constant_pad_nd index index_select gather scatter embedding slice_backward select_backward slice_scatter
        select_scatter complex view_as_real view_as_complex _conj_physical conj_physical fill zero full zeros ones
        full_like zeros_like ones_like new_full new_zeros new_ones scalar_tensor arange eye diag_embed diagonal_backward
        masked_select index_put index_fill index_copy nan_to_num reflection_pad1d reflection_pad2d replication_pad1d
        replication_pad2d median kthvalue""",
    StepKind.JUMP: "floor ceil round trunc frac sign sgn fmod remainder floor_divide nextafter copysign",
    StepKind.CAST: "_to_copy copy",
    StepKind.ARITHMETIC: "add sub rsub mul",
    StepKind.SUM: "sum mean cumsum nansum",
    StepKind.PRODUCT: """mm bmm mv dot vdot addmm addmv addbmm baddbmm _addmm_activation _scaled_mm convolution
        convolution_backward""",
    StepKind.GATE: "sigmoid",
    StepKind.TAIL: "erfc",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
COMPARISONS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less},
    **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
}
SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax")
# The derivatives of functions with kinks. Their operands are the cotangent, and the number that picks the slope.
_PIECEWISE = {f"{name}_backward" for name in ("threshold", "hardtanh", "leaky_relu", "hardsigmoid", "hardswish", "elu")}
_ALSO_POINTWISE = {"gelu", "hardswish", "hardsigmoid", "leaky_relu", "log_sigmoid_forward", "softplus", "mish", "elu"}
# For each, the position of its left factor among its tensors.
_MATRIX_PRODUCTS = dict.fromkeys(("mm", "_scaled_mm", "bmm", "mv", "dot", "vdot"), 0)
_MATRIX_PRODUCTS |= dict.fromkeys(("addmm", "addmv", "baddbmm"), 1)
# Their error follows the norm of a whole matrix, as that of any factorisation does.
_BY_NORM = ("linalg_", "_linalg_", "cholesky", "triangular_solve")
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm")  # their schemas do not say that they write
_RUNNING_STATISTICS, _IN_TRAINING = slice(3, 5), 5  # among their arguments
_SEQUENCES, _CONTAINERS = (list, tuple), (list, tuple, dict)
_REPEATS_A_BACKWARD_PASS = contextvars.ContextVar("repeats a backward pass", default=False)


def is_in_the_backward_pass() -> bool:
    return torch._C._current_autograd_node() is not None or _REPEATS_A_BACKWARD_PASS.get()


@contextlib.contextmanager
def in_the_backward_pass(is_so: bool) -> Iterator[None]:
    """For an op that is run again, without autograd."""
    token = _REPEATS_A_BACKWARD_PASS.set(is_so)
    try:
        yield
    finally:
        _REPEATS_A_BACKWARD_PASS.reset(token)


@functools.cache
def takes_only_a_form(name: str) -> bool:
    """Whether an op reads nothing of its first operand but the shape, dtype and device."""
    return name.endswith("_like") or name.startswith("new_")


@functools.cache
def ignores_its_first_operand(name: str) -> bool:
    return name in ("copy", "fill", "zero") or takes_only_a_form(name)


@functools.cache
def plain_name(func: Any) -> str:
    """Without namespace or overload, and the same for an op and its in-place form."""
    return func.overloadpacket.__name__.removesuffix("_") if getattr(func, "namespace", "") == "aten" else ""


def shown_name(func: Any) -> str:
    """As a finding gives it."""
    return f"aten.{func.overloadpacket.__name__}" if plain_name(func) else str(func)


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((one.name for one in func._schema.arguments), args, strict=False)) | kwargs


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Those that hold plain numbers."""
    found = []
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, _SEQUENCES) else [tree]:
        if isinstance(part, torch.Tensor):
            if part.layout == torch.strided and not (part.is_meta or part.is_nested):
                found.append(part)
        elif isinstance(part, _CONTAINERS):
            found += tensors_in(part)
    return found


@functools.cache
def is_pointwise(func: Any) -> bool:
    """Some forms of an op lack the tag that its others have."""
    if not plain_name(func):
        return False
    packet = getattr(torch.ops.aten, plain_name(func), func.overloadpacket)
    is_tagged = torch.Tag.pointwise in getattr(packet, func._overloadname, func).tags
    return is_tagged or plain_name(func) in _ALSO_POINTWISE


def run_anywhere(func: Any, args: Any, kwargs: Any) -> Any:
    """The CPU has some ops only for float32 and wider, which a GPU has for the half types too."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        halves = [x for x in tensors_in(args) if x.is_floating_point() and x.itemsize == 2]
        if not halves or not mentions(error, ["not implemented for"]) or func._schema.is_mutable:
            raise
    args = pytree.tree_map(lambda x: x.float() if any(x is half for half in halves) else x, args)
    return pytree.tree_map(lambda y: y.to(halves[0].dtype) if is_floating_tensor(y) else y, func(*args, **kwargs))


def format_of(tensors: Sequence[torch.Tensor]) -> Format | None:
    return coarsest(Format.of(numpy_dtype(x.dtype)) for x in tensors if is_floating_tensor(x))


def kind_of(func: Any, outputs: Sequence[torch.Tensor]) -> StepKind:
    name = plain_name(func)
    if name in COMPARISONS:
        return StepKind.COMPARISON
    kind = StepKind.PRODUCT if "attention" in name else _KINDS.get(name, StepKind.ROUNDED)
    if name == "div" and func._overloadname.endswith("_mode"):
        return StepKind.JUMP
    if name in _PIECEWISE or (kind is not StepKind.EXACT and format_of(outputs) is None):
        return StepKind.JUMP
    return kind


def outputs_of(func: Any, args: Any, kwargs: Any, result: Any) -> list[torch.Tensor]:
    """What it returns, and any further arguments that it writes."""
    if isinstance(result, tuple) and plain_name(func).endswith("_backward") and isinstance(args[-1], list):
        result = [y for y, is_wanted in zip(result, args[-1], strict=False) if is_wanted]  # some give all, regardless
    outputs = tensors_in(result)
    if not hasattr(func, "_schema"):  # a higher-order op
        return outputs
    if not _written_parameters(func) and plain_name(func) not in _BATCH_NORMS:
        return outputs
    written = tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in _written_parameters(func)])
    if plain_name(func) in _BATCH_NORMS and args[_IN_TRAINING]:
        written += tensors_in(args[_RUNNING_STATISTICS])
    return outputs + [x for x in written if not any(x is y for y in outputs)]


@functools.cache
def _written_parameters(func: Any) -> list[tuple[int, str]]:
    return [(i, p.name) for i, p in enumerate(func._schema.arguments) if p.alias_info and p.alias_info.is_write]


def cut_factors(step: Step) -> Format | None:
    """TF32, if PyTorch's settings let this step run in it on a GPU. By default they do for a convolution."""
    if step.kind is not StepKind.PRODUCT or step.format != FLOAT32:
        return None
    settings = torch.backends.cudnn.conv if "convolution" in step.name else torch.backends.cuda.matmul
    return TF32 if settings.fp32_precision == "tf32" else None


class AtenStep(Step):
    """What kind of step an op is, for these arguments."""

    def __init__(self, func: Any, args: Any, kwargs: Any, outputs: Sequence[torch.Tensor]) -> None:
        self._func, self._plain = func, plain_name(func)
        self.name = shown_name(func)
        self.kind, self.format = kind_of(func, outputs), format_of(outputs)
        self.by_norm = self._plain.startswith(_BY_NORM) and "norm" not in self._plain
        self.takes_float8 = self._plain == "_scaled_mm"
        inputs = tensors_in((args, kwargs))
        if self.kind is StepKind.CAST:
            old = format_of(inputs[-1:])
            self.narrows = bool(old and self.format and self.format.eps > old.eps)
        elif self._plain == "index_put" and len(args) > 3 and args[3]:  # it accumulates
            self.kind = StepKind.ROUNDED
        elif self._plain in _PIECEWISE:
            self.deciders = [1]
        elif self.kind.adds_up:
            self._count_terms(inputs, outputs, args)

    def _count_terms(self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], args: Any) -> None:
        first = inputs[0]
        if self._plain in _MATRIX_PRODUCTS:
            self.terms = inputs[_MATRIX_PRODUCTS[self._plain]].shape[-1]
            self.summed_axes = [first.ndim - 1] if _MATRIX_PRODUCTS[self._plain] == 0 else []
        elif self._plain == "convolution":
            transposed, groups = args[6], args[8]
            channels = inputs[1].shape[0] // groups if transposed else inputs[1].shape[1]
            self.terms = channels * math.prod(inputs[1].shape[2:])
        elif self._plain == "convolution_backward":
            transposed, (_, for_the_filter, for_the_bias) = args[7], args[-1]
            places = inputs[1] if transposed and not for_the_bias else first
            self.terms = first.shape[1] * math.prod(inputs[2].shape[2:])
            if for_the_filter or for_the_bias:
                self.terms = len(places) * math.prod(places.shape[2:])
            self.sums_the_batch = for_the_filter
        elif self.kind is StepKind.SUM and first.ndim:
            axes = pytree.tree_leaves(args[1]) if len(args) > 1 and args[1] is not None else []
            self.summed_axes = [axis % first.ndim for axis in axes] or list(range(first.ndim))
            self.terms = math.prod(first.shape[axis] for axis in self.summed_axes)

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        raise NotImplementedError

    def run_wide(self, stacks: Sequence[Stack], xp: Any) -> list[Stack]:
        raise NotImplementedError


def is_random(func: Any) -> bool:
    """Attention carries the same tag for its dropout, which is off in a function that can be checked."""
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and "attention" not in str(func)
