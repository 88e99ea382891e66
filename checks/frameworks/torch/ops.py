"""What is known of each ATen op. Outside this table and those of `formulas.py`, nothing goes by an op's name."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from checks.frameworks.torch import collectives, private
from checks.frameworks.torch.hooks import changed_in_pytorch
from checks.frameworks.torch.tensors import format_of, is_floating_tensor, tensors_in
from checks.program.step import StepKind, Tag, by_name

_SOFTMAXES = "_softmax _log_softmax _safe_softmax logsumexp"
_NORMS = """native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm _native_batch_norm_legit
    _fused_rms_norm linalg_vector_norm var std var_mean std_mean"""
_CONSTANTS = "fill zero full zeros ones full_like zeros_like ones_like new_full new_zeros new_ones scalar_tensor"
_PADS = "constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d"
_ARRANGING = f"""{_CONSTANTS} {_PADS} clone cat stack repeat arange gather index index_select index_put index_fill
    index_copy slice_backward select_backward slice_scatter select_scatter view_as_real view_as_complex view"""
_LOSSES_OF_LABELS = "nll_loss_forward nll_loss2d_forward"
_SCATTERED_SUMS = "scatter_add index_add embedding_dense_backward"
_REDUCING_SCATTERS = "scatter scatter_reduce index_reduce"
# The derivatives of functions with kinks. Their operands are the cotangent, and the number that picks the slope.
_PIECEWISE = (
    "threshold_backward hardtanh_backward leaky_relu_backward hardsigmoid_backward hardswish_backward elu_backward"
)
# For each, the position of its left factor among its arguments.
_MATRIX_PRODUCTS = dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_grouped_mm"), 0)
_MATRIX_PRODUCTS |= dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), 0)
_MATRIX_PRODUCTS |= dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm", "_addmm_activation", "_sparse_addmm"), 1)

_KINDS = by_name(
    {
        StepKind.EXACT: f"""{_ARRANGING} abs neg relu hardtanh threshold clamp clamp_min clamp_max maximum minimum fmax
            fmin where masked_fill max min amax amin aminmax argmax argmin sort topk cummax cummin flip roll tril triu
            max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d scatter embedding complex eye
            _conj_physical conj_physical diag_embed diagonal_backward masked_select nan_to_num median kthvalue""",
        StepKind.COMPARISON: "eq ne lt le gt ge",
        StepKind.JUMP: "floor ceil round trunc frac sign sgn fmod remainder floor_divide copysign " + _PIECEWISE,
        StepKind.CAST: "_to_copy copy",
        StepKind.ARITHMETIC: "add sub rsub mul",
        StepKind.SUM: "sum mean cumsum nansum",
        StepKind.SCATTERED_SUM: _SCATTERED_SUMS,
        StepKind.PRODUCT: f"{' '.join(_MATRIX_PRODUCTS)} convolution convolution_backward",
        StepKind.GATE: "sigmoid",
        StepKind.TAIL: "erfc",
    }
)
_TAGS = by_name(
    {
        Tag.ADDS: "add addcmul",
        Tag.SUBTRACTS: "sub rsub",
        Tag.MULTIPLIES: "mul addcmul",
        Tag.LINEAR: "neg div clone",
        Tag.SQUARES: _NORMS,
        Tag.ALGEBRAIC: f"{_NORMS} div sqrt rsqrt pow reciprocal addcmul addcdiv lift_fresh",
        Tag.EXPONENTIAL: f"exp exp2 {_SOFTMAXES}",
        Tag.MAXIMUM: f"amax max {_SOFTMAXES}",
        Tag.SUMS_INSIDE: """native_layer_norm_backward native_group_norm_backward native_batch_norm_backward
            cudnn_batch_norm_backward _fused_rms_norm_backward convolution_backward _embedding_bag_backward""",
        Tag.AVERAGES: "mean",
        Tag.RUNNING: "cumsum",
        Tag.SATURATES: "sigmoid tanh",
        Tag.MAKES_A_GATE: "sigmoid tanh softplus log_sigmoid_forward",
        Tag.SORTS: "sort topk",
        Tag.ANY_ORDER_OF_TIES: "topk",
        Tag.FACTORISES: "cholesky cholesky_solve cholesky_inverse triangular_solve",
        Tag.CHOOSES_FACTORS: "linalg_lu linalg_lu_factor_ex linalg_qr",
        Tag.LOOSE: "digamma polygamma special_zeta igamma igammac",
        Tag.TAKES_FLOAT8: "_scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2",
        Tag.ARRANGES: f"{_ARRANGING} _to_copy copy lift_fresh",
        Tag.FILLS: f"{_CONSTANTS} {_PADS} masked_fill index_fill slice_backward",
        Tag.SELECTS: f"""where masked_fill masked_select masked_scatter gather index index_select index_fill index_put
            index_copy embedding tril triu {_LOSSES_OF_LABELS}""",
        Tag.SCATTERS: f"{_REDUCING_SCATTERS} scatter_add index_put index_add index_copy",
        Tag.KEEPS_MASKS: "add sub mul div where masked_fill _to_copy clone "
        "bitwise_not logical_not bitwise_and logical_and",
        Tag.TESTS: "eq ne isnan isinf isneginf isposinf",
        Tag.HAS_VECTORS: "_linalg_svd _linalg_eigh",
        Tag.UNORDERED: "linalg_eig _linalg_eigvals",
    }
)
# Whole families: linear algebra, and the ops whose results add up what a window or an edge has gathered.
_LINEAR_ALGEBRA, _GATHERS_IN_A_WINDOW = ("linalg_", "_linalg_"), ("pool", "upsample", "_pad")
_SCRATCH = {"_linalg_svd": (0, 2), "_linalg_eigh": (1,), "_ctc_loss": (1,)}  # CTC fills its table only in part
# Results that hold vectors, which may have either sign. Each has the axis along which one vector runs.
_VECTORS = {"_linalg_svd": {0: -2, 2: -1}, "_linalg_eigh": {1: -2}, "linalg_eig": {1: -2}}
_ALSO_POINTWISE = {"gelu", "hardswish", "hardsigmoid", "leaky_relu", "log_sigmoid_forward", "softplus", "mish", "elu"}
_WITH_A_CONSTANT = {"add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_RETYPING = {"view_as_real", "view_as_complex", "lift_fresh"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}  # a recurrent cell's gates are such
_GIVES_A_PYTHON_VALUE = {"_local_scalar_dense", "equal", "allclose"}
_SHAPED_BY_ITS_FIRST = {"nonzero", "_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm"}  # their schemas do not say that they write
_RUNNING_STATISTICS, _IN_TRAINING = slice(3, 5), 5  # among their arguments
# Each is one op with many roundings, whose results hold notes for a vendor's library.
_WHOLE_LAYERS = {"_transformer_encoder_layer_fwd", "_native_multi_head_attention", "_cudnn_rnn", "_cudnn_rnn_backward"}
_WHOLE_LAYERS |= {"mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"}
# These assert on the GPU itself, after which the process could never use it again.
_ASSERTING = {"multinomial", "binary_cross_entropy", "_assert_async"}
# Their first arguments are an array, an axis of it, and the indices along that.
_INDEXED_ALONG_AN_AXIS = set(
    f"gather index_select index_add index_copy index_fill scatter_add {_REDUCING_SCATTERS}".split()
)
_NAMED = (_KINDS, _TAGS, _SCRATCH, _ALSO_POINTWISE, _ALLOCATIONS, _RETYPING, _UNDECLARED_VIEWS, _GIVES_A_PYTHON_VALUE)
_NAMED_TOO = (_SHAPED_BY_ITS_FIRST, _BATCH_NORMS, _WHOLE_LAYERS, _ASSERTING, _INDEXED_ALONG_AN_AXIS)
_NEWER_THAN_THE_OLDEST = {"_scaled_grouped_mm_v2"}  # PyTorch that refops supports


def require_known(names: Any) -> None:
    """An op that PyTorch has renamed would silently count as one rounding."""
    for name in names:
        if name not in _NEWER_THAN_THE_OLDEST and not hasattr(torch.ops.aten, name):
            raise changed_in_pytorch(f"the op aten.{name}")


for _names in (*_NAMED, *_NAMED_TOO):
    require_known(_names)


@functools.cache
def plain_name(func: Any) -> str:
    """Without namespace or overload, and the same for an op and its in-place form. Empty outside ATen."""
    return func.overloadpacket.__name__.removesuffix("_") if getattr(func, "namespace", "") == "aten" else ""


def shown_name(func: Any) -> str:
    """As a finding gives it."""
    return f"aten.{func.overloadpacket.__name__}" if plain_name(func) else str(func)


def named_arguments(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """With the defaults of those that were left out."""
    parameters = private.schema_of(func).arguments
    defaults = {one.name: one.default_value for one in parameters}
    return defaults | dict(zip((one.name for one in parameters), args, strict=False)) | kwargs


# How an op is to be watched.


@functools.cache
def only_takes_a_view(func: Any) -> bool:
    """A view of another dtype, and a tensor that comes in from NumPy, are steps."""
    if retypes(func):
        return False
    is_view = getattr(func, "is_view", False) or plain_name(func) in _UNDECLARED_VIEWS
    return is_view or collectives.only_hands_on(func) or torch.Tag.inplace_view in getattr(func, "tags", ())


@functools.cache
def is_composite(func: Any) -> bool:
    """Whether it is only made of other ops. A mode meets such a one where autograd is off."""
    if not plain_name(func) or private.has_kernel(func, "CPU"):
        return False
    return private.has_kernel(func, "CompositeImplicitAutograd")


def allocates(func: Any) -> bool:
    return plain_name(func) in _ALLOCATIONS


def takes_numbers_in(func: Any) -> bool:
    """From Python or NumPy."""
    return plain_name(func) == "lift_fresh"


def retypes(func: Any) -> bool:
    """Whether its result is the memory of its operand, so that nothing may be written to it."""
    return plain_name(func) in _RETYPING or func is torch.ops.aten.view.dtype


def only_checks(func: Any) -> bool:
    """Whether it does nothing but raise, if a factorisation has failed."""
    return plain_name(func) == "_linalg_check_errors"


def gives_a_python_value(func: Any) -> bool:
    return plain_name(func) in _GIVES_A_PYTHON_VALUE


def is_a_whole_layer(func: Any) -> bool:
    return plain_name(func) in _WHOLE_LAYERS


def asserts_on_the_device(func: Any) -> bool:
    return plain_name(func) in _ASSERTING


def is_relu(func: Any) -> bool:
    return plain_name(func) == "relu"


def result_of_a_relu(func: Any, args: Any) -> torch.Tensor | None:
    """The operand by which the derivative of relu decides, if the op is that."""
    return args[1] if plain_name(func) == "threshold_backward" else None


def is_random(func: Any, args: Any, kwargs: Any) -> bool:
    """Some ops that can draw numbers have a setting that switches it off."""
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    given = named_arguments(func, args, kwargs)
    switches = [given[name] for name in ("training", "train", "dropout", "dropout_p") if given.get(name) is not None]
    return all(switches)


def shaping(func: Any, args: Any) -> list[torch.Tensor]:
    """The operands whose values decide the shapes of its results."""
    name = plain_name(func)
    if name == "index":
        return [index for index in args[1] if index is not None and index.dtype == torch.bool]
    if name == "masked_select":
        return [args[1]]
    return [args[0]] if name in _SHAPED_BY_ITS_FIRST or func is torch.ops.aten.repeat_interleave.Tensor else []


@functools.cache
def unread_parameters(func: Any) -> frozenset[int | str]:
    """The positions and names of those of which it reads nothing but the shape, dtype and device."""
    name, schema = plain_name(func), private.schema_of(func)
    found: set[int | str] = {one.name for one in schema.arguments if one.is_out} if schema else set()
    if name in ("copy", "_foreach_copy", "fill", "zero") or name.endswith("_like") or name.startswith("new_"):
        found.add(0)
    if (entry := collectives.entry_of(func)) and entry.written not in (None, entry.read):
        found.add(0)
    if name == "rrelu_with_noise":
        found.add(1)
    elif torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and may_write(func):  # it fills it
        found.add(0)
    return frozenset(found)


@functools.cache
def _written_parameters(func: Any) -> list[tuple[int, str]]:
    parameters = private.schema_of(func).arguments if private.schema_of(func) else []
    if (entry := collectives.entry_of(func)) and entry.written is not None:  # its schema does not say so
        return [(entry.written, parameters[entry.written].name)]
    return [(i, one.name) for i, one in enumerate(parameters) if one.alias_info and one.alias_info.is_write]


def may_write(func: Any) -> bool:
    return bool(_written_parameters(func)) or plain_name(func) in _BATCH_NORMS


def written_by(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The arguments that it writes to."""
    if not may_write(func):
        return []
    written = tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in _written_parameters(func)])
    if plain_name(func) in _BATCH_NORMS and args[_IN_TRAINING]:
        written += tensors_in(args[_RUNNING_STATISTICS])
    return written


