"""Textbook definitions of the elementwise ops in mpmath. Derivatives are taken from these by differences."""

import mpmath as mp

SELU_SCALE, SELU_ALPHA = "1.0507009873554804934193349852946", "1.6732632423543772848170429916717"


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x, beta=1):
    return mp.log1p(mp.exp(beta * x)) / beta


def erfc(x):
    # mpmath's own overflows an internal float far out; the asymptotic series is exact to 2^-60 there.
    if abs(x) < 2**20:
        return mp.erfc(x)
    tail = mp.exp(-x * x) / (abs(x) * mp.sqrt(mp.pi)) * (1 - 1 / (2 * x * x) + 3 / (4 * x**4))
    return tail if x > 0 else 2 - tail


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def gelu(x, approximate):
    if approximate:
        return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))
    return x * ndtr(x)


def clip(x, min=None, max=None):
    return min if min is not None and x < min else max if max is not None and x > max else x


def trunc(x):
    return mp.floor(x) if x > 0 else mp.ceil(x)


def erfinv(x):
    with mp.workprec(80):
        y = +mp.erfinv(x) if abs(x) < 1 else mp.nan
    for _ in range(4):
        y -= (mp.erf(y) - x) * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
    return y


def logit(x, eps):
    x = x if eps is None else clip(x, mp.mpf(eps), 1 - mp.mpf(eps))
    return mp.log(x / (1 - x))


def logistic_loss(x, t):
    return t * softplus(-x) + (1 - t) * softplus(x)


def focal(x, t, alpha, gamma):
    balance = alpha * t + (1 - alpha) * (1 - t) if alpha >= 0 else 1
    return balance * (t * sigmoid(-x) + (1 - t) * sigmoid(x)) ** gamma * logistic_loss(x, t)


def elu(x, alpha):
    return x if x > 0 else alpha * mp.expm1(x)


FORMULAS = {
    "add": lambda x, y: x + y,
    "subtract": lambda x, y: x - y,
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / y,
    "negative": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "pow": mp.power,
    "abs": abs,
    "sign": mp.sign,
    "copysign": lambda x, y: abs(x) if y >= 0 else -abs(x),
    "remainder": lambda x, y: x - y * mp.floor(x / y),
    "fmod": lambda x, y: x - y * trunc(x / y),
    "floor_divide": lambda x, y: mp.floor(x / y),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "clip": clip,
    "maximum": max,
    "minimum": min,
    "fmax": max,
    "fmin": min,
    "where": lambda condition, x, y: x if condition else y,
    "floor": mp.floor,
    "ceil": mp.ceil,
    "trunc": trunc,
    "round": mp.nint,
    "sqrt": mp.sqrt,
    "rsqrt": lambda x: 1 / mp.sqrt(x),
    "cbrt": lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    "hypot": mp.hypot,
    "exp": mp.exp,
    "exp2": lambda x: mp.power(2, x),
    "expm1": mp.expm1,
    "log": mp.log,
    "log2": lambda x: mp.log(x, 2),
    "log10": mp.log10,
    "log1p": mp.log1p,
    "logaddexp": lambda x, y: max(x, y) + softplus(-abs(x - y)),
    "xlogy": lambda x, y: x * mp.log(y),
    "xlog1py": lambda x, y: x * mp.log1p(y),
    **{name: getattr(mp, name) for name in ["sin", "cos", "tan", "asin", "acos", "atan", "atan2"]},
    **{name: getattr(mp, name) for name in ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"]},
    "sinc": mp.sincpi,
    "erf": lambda x: mp.erf(x) if abs(x) < 2**20 else 1 - erfc(x),
    "erfc": erfc,
    "erfinv": erfinv,
    "ndtr": ndtr,
    "log_ndtr": lambda x: mp.log(ndtr(x)) if x < 0 else mp.log1p(-ndtr(-x)),
    "lgamma": lambda x: mp.re(mp.loggamma(x)),
    "digamma": mp.digamma,
    "logit": logit,
    "entr": lambda x: -x * mp.log(x),
    "real": mp.re,
    "imag": mp.im,
    "conj": mp.conj,
    "angle": mp.arg,
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: clip(x, 0, 6),
    "leaky_relu": lambda x, negative_slope: x if x > 0 else negative_slope * x,
    "elu": elu,
    "selu": lambda x: mp.mpf(SELU_SCALE) * elu(x, mp.mpf(SELU_ALPHA)),
    "celu": lambda x, alpha: x if x > 0 else alpha * mp.expm1(x / alpha),
    "gelu": gelu,
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * mp.tanh(softplus(x)),
    "sigmoid": sigmoid,
    "log_sigmoid": lambda x: -softplus(-x),
    "softplus": softplus,
    "softsign": lambda x: x / (1 + abs(x)),
    "hardtanh": lambda x, min_val, max_val: clip(x, min_val, max_val),
    "hardsigmoid": lambda x: mp.mpf(clip(x + 3, 0, 6)) / 6,
    "hardswish": lambda x: x * clip(x + 3, 0, 6) / 6,
    "swiglu": lambda gate, up: gate * sigmoid(gate) * up,
    "geglu": lambda gate, up, approximate: gelu(gate, approximate) * up,
    "dropout": lambda x, keep, p, seed: x / (1 - mp.mpf(p)) if keep else 0,
    "mse_loss": lambda x, t: (x - t) ** 2,
    "l1_loss": lambda x, t: abs(x - t),
    "huber_loss": lambda x, t, delta: (x - t) ** 2 / 2 if abs(x - t) < delta else delta * (abs(x - t) - delta / 2),
    "binary_cross_entropy": lambda p, t: -t * mp.log(p) - (1 - t) * mp.log1p(-p),
    "binary_cross_entropy_with_logits": logistic_loss,
    "sigmoid_focal_loss": focal,
    "kl_div": lambda x, t, log_target: mp.exp(t) * (t - x) if log_target else t * (mp.log(t) - x),
}
