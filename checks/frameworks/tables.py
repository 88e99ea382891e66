"""Helpers for the tables of library ops."""

import functools
import math
from typing import Any

from checks.core.errors import Unsupported


def named(module: Any, names: str) -> dict[str, Any]:
    """Functions that take the reference's arguments as they are."""
    return {name: getattr(module, name) for name in names.split()}


def lacking(names: str) -> dict[str, None]:
    return dict.fromkeys(names.split())


def only_if(is_plain: bool, what: str) -> None:
    if not is_plain:
        raise Unsupported(f"The library's op has no {what}")


def is_plain_attention(softcap: Any, align: str, return_lse: bool) -> bool:
    return not softcap and align == "top_left" and not return_lse


def spread(size: Any, rank: int) -> tuple[int, ...]:
    return tuple(size) if isinstance(size, tuple | list) else (size,) * rank


def _vector_norm(xp: Any, x: Any, *, axis: Any, ord: float, keepdims: bool) -> Any:
    """For a library that has only `linalg.norm`, which takes two axes as a matrix. So they are joined into one."""
    axes = tuple(range(x.ndim)) if axis is None else tuple(one % x.ndim for one in spread(axis, 1))
    kept = [one for one in range(x.ndim) if one not in axes]
    rows = x.transpose(*kept, *axes).reshape(*(x.shape[one] for one in kept), math.prod(x.shape[one] for one in axes))
    norms = xp.linalg.norm(rows, ord, -1)
    return xp.expand_dims(norms, axes) if keepdims else norms


def array_api(xp: Any) -> dict[str, Any]:
    """What NumPy, CuPy and jax.numpy share."""

    def sort(x: Any, *, axis: int, descending: bool) -> Any:
        return xp.flip(xp.sort(x, axis), axis) if descending else xp.sort(x, axis)

    return {
        **named(xp, "add subtract multiply divide negative reciprocal square abs sign copysign remainder fmod"),
        **named(xp, "floor_divide maximum minimum fmax fmin where floor ceil trunc round sqrt cbrt hypot exp exp2"),
        **named(xp, "expm1 log log2 log10 log1p logaddexp sin cos tan sinh cosh tanh sinc real imag conj angle"),
        **named(xp, "sum mean prod max min argmax argmin cumsum cumprod matmul"),
        **{f"a{name}": getattr(xp, f"arc{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
        "pow": xp.power,
        "clip": lambda x, min, max: x if min is None and max is None else xp.clip(x, min, max),
        "var": lambda x, correction, **params: xp.var(x, ddof=correction, **params),
        "std": lambda x, correction, **params: xp.std(x, ddof=correction, **params),
        "vector_norm": getattr(xp.linalg, "vector_norm", functools.partial(_vector_norm, xp)),
        "sort": sort,
        **named(xp.linalg, "solve inv det slogdet qr eigh"),
        **named(xp.fft, "fft ifft rfft irfft"),
        "cholesky": lambda a, upper: xp.linalg.cholesky(a).swapaxes(-1, -2) if upper else xp.linalg.cholesky(a),
        "svd": lambda a: xp.linalg.svd(a, full_matrices=False),
    }


# Only libraries of kernels have these.
IN_NO_FRAMEWORK = lacking(
    "quantize dequantize varlen_attention paged_attention apply_rope gated_linear_attention gated_delta_rule "
    "selective_scan causal_conv1d topk_routing add_rms_norm linear_cross_entropy"
)
NOT_IN_ARRAY_LIBRARIES = IN_NO_FRAMEWORK | lacking(
    "lerp rsqrt relu relu6 leaky_relu prelu elu selu celu gelu silu mish softplus softsign hardtanh hardsigmoid "
    "hardswish glu swiglu geglu logcumsumexp topk layer_norm rms_norm batch_norm group_norm instance_norm normalize "
    "cosine_similarity mse_loss l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits cross_entropy "
    "nll_loss kl_div sigmoid_focal_loss linear cdist conv1d conv2d conv_transpose2d max_pool1d max_pool2d avg_pool2d "
    "embedding scatter_add attention rope erf erfc erfinv ndtr log_ndtr lgamma digamma logit entr xlogy xlog1py "
    "sigmoid log_sigmoid softmax log_softmax logsumexp round_to scaled_matmul grouped_matmul adam_step dropout "
    "batch_norm_update conv3d conv_transpose1d conv_transpose3d avg_pool1d avg_pool3d max_pool3d adaptive_avg_pool2d "
    "solve_triangular"
)