def outputs_of(func: Any, args: Any, kwargs: Any, result: Any) -> list[torch.Tensor]:
    """What it returns, and any further arguments that it writes."""
    if isinstance(result, tuple) and plain_name(func).endswith("_backward") and _is_a_mask_of_outputs(args[-1]):
        result = [y for y, is_wanted in zip(result, args[-1], strict=False) if is_wanted]  # some give all, regardless
    outputs = tensors_in(result)
    return outputs + [x for x in written_by(func, args, kwargs) if not any(x is y for y in outputs)]


def _is_a_mask_of_outputs(setting: Any) -> bool:
    return isinstance(setting, list) and all(isinstance(one, bool) for one in setting)


# What kind of step an op is.


@functools.cache
def is_pointwise(func: Any) -> bool:
    """Some forms of an op lack the tag that its others have."""
    if not plain_name(func):
        return False
    packet = getattr(torch.ops.aten, plain_name(func), func.overloadpacket)
    is_tagged = torch.Tag.pointwise in getattr(packet, private.overload_of(func), func).tags
    return is_tagged or plain_name(func) in _ALSO_POINTWISE


@functools.cache
def _usual(func: Any) -> tuple[StepKind, frozenset[Tag]]:
    """Its kind and tags, as far as they do not depend on its arguments."""
    name = plain_name(func)
    (kind,), tags = _KINDS.get(name, [StepKind.ROUNDED]), set(_TAGS.get(name, ()))
    if name == "div" and private.overload_of(func).endswith("_mode"):
        kind = StepKind.JUMP
    if "attention" in name:
        kind, tags = StepKind.PRODUCT, {Tag.EXPONENTIAL}
    if name.startswith(_LINEAR_ALGEBRA) and name not in _NORMS.split():
        tags.add(Tag.FACTORISES)
    if kind.computes and any(word in name for word in _GATHERS_IN_A_WINDOW):
        tags.add(Tag.SUMS_INSIDE)
    if is_pointwise(func) or kind is StepKind.CAST:
        tags.add(Tag.POINTWISE)
    elif not retypes(func):
        tags.add(Tag.MIXES)
    return kind, frozenset(tags)


