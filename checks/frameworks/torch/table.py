"""Stock PyTorch, called as its users would."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.optim.adam import adam

from checks.frameworks.tables import IN_NO_FRAMEWORK, is_plain_attention, lacking, named, only_if
from checks.frameworks.torch import private

_NAMES = {"axis": "dim", "keepdims": "keepdim", "kernel": "kernel_size", "size": "output_size"}
_ALIGNMENT = 16  # of the sizes of a float8 product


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


def _attention(
    q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool, scale: Any, window: Any, **others: Any
) -> Any:
    only_if(window is None and is_plain_attention(**others), "window, soft cap, other alignment or log-sum-exp")
    grouped = min(q.ndim, k.ndim) >= 3 and k.shape[-3] not in (1, q.shape[-3]) and q.shape[-3] != 1
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _cross_entropy(logits: Any, labels: Any, *, softcap: Any, **params: Any) -> Any:
    only_if(not softcap, "soft cap")
    return functional.cross_entropy(logits, labels, **params)


def _round_to(x: Any, *, format: str, saturate: bool) -> Any:
    only_if(format.startswith("float8"), format)
    return x.to(getattr(torch, format))


def _scaled_matmul(a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
    """It takes aligned sizes only, and `b` in column-major order. So both are copied among zeros."""
    only_if(a_scales.shape == (len(a), 1) and b_scales.shape == (1, b.shape[1]), "other scales than for rows here")
    depth, width = (max(n + -n % _ALIGNMENT, _ALIGNMENT) for n in b.shape)
    left = functional.pad(a.float(), (0, depth - len(b))).to(a.dtype).contiguous()
    right = functional.pad(b.T.float(), (0, depth - len(b), 0, width - b.shape[1])).to(b.dtype).contiguous().T
    scales = a_scales.float().clone(memory_format=torch.contiguous_format), b_scales.float()
    padded = functional.pad(scales[1], (0, width - b.shape[1])).contiguous()
    return private.scaled_mm(left, right, scales[0], padded, out_dtype=a_scales.dtype)[:, : b.shape[1]]


def _adam_step(p: Any, g: Any, m: Any, v: Any, *, step: int, betas: Any, decoupled: bool, **params: Any) -> Any:
    p, g, m, v = (x.detach().clone(memory_format=torch.contiguous_format) for x in (p, g, m, v))
    steps = [torch.tensor(step - 1.0, device=p.device)]
    params |= {"beta1": betas[0], "beta2": betas[1], "decoupled_weight_decay": decoupled}
    adam([p], [g], [m], [v], [], steps, fused=True, amsgrad=False, maximize=False, **params)
    return p, m, v


def _batch_norm_update(x: Any, mean: Any, var: Any, *, momentum: float, correction: float) -> Any:
    only_if(correction == 1, "other correction")
    mean, var = (own.detach().clone(memory_format=torch.contiguous_format) for own in (mean, var))
    functional.batch_norm(x.detach(), mean, var, training=True, momentum=momentum)
    return mean, var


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
    **named(functional, "glu cosine_similarity max_pool1d max_pool2d max_pool3d"),
    **named(functional, "avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool2d"),
    **named(torch.fft, "fft ifft rfft irfft"),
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
    **named(functional, "nll_loss kl_div linear conv1d conv2d conv3d embedding"),
    **named(functional, "conv_transpose1d conv_transpose2d conv_transpose3d"),
    **named(torch.linalg, "cholesky solve solve_triangular inv det slogdet qr eigh"),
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
    "cross_entropy": _cross_entropy,
    "round_to": _round_to,
    "scaled_matmul": _scaled_matmul,
    "adam_step": _adam_step,
    "batch_norm_update": _batch_norm_update,
    "dropout": lambda x, p, seed: functional.dropout(x, p),
    "svd": lambda a: torch.linalg.svd(a, full_matrices=False),
    **lacking("cbrt swiglu geglu sigmoid_focal_loss rope grouped_matmul"),
    **IN_NO_FRAMEWORK,
}
