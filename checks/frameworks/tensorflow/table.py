"""Stock TensorFlow, called as its users would."""

from typing import Any

import tensorflow as tf

from checks.frameworks.tables import IN_NO_FRAMEWORK, lacking, named, only_if, spread


def _conv2d(x: Any, w: Any, *, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    pads = [[0, 0], *([p, p] for p in spread(padding, 2)), [0, 0]]
    y = tf.nn.conv2d(tf.transpose(x, (0, 2, 3, 1)), tf.transpose(w, (2, 3, 1, 0)), stride, pads, dilations=dilation)
    return tf.transpose(y, (0, 3, 1, 2))


def _batch_norm(x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    scale, offset = (tf.cast(one, tf.float32) for one in (weight, bias))
    return tf.compat.v1.nn.fused_batch_norm(x[:, None, None], scale, offset, epsilon=eps)[0][:, 0, 0]


def _logistic_loss(logits: Any, targets: Any, *, reduction: str) -> Any:
    only_if(reduction == "none", "reduction")
    return tf.nn.sigmoid_cross_entropy_with_logits(targets, logits)


def _spread_of(function: Any) -> Any:
    def call(x: Any, *, correction: float, **params: Any) -> Any:
        only_if(correction == 0, "correction")
        return function(x, **params)

    return call


def _elu(x: Any, *, alpha: float) -> Any:
    only_if(alpha == 1, "alpha")
    return tf.nn.elu(x)


def _svd(a: Any) -> Any:
    values, u, v = tf.linalg.svd(a)
    return u, values, tf.linalg.matrix_transpose(v)


def _clip(x: Any, *, min: Any, max: Any) -> Any:
    return tf.clip_by_value(x, -float("inf") if min is None else min, float("inf") if max is None else max)


TABLE = {
    **named(tf.math, "add subtract multiply divide negative reciprocal square pow abs sign maximum minimum floor ceil"),
    **named(tf.math, "round sqrt rsqrt exp expm1 log log1p xlogy xlog1py sin cos tan asin acos atan atan2 sinh cosh"),
    **named(tf.math, "tanh asinh acosh atanh erf erfc erfinv lgamma digamma real imag conj angle sigmoid log_sigmoid"),
    **named(tf.nn, "relu relu6 selu gelu silu softsign softmax log_softmax"),
    **named(tf, "where matmul cumsum"),
    **{name: getattr(tf, f"reduce_{name}") for name in ("sum", "mean", "prod", "max", "min", "logsumexp")},
    "remainder": tf.math.floormod,
    "floor_divide": tf.math.floordiv,
    "clip": _clip,
    "leaky_relu": lambda x, negative_slope: tf.nn.leaky_relu(x, negative_slope),
    "elu": _elu,
    "softplus": lambda x, beta: tf.math.softplus(beta * x) / beta,
    "var": _spread_of(tf.math.reduce_variance),
    "std": _spread_of(tf.math.reduce_std),
    "vector_norm": lambda x, **params: tf.math.real(tf.norm(x, **params)),  # documented to keep a complex dtype
    "cumprod": tf.math.cumprod,
    "logcumsumexp": tf.math.cumulative_logsumexp,
    "batch_norm": _batch_norm,
    "binary_cross_entropy_with_logits": _logistic_loss,
    "conv2d": _conv2d,
    **named(tf.linalg, "solve inv det slogdet qr eigh"),
    "cholesky": lambda a, upper: tf.linalg.matrix_transpose(tf.linalg.cholesky(a)) if upper else tf.linalg.cholesky(a),
    "solve_triangular": lambda a, b, upper: tf.linalg.triangular_solve(a, b, lower=not upper),
    "svd": _svd,
    "dropout": lambda x, p, seed: tf.nn.dropout(x, p),
    **lacking("copysign fmod lerp fmax fmin trunc cbrt hypot exp2 log2 log10 logaddexp sinc ndtr log_ndtr logit entr"),
    **lacking("prelu celu mish hardtanh hardsigmoid hardswish glu swiglu geglu argmax argmin sort topk layer_norm"),
    **lacking("rms_norm group_norm instance_norm normalize cosine_similarity mse_loss l1_loss huber_loss kl_div"),
    **lacking("binary_cross_entropy cross_entropy nll_loss sigmoid_focal_loss linear cdist conv1d conv_transpose2d"),
    **lacking("max_pool1d max_pool2d avg_pool2d embedding scatter_add attention rope"),
    **lacking("round_to scaled_matmul grouped_matmul adam_step batch_norm_update fft ifft rfft irfft conv3d"),
    **lacking("conv_transpose1d conv_transpose3d avg_pool1d avg_pool3d max_pool3d adaptive_avg_pool2d"),
    **IN_NO_FRAMEWORK,
}
