"""Fused ATen ops as the steps that a kernel takes, each of which rounds. Most of the formulas are PyTorch's own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from checks.frameworks.torch import attention, ops, private
from checks.frameworks.torch.tensors import is_floating_tensor, tensors_in

_aten = torch.ops.aten
_BOTH_WAYS = """native_layer_norm native_group_norm native_batch_norm cudnn_batch_norm _fused_rms_norm gelu silu mish
    softplus elu leaky_relu hardswish hardsigmoid glu mse_loss smooth_l1_loss huber_loss binary_cross_entropy"""
_ONE_WAY = """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data logsumexp
    _native_batch_norm_legit _native_batch_norm_legit_no_training log_sigmoid_forward log_sigmoid_backward
    sigmoid_backward tanh_backward binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward
    linalg_vector_norm addcmul addcdiv lerp addmm addmv baddbmm logaddexp xlogy hardshrink threshold"""
_DECOMPOSED = {*_ONE_WAY.split(), *(name + way for name in _BOTH_WAYS.split() for way in ("", "_backward"))}
# A GPU gives each channel of a batch norm to one block of threads. A few long channels leave it nearly idle.
_LONG_CHANNEL = 2**22  # elements


ops.require_known(_ONE_WAY.split() + _BOTH_WAYS.split())


class Decomposition(NamedTuple):
    """How an op is taken apart."""

    function: Callable[..., Any]  # of the op's own arguments
    gives_the_truth: bool = False  # if not, it only models the rounding
    results: int = 0  # if the op has more than so many, those are its notes for the backward pass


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


def _scatter_mean(x: Any, dim: int, index: Any, terms: Any, reduce: str, **options: Any) -> Any:
    total = x.scatter_reduce(dim, index, terms, "sum", **options)
    return total / torch.ones_like(x).scatter_reduce(dim, index, torch.ones_like(terms), "sum", **options)


def _as_attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    found = attention.as_formula(func, args, kwargs)
    assert found
    return found[0](*found[1])


_OWN: dict[str, Callable[..., Any]] = {
    "var_mean": _var_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
}


def formula_of(func: Any, args: Any, kwargs: Any) -> Decomposition | None:
    """None for an op that is one step."""
    name = ops.plain_name(func)
    function: Callable[..., Any] | None
    if name == "convolution":
        function = None if args[2] is None else _convolution
    elif name == "convolution_backward":
        function = _convolution_backward if sum(args[-1]) > 1 else None
    elif name == "scatter_reduce":
        function = _scatter_mean if args[4] == "mean" else None
    elif found := attention.as_formula(func, args, kwargs):
        return Decomposition(functools.partial(_as_attention, func), True, attention.results_of(*found))
    else:
        function = _formula(func)
    if function is None or not all(x.numel() for x in tensors_in(args) if is_floating_tensor(x)):
        return None
    return Decomposition(function, "batch_norm" in name and args[0].numel() >= _LONG_CHANNEL * max(args[0].shape[1], 1))


@functools.cache
def _formula(func: Any) -> Callable[..., Any] | None:
    name = ops.plain_name(func)
    return decomposition_of(func) if name in _DECOMPOSED else _OWN.get(name)


def decomposition_of(func: Any) -> Callable[..., Any] | None:
    """PyTorch's own. An op that works in place has that of the one that does not."""
    packet = getattr(_aten, ops.plain_name(func) or "_", None)
    return private.decomposition_table.get(getattr(packet, private.overload_of(func), None)) if packet else None