def facts_of(func: Any, args: Any, kwargs: Any, outputs: Sequence[torch.Tensor], backward: bool) -> dict[str, Any]:
    """The fields of its Step that follow from the op and its arguments."""
    name, format = plain_name(func), format_of(outputs)
    kind, tags = _usual(func)
    found: dict[str, Any] = {"name": shown_name(func), "format": format, "scratch": _SCRATCH.get(name, ())}
    if Tag.SCATTERS in tags or name == "put":
        kind = _kind_of_a_scatter(kind, named_arguments(func, args, kwargs))
    if name == "lift_fresh" and args[0].numel() == 1:  # a longer one is a table that was rounded outside PyTorch
        kind = StepKind.EXACT
    if is_random(func, args, kwargs):
        tags |= {Tag.RANDOM}
    if format is None and kind not in (StepKind.EXACT, StepKind.COMPARISON):
        kind = StepKind.JUMP  # its results are integers
    if kind is StepKind.CAST:
        old = format_of(tensors_in(args)[-1:])
        tags |= {Tag.NARROWS} if old and format and format.eps > old.eps else set()
    elif kind.adds_up:
        found |= _terms_of(name, args)
    elif Tag.SQUARES in tags:  # a norm, whose smallest result has a number for each of its sums
        found["terms"] = args[0].numel() // min((y.numel() for y in outputs if y.numel()), default=1)
    if "attention" in name and not name.endswith("_backward"):
        found["scratch"] = range(1, len(outputs))
    if name in _PIECEWISE.split():
        found["deciders"] = [1]
    if name in _WITH_A_CONSTANT:
        found["constant"] = _constant_of(kind, args)
    if (mark := _mark_of(name, args)) is not None:
        found["looks_for"] = mark
    if indices := _indices_of(name, args):
        operands = tensors_in(args)
        found["indexes"] = [(i, n) for index, n in indices for i, x in enumerate(operands) if x is index]
    if (name == "mul" and args[0] is args[1]) or (name == "pow" and isinstance(args[1], int | float) and args[1] == 2):
        tags |= {Tag.SQUARES}
    if name == "add" and backward:
        tags |= {Tag.JOINS_GRADIENTS}
    if name == "convolution_backward" and args[-1][1]:
        tags |= {Tag.SUMS_THE_BATCH}
    return found | {"kind": kind, "tags": tags}


