"""Stock JAX, called as its users would."""

from typing import Any

import jax.numpy as jnp
from jax import lax, nn
from jax.scipy import special

from checks.frameworks.tables import array_api, lacking, named, spread


def _conv(x: Any, w: Any, *, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    rank = x.ndim - 2
    pads = [(p, p) for p in spread(padding, rank)]
    return lax.conv_general_dilated(x, w, spread(stride, rank), pads, None, spread(dilation, rank), None, groups)


def _max_pool(x: Any, *, kernel: Any, stride: Any, padding: Any) -> Any:
    sizes, strides, pads = (spread(one, x.ndim - 2) for one in (kernel, stride or kernel, padding))
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, *sizes), (1, 1, *strides), [(p, p) for p in (0, 0, *pads)])


def _attention(q: Any, k: Any, v: Any, mask: Any = None, *, causal: bool, scale: Any) -> Any:
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, scale=scale).swapaxes(1, 2)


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
    "max_pool1d": _max_pool,
    "max_pool2d": _max_pool,
    "attention": _attention,
    **lacking("lerp prelu swiglu geglu rms_norm batch_norm group_norm instance_norm normalize cosine_similarity"),
    **lacking("mse_loss l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits cross_entropy"),
    **lacking("nll_loss kl_div sigmoid_focal_loss linear cdist conv_transpose2d avg_pool2d embedding scatter_add rope"),
}
