"""Float64 forms of the ops that PyTorch has only for narrow dtypes, or whose meaning depends on the dtype."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from checks.core.errors import NoFloat64
from checks.frameworks.torch import ops, private

Given = dict[str, Any]  # an op's arguments by name, with float64 tensors

_BLOCK = 128  # numbers that share a float32 scale, along the summed axis or both
_FLOAT64_BYTES = 8
# PyTorch unfolds one sample of one group at a time into a matrix, with a launch of its own.
_WORTH_A_LAUNCH = 2**20  # bytes of that matrix
_MOST_OF_THE_DEVICE = 1 / 16  # of its memory


def _spread(scales: Tensor, like: Tensor) -> Tensor:
    """A scale for each element, from one for the whole, for each row or column, or for each block."""
    if scales.numel() == 1:
        return scales.reshape(1, 1)
    for axis, (count, length) in enumerate(zip(scales.shape, like.shape, strict=False)):
        if count == math.ceil(length / _BLOCK):
            scales = scales.repeat_interleave(_BLOCK, axis).narrow(axis, 0, length)
    if scales.ndim != 2 or any(n not in (1, length) for n, length in zip(scales.shape, like.shape, strict=True)):
        raise NoFloat64("a scaled product whose scales are interleaved for the tensor cores")
    return scales


def _scaled_product(given: Given, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    a, b, bias = given["self"], given["mat2"], given["bias"]
    return (a * _spread(a_scales, a)) @ (b * _spread(b_scales, b)) + (0 if bias is None else bias)


def _scaled_mm(given: Given, own: Given) -> Tensor:
    if own["scale_a"].dtype != torch.float32 or given["scale_result"] is not None:
        raise NoFloat64("aten._scaled_mm with interleaved scales, or with a scale for its result")
    return _scaled_product(given, given["scale_a"], given["scale_b"])


def _scales_of_a_recipe(given: Given, side: str) -> Tensor:
    """Laid out as the factor is. Those of blocks are stored with the summed axis padded, or last."""
    scales, recipes = given[f"scale_{side}"], given[f"recipe_{side}"]
    blocks = math.ceil(given["self"].shape[-1] / _BLOCK)
    if len(scales) == 1 and not any(given[f"swizzle_{side}"]) and not given["contraction_dim"]:
        if recipes[0] in (ScalingType.TensorWise.value, ScalingType.RowWise.value):
            return scales[0]
        if recipes[0] == ScalingType.BlockWise1x128.value:
            return scales[0] if side == "a" else scales[0].mT
        if recipes[0] == ScalingType.BlockWise128x128.value:
            return scales[0][:blocks].mT if side == "a" else scales[0][:blocks]
    raise NoFloat64("a scaled product whose scales are interleaved for the tensor cores")


def _scaled_mm_v2(given: Given, own: Given) -> Tensor:
    return _scaled_product(given, _scales_of_a_recipe(given, "a"), _scales_of_a_recipe(given, "b"))


def _in_groups(given: Given, a_scales: Tensor | None = None, b_scales: Tensor | None = None) -> Tensor:
    """The groups divide the axis that a side with only two has in place of a third. Scales are by row and column."""
    a, b = given["self"], given["mat2"]
    if given["bias"] is not None:
        raise NoFloat64("a grouped product with a bias")
    if a.ndim == b.ndim == 2:
        groups = _groups(given)
        found = torch.stack([a[:, group] @ b[group] for group in groups])
        if a_scales is None or b_scales is None:
            return found
        return found * a_scales.reshape(len(groups), -1, 1) * b_scales.reshape(len(groups), 1, -1)
    if a_scales is not None and b_scales is not None:
        a, b = a * a_scales[..., None], b * b_scales[..., None, :]
    if a.ndim == b.ndim:
        return a @ b
    if b.ndim == 2:
        return _rows_in_groups(b.mT, a.mT, _groups(given)).mT
    return _rows_in_groups(a, b, _groups(given))


def _groups(given: Given) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise([0, *given["offs"].tolist()])]


def _rows_in_groups(rows: Tensor, matrices: Tensor, groups: Sequence[slice]) -> Tensor:
    parts = [rows[group] @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    return torch.cat([*parts, rows.new_zeros(len(rows) - groups[-1].stop, matrices.shape[2])])


def _scaled_grouped_mm(given: Given, own: Given) -> Tensor:
    a_scales, b_scales, narrow = (
        x if torch.is_tensor(x) else x[0] for x in (given["scale_a"], given["scale_b"], own["scale_a"])
    )
    if narrow.dtype != torch.float32:
        raise NoFloat64("a scaled product whose scales are interleaved for the tensor cores")
    return _in_groups(given, a_scales, b_scales)


def _pinv(given: Given, own: Given) -> Tensor:
    """By default, it drops the singular values that its own dtype cannot tell from zero."""
    matrix, least, share = given["self"], given["atol"], given["rtol"]
    if share is None:
        usual = matrix.new_full((), ops.usual_cut_off(own["self"]), dtype=torch.float64)
        share = usual if least is None else torch.where(least > 0, 0, usual)
    return torch.linalg.pinv(matrix, atol=least, rtol=share, hermitian=given["hermitian"])


# Each is given the op's arguments in float64, and the forms of its own.
WIDE_FORMS: dict[str, Callable[[Given, Given], Tensor]] = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_grouped_mm": lambda given, own: _in_groups(given),
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "_scaled_grouped_mm_v2": _scaled_grouped_mm,
    "linalg_pinv": _pinv,
}
SCALED_PRODUCTS = {name for name in WIDE_FORMS if name.startswith("_scaled")}
ops.require_known(WIDE_FORMS)


def _unfolded_bytes(name: str, args: Sequence[Any], shapes: Sequence[Any]) -> int:
    """Of that matrix: a row for each weight of a filter, and a column for each place that the filter is laid on."""
    if name == "convolution":
        x, weight, y, is_transposed = args[0].shape, args[1], shapes[0], args[6]
    else:
        y, x, weight, is_transposed = args[0].shape, args[1].shape, args[2], args[7]
    places = x[2:] if is_transposed else y[2:]
    return _FLOAT64_BYTES * math.prod(weight.shape[1:]) * math.prod(places)


def quickest_convolution(
    name: str, args: Sequence[Any], shapes: Sequence[Any], device: torch.device
) -> contextlib.AbstractContextManager[None]:
    """In float64, cuDNN takes many times as long as PyTorch's own matrix products, if those have room to unfold."""
    if device.type == "cuda" and name in ("convolution", "convolution_backward"):
        room = _MOST_OF_THE_DEVICE * torch.cuda.get_device_properties(device).total_memory
        if _WORTH_A_LAUNCH <= _unfolded_bytes(name, args, shapes) <= room:
            return private.vendor_libraries(cudnn=False, onednn=True)
    return contextlib.nullcontext()