def _kind_of_a_scatter(usual: StepKind, given: dict[str, Any]) -> StepKind:
    if given.get("accumulate") or given.get("reduce") in ("add", "sum"):
        return StepKind.SCATTERED_SUM
    if given.get("reduce") in ("amax", "amin"):
        return StepKind.EXACT
    return StepKind.ROUNDED if given.get("reduce") else usual


def _constant_of(kind: StepKind, args: Any) -> float | None:
    """The Python number in an op such as x * 0.1. A whole one is exact, and so needs no model."""
    if len(args) < 2 or not is_floating_tensor(args[0]):
        return None
    is_an_operand = isinstance(args[1], float) or (isinstance(args[1], int) and kind is StepKind.COMPARISON)
    return float(args[1]) if is_an_operand else None


def _mark_of(name: str, args: Any) -> int | None:
    """The negative integer that an op looks for, such as a loss's `ignore_index`."""
    if name in ("eq", "ne", *_LOSSES_OF_LABELS.split()) and type(args[-1]) is int and args[-1] < 0:
        return args[-1]
    return None


def _indices_of(name: str, args: Any) -> list[tuple[torch.Tensor, int]]:
    """The tensors of integers among its arguments that are indices, each with the length of its axis."""
    if name in ("index", "index_put"):
        return [(x, n) for x, n in zip(args[1], args[0].shape, strict=False) if x is not None and x.dtype != torch.bool]
    if name in _INDEXED_ALONG_AN_AXIS and args[0].ndim:
        return [(args[2], args[0].shape[args[1]])]
    if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        return [(args[1], len(args[0]))]
    if name in _LOSSES_OF_LABELS.split():
        return [(args[1], args[0].shape[min(1, args[0].ndim - 1)])]
    return []


