"""Functions of single balls that python-flint lacks, or has only on a part of their domain."""

import operator
from collections.abc import Callable
from typing import Any

from flint import acb, arb

from checks.balls.arrays import UNKNOWN

Ball = Any  # an `arb`, or an `acb` where a function takes complex numbers

_FAR_TAIL = 1000  # up to here, python-flint's erfc keeps its relative accuracy
_METHODS = "sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf digamma"
# Those that python-flint, JAX and PyTorch all call by one name.
BY_NAME: dict[str, Callable[[Ball], Ball]] = {name: operator.methodcaller(name) for name in _METHODS.split()}


def erfc(x: Ball) -> Ball:
    """Far out, python-flint's own turns any error of x into a ball around zero."""
    if isinstance(x, arb) and x > _FAR_TAIL:
        return (-x * x).exp() * (x * x).hypgeom_u(0.5, 0.5) / arb.pi().sqrt()
    return x.erfc()


BY_NAME["erfc"] = erfc


def exp2(x: Ball) -> Ball:
    return arb(2) ** x


def logistic(x: Ball) -> Ball:
    return 1 / (1 + (-x).exp())


def cbrt(x: arb) -> arb:
    if x.is_zero():
        return x
    return -(-x).root(3) if x < 0 else x.root(3)


def sign(x: Ball) -> Ball:
    return x if x.is_zero() else x / abs(x)


def truncate(x: arb) -> arb:
    return x.ceil() if x < 0 else x.floor()


def nearest_even(above: arb, x: arb) -> arb:
    """`above` is x + 1/2."""
    whole = above.floor()
    return whole - 1 if above.is_integer() and not (whole / 2).is_integer() else whole


def lgamma(x: arb) -> arb:
    """The logarithm of |Γ(x)|."""
    return x.lgamma() if x > 0 else (arb.pi() / abs(x.sin_pi())).log() - (1 - x).lgamma()


def polygamma(order: Any, x: arb) -> arb:
    order = arb(order)
    if order.is_zero():
        return x.digamma()
    return acb(x).polygamma(order).real if order.is_integer() and order > 0 else UNKNOWN


def hurwitz_zeta(s: arb, q: arb) -> arb:
    """Libraries define it only where its sum converges."""
    if not s > 1:
        return UNKNOWN
    found = acb(s).zeta(q)
    return found.real if q > 0 or s.is_integer() else UNKNOWN


def lower_gamma(a: arb, x: arb) -> arb:
    return x.gamma_lower(a, regularized=1) if a > 0 and x >= 0 else UNKNOWN


def upper_gamma(a: arb, x: arb) -> arb:
    return x.gamma_upper(a, regularized=1) if a > 0 and x >= 0 else UNKNOWN


def incomplete_beta(a: arb, b: arb, x: arb) -> arb:
    return x.beta_lower(a, b, regularized=1) if a > 0 and b > 0 and x >= 0 and x <= 1 else UNKNOWN


def scaled_bessel_i(order: int, x: arb) -> arb:
    """Times exp(-|x|)."""
    found = abs(x).bessel_i(order, scaled=True)
    return -found if order % 2 and x < 0 else found


def bessel_i(order: int, x: arb) -> arb:
    return scaled_bessel_i(order, x) * abs(x).exp()


def ndtr(x: arb) -> arb:
    return erfc(-x / arb(2).sqrt()) / 2


def log_ndtr(x: arb) -> arb:
    return (-ndtr(-x)).log1p() if x > 0 else ndtr(x).log()


def ndtri(p: arb) -> arb:
    return -arb(2).sqrt() * (2 * p).erfcinv()


def normal_density(x: arb) -> arb:
    return (-x * x / 2).exp() / (2 * arb.pi()).sqrt()
