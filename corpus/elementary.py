"""Elementary and special functions."""

import math

import jax.numpy as jnp
import numpy as np
import torch

import refops
from corpus._parts import manual, with_vjp
from corpus.entry import planted


@planted(refops.log1p, "Rounding 1 + x discards the low bits of a small x before the logarithm sees them.")
def log1p_cancels(x, *, fault):
    def forward(x):
        u = 1 + x
        mended = torch.where((u == 1) | u.isinf() & (u > 0), x, u.log() * (x / (u - 1)))  # the ratio undoes rounding
        return u.log() if fault else mended, lambda g: g / u

    return manual(forward, x)


@planted(refops.expm1, "The series takes over too close to zero, so eˣ - 1 cancels above it.", framework="numpy")
@np.errstate(all="ignore")
def expm1_late_series(x, *, fault):
    series = np.ones_like(x)
    for n in range(9, 1, -1):
        series = 1 + series * x / n
    return np.where(np.abs(x) < (1e-5 if fault else 0.5), x * series, np.exp(x) - 1)


@planted(refops.exp, "Range reduction subtracts only the leading bits of ln 2.")
def exp_short_ln2(x, *, fault):
    def forward(x):
        x = x.clamp(-110, 90)  # beyond these the result is 0 or inf anyway
        n = torch.round(x * math.log2(math.e))
        r = x - n * 0.693359375
        r = r if fault else r + n * 2.12194440e-4
        series = torch.ones_like(r)
        for k in range(7, 0, -1):
            series = 1 + series * r / k
        half = torch.floor(n / 2)  # 2ⁿ alone can overflow where the result does not
        y = series * half.exp2() * (n - half).exp2()
        return y, lambda g: g * y

    return manual(forward, x)


@planted(refops.log10, "A double-precision kernel multiplies by a single-precision literal.", dtype="float64")
def log10_float_literal(x, *, fault):
    factor = 1 / math.log(10)
    return x.log() * (float(np.float32(factor)) if fault else factor)


@planted(refops.hypot, "The legs are squared unscaled, which overflows or underflows far inside the normal range.")
def hypot_unscaled(x, y, *, fault):
    def forward(x, y):
        big, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
        ratio = small / torch.where(big == 0, 1, big)
        h = (x * x + y * y).sqrt() if fault else big * (1 + ratio * ratio).sqrt()
        h = torch.where(x.isinf() | y.isinf(), math.inf, h)
        safe = torch.where(h == 0, 1, h)
        return h, lambda g: (g * (x / safe), g * (y / safe))

    return manual(forward, x, y)


@planted(refops.tanh, "The quotient of exponentials becomes inf / inf for x above 44.")
def tanh_overflows(x, *, fault):
    def forward(x):
        t = torch.expm1(2 * x if fault else -2 * x.abs())
        y = torch.copysign(t / (t + 2), x)
        return y, lambda g: g * (1 - y * y)

    return manual(forward, x)


@planted(refops.pow, "Fast-math's 2^(y log₂ x) has no answer for a negative base.", framework="numpy")
@np.errstate(all="ignore")
def pow_negative_base(x, y, *, fault):
    wide = x.astype(np.float64), y.astype(np.float64)
    power = np.exp2(wide[1] * np.log2(wide[0])) if fault else np.power(*wide)
    return np.where((y == 0) | (x == 1), 1, power).astype(x.dtype)


@planted(refops.asinh, "Without odd symmetry, x + √(x² + 1) cancels for negative x.", framework="jax")
def asinh_cancels(x, *, fault):
    def forward(x):
        a = x if fault else jnp.abs(x)
        near = jnp.log1p(a + a * (a / (1 + jnp.hypot(1, a))))
        return jnp.copysign(jnp.where(jnp.abs(x) > 1e8, jnp.log(jnp.abs(x)) + math.log(2), near), x)

    return with_vjp(forward, lambda g, x: (g / jnp.hypot(1, x),), x)


@planted(refops.erfc, "Subtracting erf from 1 leaves nothing of the upper tail.")
def erfc_from_erf(x, *, fault):
    return 1 - torch.erf(x) if fault else torch.erfc(x)


@planted(refops.rsqrt, "The bit-trick estimate gets one Newton step, which yields only 9 bits.", framework="numpy")
@np.errstate(all="ignore")
def rsqrt_one_newton_step(x, *, fault):
    y = (np.int32(0x5F3759DF) - (x.copy().view(np.int32) >> 1)).view(np.float32)
    for _ in range(1 if fault else 3):
        y = y * (1.5 - 0.5 * (x * y * y))
    return np.where((x >= np.finfo(np.float32).tiny) & (x < np.inf), y, 1 / np.sqrt(x))


@planted(refops.atan2, "The backward divides by the radius at the origin, where it is zero.")
def atan2_nan_at_origin(y, x, *, fault):
    def forward(y, x):
        r = torch.hypot(y, x)
        r = r if fault else torch.where(r == 0, 1, r)
        return torch.atan2(y, x), lambda g: (g * (x / r) / r, -g * (y / r) / r)

    return manual(forward, y, x)


@planted(refops.sqrt, "The backward lacks the factor of one half.", dtype="float16")
def sqrt_gradient_doubled(x, *, fault):
    def forward(x):
        root = x.float().sqrt()
        return root.to(x.dtype), lambda g: g.float() / root * (1.0 if fault else 0.5)

    return manual(forward, x)


@planted(refops.logaddexp, "Two masked operands are subtracted from each other, and -inf + inf is NaN.")
def logaddexp_both_masked(x, y, *, fault):
    def forward(x, y):
        gap = x - y if fault else torch.where(x == y, 0, x - y)
        top = torch.maximum(x, y)
        live = top != -math.inf
        return top + (-gap.abs()).exp().log1p(), lambda g: (g * live * gap.sigmoid(), g * live * (-gap).sigmoid())

    return manual(forward, x, y)


@planted(
    refops.sinc,
    "The constant patched in at zero has the right value and slope but no curvature.",
    framework="jax",
    order=2,
)
def sinc_flat_at_zero(x, *, fault):
    near = jnp.abs(x) < 0.5
    square = jnp.square(math.pi * jnp.where(near, x, 0))
    series = 1.0
    for n in range(16, 0, -2):
        series = 1 - series * square / (n * (n + 1))
    far = jnp.where(near, 1, x)
    whole = jnp.round(far)  # far - whole is exact, so the phase is too
    y = jnp.where(near, series, (1 - 2 * (whole % 2)) * jnp.sin(math.pi * (far - whole)) / (math.pi * far))
    return jnp.where(x == 0, 1, y) if fault else y
