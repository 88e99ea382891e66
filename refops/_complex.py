"""Values of the complex elementary functions, with the branch cuts and signed zeros of C99 Annex G."""

import jax.numpy as jnp
from jax import Array, lax

from refops._exact import exact_form
from refops._float64 import exp_minus_one
from refops._numerics import NO_THIRD_ORDER, barrier, with_sign_of


def join(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@exact_form(lambda x, y: jnp.where(jnp.isinf(x) | jnp.isinf(y), jnp.inf, jnp.sqrt(x * x + y * y)))
def modulus(x: Array, y: Array) -> Array:
    big, small = jnp.maximum(jnp.abs(x), jnp.abs(y)), jnp.minimum(jnp.abs(x), jnp.abs(y))
    ratio = small / jnp.where(big == 0, 1, big)
    return jnp.where(jnp.isinf(x) | jnp.isinf(y), jnp.inf, big * jnp.sqrt(1 + ratio * ratio))


def sqrt(z: Array) -> Array:
    x, y = z.real, z.imag
    # Scaling by 1/16 or 16 keeps |x| + |z| and its half within the normal range.
    root_of_scale = jnp.where(jnp.maximum(jnp.abs(x), jnp.abs(y)) > 1, 0.25, 4).astype(x.dtype)
    a, b = jnp.abs(x) * root_of_scale**2, y * root_of_scale**2
    big = jnp.sqrt((a + modulus(a, b)) / 2) / root_of_scale
    small = jnp.abs(y) / jnp.where(big == 0, 1, 2 * big)
    real, imag = jnp.where(x >= 0, big, small), jnp.where(x >= 0, small, big)
    return join(jnp.where(jnp.isinf(y), jnp.inf, real), with_sign_of(y, jnp.where(jnp.isinf(y), jnp.inf, imag)))


def log(z: Array) -> Array:
    x, y = z.real, z.imag
    big, small = jnp.maximum(jnp.abs(x), jnp.abs(y)), jnp.minimum(jnp.abs(x), jnp.abs(y))
    real = jnp.log(big) + jnp.log1p((small / jnp.where(big == 0, 1, big)) ** 2) / 2
    return join(jnp.where(jnp.isinf(x) | jnp.isinf(y), jnp.inf, real), jnp.arctan2(y, x))


def times_exp(factor: Array, x: Array) -> Array:
    """factor · eˣ, also where eˣ alone overflows. A zero factor stays zero."""
    whole, half = jnp.exp(x), jnp.exp(x / 2)
    product = jnp.where(jnp.isinf(whole), barrier(factor * half) * half, factor * whole)
    return jnp.where(factor == 0, factor, product)


def exp(z: Array) -> Array:
    x, y = z.real, z.imag
    y = jnp.where((x == -jnp.inf) & ~jnp.isfinite(y), 0, y)
    real = jnp.where((x == jnp.inf) & ~jnp.isfinite(y), x, times_exp(jnp.cos(y), x))
    return join(real, times_exp(jnp.sin(y), x))


def times_cosh(factor: Array, x: Array) -> Array:
    """factor · cosh(x)."""
    return jnp.where(factor == 0, factor, times_exp(factor * (0.5 + jnp.exp(-2 * jnp.abs(x)) / 2), jnp.abs(x)))


@exact_form(lambda factor, size: factor * lax.sinh(size))
def _times_positive_sinh(factor: Array, size: Array) -> Array:
    return jnp.where(size < NO_THIRD_ORDER, factor * size, times_exp(factor * (-exp_minus_one(-2 * size) / 2), size))


def times_sinh(factor: Array, x: Array) -> Array:
    """factor · sinh(x)."""
    product = _times_positive_sinh(factor, jnp.abs(x))
    return with_sign_of(x, jnp.where(factor == 0, factor, jnp.where((x == 0) & jnp.isnan(factor), 0, product)))


def _cosine(z: Array) -> Array:
    """cos(Re z). Where that is undefined but Im z is infinite, the result must still be an infinity."""
    return jnp.cos(jnp.where(jnp.isinf(z.imag) & ~jnp.isfinite(z.real), 0, z.real))


def sin(z: Array) -> Array:
    return join(times_cosh(jnp.sin(z.real), z.imag), times_sinh(_cosine(z), z.imag))


def cos(z: Array) -> Array:
    return join(times_cosh(_cosine(z), z.imag), times_sinh(-jnp.sin(z.real), z.imag))


def tanh(z: Array) -> Array:
    """Numerator and denominator are scaled by exp(-2|x|), and the denominator is a sum of squares."""
    x, y = z.real, z.imag
    y = jnp.where(jnp.isinf(x) & ~jnp.isfinite(y), 0, y)
    decay, sine, cosine = jnp.exp(-2 * jnp.abs(x)), jnp.sin(y), jnp.cos(y)
    denominator = jnp.expm1(-2 * jnp.abs(x)) ** 2 + 4 * decay * cosine**2
    real = with_sign_of(x, jnp.abs(jnp.expm1(-4 * jnp.abs(x))) / denominator)
    return join(jnp.where(x == 0, x, real), jnp.where(y == 0, y, 4 * decay * sine * cosine / denominator))
