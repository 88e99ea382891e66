"""Stock JAX, called as its users would."""

from typing import Any

import jax.numpy as jnp
from jax import lax, nn
from jax.scipy import linalg, special

from checks.frameworks.tables import IN_NO_FRAMEWORK, array_api, is_plain_attention, lacking, named, only_if, spread


def _conv(x: Any, w: Any, *, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    rank = x.ndim - 2
    pads = [(p, p) for p in spread(padding, rank)]
    return lax.conv_general_dilated(x, w, spread(stride, rank), pads, None, spread(dilation, rank), None, groups)


def _max_pool(x: Any, *, kernel: Any, stride: Any, padding: Any) -> Any:
    sizes, strides, pads = (spread(one, x.ndim - 2) for one in (kernel, stride or kernel, padding))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, *sizes), (1, 1, *strides), [(p, p) for p in (0, 0, *pads)])


def _attention(
    q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool, scale: Any, window: Any, **others: Any
) -> Any:
    only_if(is_plain_attention(**others), "soft cap, other alignment or log-sum-exp")
    sides = window and tuple(q.shape[2] + k.shape[2] if n in (None, -1) else n for n in window)
    masks = {"mask" if mask is None or mask.dtype == bool else "bias": mask}
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    y = nn.dot_product_attention(q, k, v, **masks, is_causal=causal, scale=scale, local_window_size=sides)
    return y.swapaxes(1, 2)


def _scaled_matmul(a: Any, b: Any, a_scales: Any, b_scales: Any) -> Any:
    only_if(a_scales.shape[1:] in ((), (1,)) and b_scales.shape[:-1] in ((), (1,)), "scales for blocks")
    return (jnp.matmul(a, b, preferred_element_type="float32") * a_scales * b_scales).astype(a_scales.dtype)


def _round_to(x: Any, *, format: str, saturate: bool) -> Any:
    only_if(format.startswith("float8"), format)
    return x.astype(format)


def _topk(x: Any, *, k: int, axis: int, largest: bool) -> Any:
    values, positions = lax.top_k(x if largest else -x, k, axis=axis)
    return values if largest else -values, positions


TABLE = {
    **array_api(jnp),
    **named(special, "erf erfc erfinv ndtr log_ndtr digamma entr xlogy xlog1py"),
    **named(nn, "relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid log_sigmoid glu softmax log_softmax"),
    **named(nn, "logsumexp"),
    "rsqrt": lax.rsqrt,
    "lgamma": special.gammaln,
    "logit": lambda x, eps: special.logit(x if eps is None else jnp.clip(x, eps, 1 - eps)),
    "softplus": lambda x, beta: nn.softplus(x) if beta == 1 else nn.softplus(beta * x) / beta,
    "softsign": nn.soft_sign,
    "hardtanh": lambda x, min_val, max_val: (
        nn.hard_tanh(x) if (min_val, max_val) == (-1, 1) else jnp.clip(x, min_val, max_val)
    ),
    "hardsigmoid": nn.hard_sigmoid,
    "hardswish": nn.hard_swish,
    "logcumsumexp": lambda x, axis: lax.cumlogsumexp(x, axis % x.ndim),
    "topk": _topk,
    "layer_norm": lambda x, weight, bias, eps: nn.standardize(x, epsilon=eps) * weight + bias,
    "conv1d": _conv,
    "conv2d": _conv,
    "conv3d": _conv,
    "max_pool3d": _max_pool,
    "round_to": _round_to,
    "scaled_matmul": _scaled_matmul,
    "grouped_matmul": lax.ragged_dot,
    "solve_triangular": lambda a, b, upper: linalg.solve_triangular(a, b, lower=not upper),
    "max_pool1d": _max_pool,
    "max_pool2d": _max_pool,
    "attention": _attention,
    **lacking("lerp prelu swiglu geglu rms_norm batch_norm group_norm instance_norm normalize cosine_similarity"),
    **lacking("mse_loss l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits cross_entropy"),
    **lacking("nll_loss kl_div sigmoid_focal_loss linear cdist conv_transpose2d avg_pool2d embedding scatter_add rope"),
    **lacking("adam_step batch_norm_update dropout conv_transpose1d conv_transpose3d avg_pool1d avg_pool3d"),
    **lacking("adaptive_avg_pool2d"),
    **IN_NO_FRAMEWORK,
}
