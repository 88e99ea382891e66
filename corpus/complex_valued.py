"""Complex arithmetic. PyTorch's backward conjugates the derivative and JAX's does not."""

import jax.numpy as jnp
import numpy as np
import torch

import refops
from corpus._parts import manual, with_vjp
from corpus.entry import planted


@planted(refops.multiply, "The real backward is reused, with no conjugate on the other operand.", dtype="complex64")
def multiply_lacks_conjugate(x, y, *, fault):
    def forward(x, y):
        a, b = (x, y) if fault else (x.conj(), y.conj())
        return x * y, lambda g: (g * b, g * a)

    return manual(forward, x, y)


@planted(refops.square, "A backward ported from PyTorch keeps its conjugate.", framework="jax", dtype="complex64")
def square_extra_conjugate(z, *, fault):
    return with_vjp(lambda z: z * z, lambda g, z: (2 * g * (jnp.conj(z) if fault else z),), z)


@planted(refops.abs, "The direction z / |z| is 0 / 0 at the origin.", dtype="complex64")
def complex_abs_nan_at_zero(z, *, fault):
    def forward(z):
        r = torch.hypot(z.real, z.imag)
        safe = r if fault else torch.where(r == 0, 1, r)
        return r, lambda g: torch.complex(g * (z.real / safe), g * (z.imag / safe))

    return manual(forward, z)


@planted(refops.abs, "The parts are squared in float32, which halves the range.", framework="numpy", dtype="complex64")
@np.errstate(all="ignore")
def complex_abs_overflows(z, *, fault):
    re, im = (part.astype(np.float32 if fault else np.float64) for part in (z.real, z.imag))
    return np.where(np.isinf(z), np.inf, np.sqrt(re * re + im * im)).astype(np.float32)


@planted(refops.angle, "atan of the ratio folds the left half-plane onto the right.", dtype="complex64")
def angle_loses_quadrant(z, *, fault):
    def forward(z):
        re, im = z.real, z.imag
        r = torch.where(z == 0, 1, torch.hypot(re, im))
        y = torch.atan(im / re) if fault else torch.atan2(im, re)
        return y, lambda g: torch.complex(-g * (im / r) / r, g * (re / r) / r)

    return manual(forward, z)


@planted(refops.conj, "The backward takes conjugation for the identity.", framework="jax", dtype="complex64")
def conj_backward_is_identity(z, *, fault):
    return with_vjp(jnp.conj, lambda g, z: (g if fault else jnp.conj(g),), z)


@planted(
    refops.sum,
    "The row is read as interleaved floats, but its length is still counted in complex numbers.",
    dtype="complex64",
    params={"axis": -1},
)
def complex_sum_reads_half(z, *, fault):
    floats = torch.stack([z.real, z.imag], -1).flatten(-2)
    floats = floats[:, : z.shape[-1] * (1 if fault else 2)]
    return torch.complex(floats[:, 0::2].sum(-1), floats[:, 1::2].sum(-1))