def require_values_that_fit(func: Any, args: Any) -> None:
    """On tensors without memory, PyTorch would write values of any shape to the places that are indexed."""
    if plain_name(func) == "index_put" and all(x is None or x.dtype not in (torch.bool, torch.uint8) for x in args[1]):
        places = torch.ops.aten.index(args[0], args[1])
        args[2].expand((1,) * args[2].ndim + places.shape)
    if plain_name(func) == "convolution" and args[2] is not None:
        args[2].view(func(*args).shape[1])  # nor does it look at the length of a bias
    if plain_name(func) in ("index_add", "index_copy") and args[0].ndim and args[3].ndim:
        places = args[0].index_select(args[1], args[2])
        if args[3].shape != places.shape:
            raise RuntimeError("the source must have the shape of the places that are indexed")


def require_indices_inside(func: Any, args: Any) -> None:
    require_inside(func, _indices_of(plain_name(func), args))


def require_inside(func: Any, indices: Sequence[tuple[torch.Tensor, int]]) -> None:
    """Raises as the CPU does. A GPU would assert, after which the process could never use it again."""
    if plain_name(func) in _LOSSES_OF_LABELS.split():  # an ignored label may lie anywhere
        return
    for index, length in indices:
        if index.is_cuda and index.numel() and (index.max() >= length or index.min() < -length):
            raise IndexError(f"an index is out of bounds for an axis of size {length}")


