"""Fused ATen ops as the steps that a kernel takes, each of which rounds. Most of the formulas are PyTorch's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from checks.frameworks.torch.steps import plain_name

_aten = torch.ops.aten
_BOTH_WAYS = """native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm _fused_rms_norm gelu silu mish
    softplus elu leaky_relu hardswish hardsigmoid glu mse_loss smooth_l1_loss huber_loss binary_cross_entropy"""
_ONE_WAY = """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data logsumexp
    _native_batch_norm_legit _native_batch_norm_legit_no_training log_sigmoid_forward log_sigmoid_backward
    sigmoid_backward tanh_backward binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward
    linalg_vector_norm addcmul addcdiv lerp addmm addmv baddbmm logaddexp xlogy"""
_DECOMPOSED = {*_ONE_WAY.split(), *(name + way for name in _BOTH_WAYS.split() for way in ("", "_backward"))}
# A GPU gives each channel of a batch norm to one block of threads. A few long channels leave it nearly idle.
_LONG_CHANNEL = 2**22  # elements


def _var_mean(x: Any, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> tuple[Any, Any]:
    mean = x.mean(dim, keepdim=True)
    squares = ((x - mean).abs() ** 2).sum(dim, keepdim=keepdim)
    count = x.numel() // max(mean.numel(), 1) - (1 if correction is None else correction)
    return squares / count, mean.reshape(squares.shape)


def _convolution(x: Any, weight: Any, bias: Any, *settings: Any) -> Any:
    return _aten.convolution(x, weight, None, *settings) + bias.reshape(-1, *[1] * (x.ndim - 2))


def _convolution_backward(*args: Any) -> tuple[Any, ...]:
    """The three gradients are sums of very different lengths."""
    *settings, wanted = args
    masks = [[i == j for j in range(len(wanted))] for i in range(len(wanted))]
    return tuple(_aten.convolution_backward(*settings, mask)[i] if wanted[i] else None for i, mask in enumerate(masks))


_OWN: dict[str, Callable[..., Any]] = {
    "var_mean": _var_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
}


def formula_of(func: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
    """A function of the same arguments, or None for an op that is one step."""
    name = plain_name(func)
    if name == "convolution":
        return None if args[2] is None else _convolution
    if name == "convolution_backward":
        return _convolution_backward if sum(args[-1]) > 1 else None
    return _formula(func)


def is_quicker_as_a_formula(func: Any, args: Any) -> bool:
    return "batch_norm" in plain_name(func) and args[0].numel() >= _LONG_CHANNEL * max(args[0].shape[1], 1)


@functools.cache
def _formula(func: Any) -> Callable[..., Any] | None:
    """An op that works in place has the formula of the one that does not."""
    name = plain_name(func)
    if name not in _DECOMPOSED:
        return _OWN.get(name)
    return decomposition_table.get(getattr(getattr(_aten, name), func._overloadname, None))
