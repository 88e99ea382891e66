"""Stock PyTorch, called as its users would."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from checks.frameworks.tables import lacking, named

_NAMES = {"axis": "dim", "keepdims": "keepdim", "kernel": "kernel_size"}


def _renamed(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays, **params: function(*arrays, **{_NAMES.get(k, k): v for k, v in params.items()})


def _every_axis_by_default(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, keepdims: function(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)


def _imag(x: Any) -> Any:
    if not x.is_complex():
        raise NotImplementedError("imag takes complex tensors only")
    return x.imag


def _gelu(x: Any, approximate: bool) -> Any:
    return functional.gelu(x, approximate="tanh" if approximate else "none")


def _attention(q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool, scale: Any) -> Any:
    grouped = min(q.ndim, k.ndim) >= 3 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _prod(x: Any, *, axis: Any, keepdims: bool) -> Any:
    """torch.prod takes one axis, or all of them without keeping any."""
    if axis is None:
        return torch.prod(x).reshape([1] * x.ndim if keepdims else [])
    axes = axis if isinstance(axis, tuple | list) else (axis,)
    for one in sorted((one % x.ndim for one in axes), reverse=True):
        x = torch.prod(x, one, keepdims)
    return x


_RENAMED = {
    **named(torch, "sum mean var std argmax argmin cumsum cumprod logcumsumexp softmax log_softmax topk"),
    **named(functional, "glu cosine_similarity max_pool1d max_pool2d avg_pool2d"),
    "vector_norm": torch.linalg.vector_norm,
}

TABLE = {
    **named(torch, "add subtract multiply divide negative reciprocal square pow abs copysign remainder fmod lerp"),
    **named(torch, "floor_divide maximum minimum fmax fmin where floor ceil trunc round sqrt rsqrt hypot exp exp2"),
    **named(torch, "expm1 log log2 log10 log1p logaddexp xlogy sin cos tan asin acos atan atan2 sinh cosh tanh asinh"),
    **named(torch, "acosh atanh sinc erf erfc erfinv lgamma digamma logit real conj angle sigmoid matmul cdist"),
    **named(torch.special, "xlog1py ndtr log_ndtr entr"),
    **named(functional, "relu relu6 leaky_relu prelu elu selu celu silu mish softplus softsign hardtanh hardsigmoid"),
    **named(functional, "hardswish mse_loss l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"),
    **named(functional, "cross_entropy nll_loss kl_div linear conv1d conv2d conv_transpose2d embedding"),
    **{name: _renamed(function) for name, function in _RENAMED.items()},
    "sign": lambda x: torch.sgn(x) if x.is_complex() else torch.sign(x),
    "imag": _imag,
    "clip": lambda x, min, max: x.clone() if min is None and max is None else torch.clamp(x, min, max),
    "gelu": _gelu,
    "log_sigmoid": functional.logsigmoid,
    "max": _every_axis_by_default(torch.amax),
    "min": _every_axis_by_default(torch.amin),
    "logsumexp": _every_axis_by_default(torch.logsumexp),
    "prod": _prod,
    "sort": lambda x, axis, descending: torch.sort(x, axis, descending).values,
    "layer_norm": lambda x, weight, bias, eps: functional.layer_norm(x, x.shape[-1:], weight, bias, eps),
    "rms_norm": lambda x, weight, eps: functional.rms_norm(x, x.shape[-1:], weight, eps),
    "batch_norm": lambda x, weight, bias, eps: functional.batch_norm(x, None, None, weight, bias, True, eps=eps),
    "group_norm": lambda x, weight, bias, num_groups, eps: functional.group_norm(x, num_groups, weight, bias, eps),
    "instance_norm": lambda x, weight, bias, eps: functional.instance_norm(x, weight=weight, bias=bias, eps=eps),
    "normalize": lambda x, axis, ord, eps: functional.normalize(x, ord, axis, eps),
    "scatter_add": lambda x, index, src, axis: torch.scatter_add(x, axis, index, src),
    "attention": _attention,
    **lacking("cbrt swiglu geglu sigmoid_focal_loss rope"),
}
