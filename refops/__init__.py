"""Reference definitions of numerical ops in pure JAX, right in value and in gradient.

The names in `__all__` are the public interface; the modules behind them are not.
"""

from refops._op import OPS, Op
from refops._oracle import oracle
from refops.activations import geglu, gelu, glu, log_sigmoid, mish, sigmoid, silu, softplus, softsign, swiglu
from refops.arithmetic import abs, add, copysign, divide, lerp, multiply, negative, reciprocal, sign, square, subtract
from refops.classification import cross_entropy, nll_loss
from refops.complex_parts import angle, conj, imag, real
from refops.conv import conv1d, conv2d, conv_transpose2d
from refops.exponentials import exp, exp2, expm1, log, log1p, log2, log10, logaddexp, pow, tanh, xlog1py, xlogy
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
from refops.normalization import batch_norm, group_norm, instance_norm, layer_norm, rms_norm
from refops.norms import cdist, cosine_similarity, normalize, std, var, vector_norm
from refops.ordering import sort, topk
from refops.pooling import avg_pool2d, max_pool1d, max_pool2d
from refops.rectifiers import celu, elu, hardsigmoid, hardswish, hardtanh, leaky_relu, prelu, relu, relu6, selu
from refops.reductions import argmax, argmin, max, mean, min, prod, sum
from refops.roots import cbrt, hypot, rsqrt, sqrt
from refops.rounding import ceil, floor, floor_divide, fmod, remainder, round, trunc
from refops.scans import cumprod, cumsum, logcumsumexp
from refops.selection import clip, fmax, fmin, maximum, minimum, where
from refops.sequence import attention, rope
from refops.softmaxes import log_softmax, logsumexp, softmax
from refops.special import entr, erf, erfc, erfinv, log_ndtr, logit, ndtr
from refops.trigonometry import acos, acosh, asin, asinh, atan, atan2, atanh, cos, cosh, sin, sinc, sinh, tan

__version__ = "0.1.0"
__all__ = [
    "OPS",
    "Op",
    "oracle",
    "abs",
    "acos",
    "acosh",
    "add",
    "angle",
    "argmax",
    "argmin",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cbrt",
    "cdist",
    "ceil",
    "celu",
    "clip",
    "conj",
    "conv1d",
    "conv2d",
    "conv_transpose2d",
    "copysign",
    "cos",
    "cosh",
    "cosine_similarity",
    "cross_entropy",
    "cumprod",
    "cumsum",
    "digamma",
    "divide",
    "elu",
    "embedding",
    "entr",
    "erf",
    "erfc",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "floor_divide",
    "fmax",
    "fmin",
    "fmod",
    "geglu",
    "gelu",
    "glu",
    "group_norm",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "huber_loss",
    "hypot",
    "imag",
    "instance_norm",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "lerp",
    "lgamma",
    "linear",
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
    "pow",
    "prelu",
    "prod",
    "real",
    "reciprocal",
    "relu",
    "relu6",
    "remainder",
    "rms_norm",
    "rope",
    "round",
    "rsqrt",
    "scatter_add",
    "selu",
    "sigmoid",
    "sigmoid_focal_loss",
    "sign",
    "silu",
    "sin",
    "sinc",
    "sinh",
    "softmax",
    "softplus",
    "softsign",
    "sort",
    "sqrt",
    "square",
    "std",
    "subtract",
    "sum",
    "swiglu",
    "tan",
    "tanh",
    "topk",
    "trunc",
    "var",
    "vector_norm",
    "where",
    "xlog1py",
    "xlogy",
]
