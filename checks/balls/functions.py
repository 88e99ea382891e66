"""Functions of single balls that python-flint lacks, or has only on a part of their domain."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

from flint import acb, arb, arb_poly, ctx, fmpz_poly

from checks.balls.arrays import UNKNOWN

Ball = Any  # an `arb`, or an `acb` where a function takes complex numbers

_FEW_BITS = 1280
_SHORT_SERIES = 100  # terms that still grow
_LARGE = 10_000  # as the parameter of a series. Beyond, python-flint may not return for minutes.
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
    if not (order.is_integer() and order > 0):
        return UNKNOWN
    if not x < 0:
        return acb(x).polygamma(order).real
    # By reflection, since python-flint would count its way up from x. Each derivative of cot is a polynomial in cot.
    count, in_cot = int(order.unique_fmpz()), fmpz_poly([0, 1])
    for _ in range(count):
        in_cot = in_cot.derivative() * fmpz_poly([-1, 0, -1])
    return (-1) ** count * polygamma(order, 1 - x) - arb.pi() ** (count + 1) * arb_poly(in_cot)(x.cot_pi())


def _in_few_bits() -> Any:
    """For a function that python-flint takes minutes over at a high precision, where it does not converge at once."""
    return ctx.workprec(min(ctx.prec, _FEW_BITS))


def hurwitz_zeta(s: arb, q: arb) -> arb:
    """Libraries define it only where its sum converges."""
    if not (s > 1 and s < _LARGE and q > -_LARGE and (q > 0 or s.is_integer())):
        return UNKNOWN
    with _in_few_bits():
        return acb(s).zeta(q).real


def _has_a_gamma(a: arb, x: arb) -> bool:
    """Whether the incomplete gamma functions are defined, and within reach."""
    return a > 0 and x >= 0 and (a < _LARGE or x < a / 2 or x > 2 * a)


def lower_gamma(a: arb, x: arb) -> arb:
    """By its series of positive terms, as far as that is short. Python-flint's own choice can take seconds."""
    if not _has_a_gamma(a, x):
        return UNKNOWN
    with _in_few_bits():
        if x > a + _SHORT_SERIES:
            return 1 - upper_gamma(a, x)
        total, term, ratio, enough = arb(1), arb(1), arb(1), arb(2) ** -ctx.prec
        for k in itertools.count(1):
            if not (ratio.mid() >= 1 or term.mid() > enough):
                break
            ratio = x / (a + k)
            term *= ratio
            total += term
        rest = arb(0, (term * ratio / (1 - ratio)).abs_upper())  # each further term shrinks by more
        return x**a * (-x).exp() * (a + 1).rgamma() * (total + rest)


def upper_gamma(a: arb, x: arb) -> arb:
    with _in_few_bits():
        return x.gamma_upper(a, regularized=1) if _has_a_gamma(a, x) else UNKNOWN


def incomplete_beta(a: arb, b: arb, x: arb) -> arb:
    if not (a > 0 and b > 0 and a + b < _LARGE and x >= 0 and x <= 1):
        return UNKNOWN
    with _in_few_bits():
        return x.beta_lower(a, b, regularized=1)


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
