"""Guards and exact steps that several op families share."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from refops._exact import EXACT, exact_form, half_turn

LN2 = math.log(2)
# Below these sizes a series is its first term to float64's last place, if the next is of second or of third order.
NO_SECOND_ORDER, NO_THIRD_ORDER = 1e-17, 1e-9
SATURATING = "refops_saturating"
IN_FLOAT32 = "refops_in_float32"

# A tolerance has to allow for the formulas that sound kernels use. While this is set, references leave out the
# refinements that avoid their cancellation, and the guards for the ends of the range. Results differ by float64
# rounding only. It is part of the key of JAX's caches, so a user's jitted function never keeps a textbook trace.
TEXTBOOK = jax.make_user_context(False)


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """References broadcast and mix types on purpose, however strict the caller's settings are."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextlib.contextmanager
def inside_a_reference() -> Iterator[None]:
    """Each `jnp` function is a `jit` of its own, and tracing these apart would double the time for each new shape.

    A loop must switch `jit` on again, or JAX unrolls it.
    """
    with standard_promotion(), jax.disable_jit():
        yield


def barrier(x: Any) -> Any:
    """Keeps XLA from regrouping a product or quotient into one that overflows. It also prevents fusion."""
    return x if TEXTBOOK.value else lax.optimization_barrier(x)


def rounding_of(x: Array) -> Array:
    """Zero, computed so that a tolerance allows for one rounding of x."""
    x = jnp.where(jnp.isfinite(x), lax.stop_gradient(x), 0)
    return x * 1 - x


def single_rounding_of(x: Array) -> Array:
    """The same for a quantity that even half-type kernels keep in float32, as they do a constant."""
    return jnp.where(jnp.isfinite(x), lax.stop_gradient(x), 0) * rounding_of(jnp.ones_like(x))


def roundings(like: Array, count: float) -> Array:
    """Zeros, computed so that a tolerance allows for so many float32 roundings of 1 in each element."""
    return count * rounding_of(jnp.ones_like(like))


def stored(x: Array) -> Array:
    """x, computed so that a tolerance allows for a kernel that rounds it, and its gradient, to its dtype."""
    return x * 1 if TEXTBOOK.value else x


def in_float32() -> contextlib.AbstractContextManager[Any]:
    """Around steps that even half-type kernels do in float32. A tolerance allows for no more."""
    return jax.named_scope(IN_FLOAT32) if TEXTBOOK.value else contextlib.nullcontext()


def saturating(y: Array) -> Array:
    """y, marked as a number that sound kernels may compute as a difference from 1."""
    return checkpoint_name(y, SATURATING) if TEXTBOOK.value else y


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, lowest power first."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def terms(x: Array, single: int, double: int) -> int:
    """The length of a series that converges to the last place of x's dtype."""
    return double if jnp.finfo(x.dtype).bits == 64 else single


@exact_form(lambda x, n: x * lax.pow(jnp.asarray(2, x.dtype), n.astype(x.dtype)))
def times_power_of_two(x: Array, n: Array) -> Array:
    """x * 2**n for whole n, exactly. Two factors are used because 2**n alone may be out of range."""
    info = jnp.finfo(x.dtype)
    whole = jnp.clip(n, 2 * info.minexp, 2 * info.maxexp - 2).astype(f"int{info.bits}")
    for part in (whole >> 1, whole - (whole >> 1)):
        x = x * lax.bitcast_convert_type((part + (info.maxexp - 1)) << info.nmant, x.dtype)
        x = barrier(x)  # or XLA multiplies the two factors first
    return x


def lifted(x: Array) -> tuple[Array, Array]:
    """(m, n) with x = m · 2ⁿ, where m is not subnormal and 6 divides n. The CPU reads a subnormal operand as zero."""
    if TEXTBOOK.value or EXACT.value:
        return x, jnp.zeros((), x.dtype)
    info = jnp.finfo(x.dtype)
    steps = lax.bitcast_convert_type(x, f"int{info.bits}") & (2 ** (info.bits - 1) - 1)
    subnormal, unit = (steps > 0) & (steps < 2**info.nmant), info.minexp - info.nmant
    raised = with_sign_of(x, steps.astype(x.dtype) * 2.0 ** (unit % 6))
    return jnp.where(subnormal, raised, x), jnp.where(subnormal, unit - unit % 6, 0).astype(x.dtype)


def exp_to_the_last_bit(x: Array) -> Array:
    """eˣ. The CPU flushes a subnormal result, so that is written as a count of the smallest steps."""
    if TEXTBOOK.value or EXACT.value:
        return jnp.exp(x)
    info = jnp.finfo(x.dtype)
    subnormal = x < info.minexp * LN2 + 1e-4
    shift = (info.nmant - info.minexp) * LN2
    y = jnp.exp(jnp.where(subnormal, x + round(shift), x))  # adding a whole number is exact
    steps = jnp.round(y * math.exp(shift - round(shift)))
    return jnp.where(subnormal, lax.bitcast_convert_type(steps.astype(f"int{info.bits}"), x.dtype), y)


def with_sign_of(x: Array, magnitude: Array) -> Array:
    """An odd function of x, given its value at |x|."""
    return jnp.where(jnp.signbit(x), -magnitude, magnitude)


def sin_cos_pi(x: Array) -> tuple[Array, Array]:
    """sin(πx) and cos(πx). The reduction x - round(x) is exact, so zeros fall on whole and half numbers."""
    whole = jnp.round(x)
    rest = x - whole
    sign = jnp.where(jnp.floor(whole / 2) * 2 == whole, 1, -1).astype(x.dtype)
    return sign * jnp.sin(half_turn() * rest), sign * jnp.sin(half_turn() * (0.5 - jnp.abs(rest)))


@exact_form(lambda x, axes, at_least=0.0: jnp.ones((), x.dtype))
def scale_of(x: Array, axes: tuple[int, ...], at_least: float = 0.0) -> Array:
    """A constant near the largest |x| of each row: dividing by it keeps squares from overflowing or vanishing."""
    info = jnp.finfo(x.dtype)
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), axes, keepdims=True, initial=at_least)
    # The reciprocal must be a normal number too: XLA may divide by multiplying.
    return jnp.clip(largest, float(info.tiny), 1 / float(info.tiny) / 4)


def centred(x: Array, axes: tuple[int, ...]) -> Array:
    """x minus its mean. A second pass removes the rounding of the first, and a constant row gives exact zeros."""
    if x.size == 0:
        return x
    count = math.prod(x.shape[axis] for axis in axes)
    if EXACT.value:
        mean = jnp.sum(x, axes, keepdims=True) / count
        return x - jnp.where(jnp.isinf(mean), math.nan, mean)
    fixed = lax.stop_gradient(x)
    rough = jnp.sum(fixed / count, axes, keepdims=True)
    shifted = x - jnp.clip(rough, jnp.min(fixed, axes, keepdims=True), jnp.max(fixed, axes, keepdims=True))
    rest = jnp.sum(shifted / count, axes, keepdims=True)
    return shifted - (rest + rounding_of(rough) if TEXTBOOK.value else rest)
