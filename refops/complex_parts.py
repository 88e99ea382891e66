"""The parts of a complex number. Real input counts as having a zero imaginary part."""

from math import inf, pi

import jax.numpy as jnp
from jax import Array

from refops._inputs import REAL, elementwise
from refops._op import Point, op
from refops._outputs import Convention
from refops.trigonometry import atan2

_ANY = elementwise(x=REAL, complex=True)
_UNSIGNED_ZERO = Convention("the angle of -0 is 0", lambda actual, x: (x == 0) & (actual == 0))


@op(inputs=_ANY, points=[Point(complex(3, inf), 3, 1)])
def real(x: Array) -> Array:
    """Re x, whatever the imaginary part holds."""
    return jnp.real(x)


@op(inputs=_ANY, points=[Point(complex(inf, 4), 4, -1j), Point(2, 0, 0)])
def imag(x: Array) -> Array:
    """Im x, whatever the real part holds."""
    return jnp.imag(x)


@op(inputs=_ANY, points=[Point(3 + 0j, complex(3, -0.0))])
def conj(x: Array) -> Array:
    """Re x - i Im x. The sign of a zero imaginary part flips too."""
    return jnp.conj(x)


@op(
    inputs=_ANY, points=[Point(0j, 0, 0), Point(complex(-1, -0.0), -pi), Point(-2, pi, 0)], conventions=[_UNSIGNED_ZERO]
)
def angle(x: Array) -> Array:
    """atan2(Im x, Re x), in [-π, π]. The gradient at zero is 0."""
    return atan2(jnp.imag(x), jnp.real(x))
