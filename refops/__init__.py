"""Reference definitions of numerical ops in pure JAX, right in value and in gradient.

The names in `__all__` are the public interface; the modules behind them are not.
"""

from refops._op import OPS, Op
from refops._oracle import oracle
from refops.activations import geglu, gelu, glu, log_sigmoid, mish, sigmoid, silu, softplus, softsign, swiglu
from refops.arithmetic import abs, add, copysign, divide, lerp, multiply, negative, reciprocal, sign, square, subtract
from refops.attentions import attention
from refops.classification import cross_entropy, linear_cross_entropy, nll_loss
from refops.complex_parts import angle, conj, imag, real
from refops.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from refops.experts import grouped_matmul, topk_routing
from refops.exponentials import exp, exp2, expm1, log, log1p, log2, log10, logaddexp, pow, tanh, xlog1py, xlogy
from refops.factorizations import eigh, qr, svd
from refops.fourier import fft, ifft, irfft, rfft
from refops.gamma import digamma, lgamma
from refops.indexing import embedding, scatter_add
from refops.linalg import linear, matmul
from refops.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    sigmoid_focal_loss,
)
from refops.normalization import (
    add_rms_norm,
    batch_norm,
    batch_norm_update,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
)
from refops.norms import cdist, cosine_similarity, normalize, std, var, vector_norm
from refops.ordering import sort, topk
from refops.pooling import adaptive_avg_pool2d, avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from refops.quantization import quantize, round_to
from refops.rectifiers import celu, elu, hardsigmoid, hardswish, hardtanh, leaky_relu, prelu, relu, relu6, selu
from refops.recurrences import causal_conv1d, gated_delta_rule, gated_linear_attention, selective_scan
from refops.reductions import argmax, argmin, max, mean, min, prod, sum
from refops.roots import cbrt, hypot, rsqrt, sqrt
from refops.rotary import apply_rope, rope
from refops.rounding import ceil, floor, floor_divide, fmod, remainder, round, trunc
from refops.scaled import dequantize, scaled_matmul
from refops.scans import cumprod, cumsum, logcumsumexp
from refops.selection import clip, fmax, fmin, maximum, minimum, where
from refops.serving import paged_attention, varlen_attention
from refops.softmaxes import log_softmax, logsumexp, softmax
from refops.solving import cholesky, det, inv, slogdet, solve, solve_triangular
from refops.special import entr, erf, erfc, erfinv, log_ndtr, logit, ndtr
from refops.training import adam_step, dropout
from refops.trigonometry import acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, sin, sinc, sinh, tan

__version__ = "0.3.0.dev0"
__all__ = [
    "OPS",
    "Op",
    "oracle",
    "abs",
    "acos",
    "acosh",
    "adam_step",
    "adaptive_avg_pool2d",
    "add",
    "add_rms_norm",
    "angle",
    "apply_rope",
    "argmax",
    "argmin",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "batch_norm_update",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "causal_conv1d",
    "cbrt",
    "cdist",
    "ceil",
    "celu",
    "cholesky",
    "clip",
    "conj",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "copysign",
    "cos",
    "cosh",
    "cosine_similarity",
    "cross_entropy",
    "cumprod",
    "cumsum",
    "dequantize",
    "det",
    "digamma",
    "divide",
    "dropout",
    "eigh",
    "elu",
    "embedding",
    "entr",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "fft",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "gated_delta_rule",
    "gated_linear_attention",
    "geglu",
    "gelu",
    "glu",
    "group_norm",
    "grouped_matmul",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "hypot",
    "ifft",
    "imag",
    "instance_norm",
    "inv",
    "irfft",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "lerp",
    "lgamma",
    "linear",
    "linear_cross_entropy",
    "log",
    "log10",
    "log1p",
    "log2",
    "log_ndtr",
    "log_sigmoid",
    "log_softmax",
    "logaddexp",
    "logcumsumexp",
    "logit",
    "logsumexp",
    "matmul",
    "max",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mish",
    "mse_loss",
    "multiply",
    "ndtr",
    "negative",
    "nll_loss",
    "normalize",
    "paged_attention",
    "pow",
    "prelu",
    "prod",
    "qr",
    "quantize",
    "real",
    "reciprocal",
    "relu",
    "relu6",
    "remainder",
    "rfft",
    "rms_norm",
    "rope",
    "round",
    "round_to",
    "rsqrt",
    "scaled_matmul",
    "scatter_add",
    "selective_scan",
    "selu",
    "sigmoid",
    "sigmoid_focal_loss",
    "sign",
    "silu",
    "sin",
    "sinc",
    "sinh",
    "slogdet",
    "softmax",
    "softplus",
    "softsign",
    "solve",
    "solve_triangular",
    "sort",
    "sqrt",
    "square",
    "std",
    "subtract",
    "sum",
    "svd",
    "swiglu",
    "tan",
    "tanh",
    "topk",
    "topk_routing",
    "trunc",
    "var",
    "varlen_attention",
    "vector_norm",
    "where",
    "xlog1py",
    "xlogy",
]