def _terms_of(name: str, args: Any) -> dict[str, Any]:
    if name in _MATRIX_PRODUCTS:
        left = args[_MATRIX_PRODUCTS[name]]
        is_the_first_operand = left is args[0] and bool(tensors_in(left))
        return {"terms": left.shape[-1], "summed_axes": [left.ndim - 1] if is_the_first_operand else []}
    if name == "convolution":
        weight, is_transposed, groups = args[1], args[6], args[8]
        channels = weight.shape[0] // groups if is_transposed else weight.shape[1]
        return {"terms": channels * math.prod(weight.shape[2:])}
    if name == "convolution_backward":
        (cotangent, x, weight), is_transposed, (_, for_the_filter, for_the_bias) = args[:3], args[7], args[-1]
        if not (for_the_filter or for_the_bias):
            return {"terms": cotangent.shape[1] * math.prod(weight.shape[2:])}
        places = x if is_transposed and not for_the_bias else cotangent
        return {"terms": len(places) * math.prod(places.shape[2:])}
    if "attention" in name or not args[0].ndim:
        return {}
    given = args[1] if len(args) > 1 and args[1] is not None else []
    axes = [axis % args[0].ndim for axis in ([given] if isinstance(given, int) else given)] or range(args[0].ndim)
    return {"terms": math.prod(args[0].shape[axis] for axis in axes), "summed_axes": list(axes)}


def tf32_setting(func: Any) -> Any:
    """The one that decides whether a GPU may cut the factors of this product. By default, a convolution's may be."""
    return torch.backends.cudnn.conv if "convolution" in plain_name(func) else torch.backends.cuda.matmul


# How an op is run in float64.


def takes_whole_stacks(func: Any) -> bool:
    """Whether all draws can go through it at once."""
    needs_a_scalar = plain_name(func) == "masked_fill" and private.overload_of(func) == "Tensor"
    return is_pointwise(func) and not needs_a_scalar and not unread_parameters(func)


def vectors_of(func: Any) -> dict[int, int]:
    return _VECTORS.get(plain_name(func), {})


def empty_on_the_cpu(func: Any, args: Any, kwargs: Any) -> Sequence[int]:
    """The results that it leaves empty there, though the shapes that PyTorch predicts are a GPU's."""
    is_a_batch_norm = plain_name(func) in ("native_batch_norm", "_native_batch_norm_legit")
    return (1, 2) if is_a_batch_norm and not named_arguments(func, args, kwargs)["training"] else ()


def copies(func: Any) -> bool:
    return plain_name(func) == "copy"


def as_in_its_own_dtype(func: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Its arguments, with each setting whose meaning depends on the dtype spelled out."""
    name, args, kwargs = plain_name(func), list(args), dict(kwargs)
    kwargs.pop("memory_format", None)
    if not args or not is_floating_tensor(args[0]):
        return args, kwargs
    if name in ("_softmax", "_log_softmax"):
        args[2] = False
    elif name == "nan_to_num":
        info, given = torch.finfo(args[0].dtype), [*args[1:], None, None, None]
        args[1:] = [usual if x is None else x for x, usual in zip(given, (0.0, info.max, info.min), strict=False)]
    elif name == "_fused_rms_norm" and args[3] is None:
        args[3] = torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps
    elif name == "linalg_lstsq" and (len(args) < 3 or args[2] is None):
        args[2:] = [usual_cut_off(args[0])]
    return args, kwargs


def usual_cut_off(matrix: torch.Tensor) -> float:
    """A singular value below this share of the largest counts as zero."""
    return torch.finfo(matrix.dtype).eps * max(matrix.shape[-2:])


def with_a_tensor_for_its_constant(func: Any, args: list[Any], kwargs: dict[str, Any], constant: Any) -> Any:
    """Calls an op such as x * 0.1 in its form for two tensors."""
    if plain_name(func) in ("add", "sub", "rsub") and len(args) > 2:
        kwargs = kwargs | {"alpha": args[2]}
    return func.overloadpacket(args[0], constant, **kwargs)


def tags_of_inner_sums(func: Any) -> frozenset[Tag]:
    """For the sums in an op's formula. CUDA's kernel for a batch norm narrows what its threads hand to each other."""
    is_a_tree = plain_name(func) in ("native_batch_norm_backward", "cudnn_batch_norm_backward")
    return frozenset([Tag.IN_A_TREE] if is_a_tree else [])
