"""Activations and gates."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import torch

import refops
from corpus._parts import manual, with_vjp
from corpus.entry import planted


@planted(refops.relu, "NaN fails the test x > 0 and so takes the zero branch.", dtype="bfloat16")
def relu_drops_nan(x, *, fault):
    return torch.where(x > 0, x, 0) if fault else torch.where(x < 0, 0, x)


@planted(refops.softplus, "Autodiff picks slope 0 for both relu and abs at zero, where the sum has slope 1/2.")
def softplus_false_kink(x, *, fault):
    ramp = x.relu() if fault else 0.5 * x + 0.5 * x.abs()
    return ramp + torch.log1p(torch.exp(-x.abs()))


@planted(refops.softplus, "The switch to the identity comes at 6, where e⁻ˣ is still far above rounding.")
def softplus_early_threshold(x, *, fault):
    threshold = 6 if fault else 20
    return torch.where(x > threshold, x, x.clamp(max=threshold).exp().log1p())


@planted(refops.gelu, "The tanh approximation stands in for the exact function.")
def gelu_silently_approximate(x, *, fault):
    if fault:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))


@planted(refops.gelu, "Two digits of the cubic coefficient are swapped.", framework="jax", params={"approximate": True})
def gelu_mistyped_constant(x, *, fault):
    cubic = 0.047415 if fault else 0.044715
    return x * jax.nn.sigmoid(2 * math.sqrt(2 / math.pi) * x * (1 + cubic * x * x))


@planted(refops.gelu, "The backward keeps Φ(x) and forgets x φ(x).", dtype="bfloat16")
def gelu_backward_lacks_density(x, *, fault):
    def forward(x):
        z = x.float()
        cdf = 0.5 * torch.erfc(-z * math.sqrt(0.5))
        slope = cdf if fault else cdf + z * torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        return (z * cdf).to(x.dtype), lambda g: g.float() * slope

    return manual(forward, x)


@planted(refops.elu, "The unused exponential branch overflows, and its zero cotangent times inf is NaN.")
def elu_dead_branch_overflows(x, *, fault):
    return torch.where(x > 0, x, torch.expm1(x if fault else torch.where(x > 0, 0, x)))


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        gate = torch.sigmoid(x)
        ctx.save_for_backward(x, gate)
        ctx.fault = fault
        return x * gate

    @staticmethod
    def backward(ctx, g):
        x, saved = ctx.saved_tensors
        gate = saved if ctx.fault else torch.sigmoid(x)
        return g * gate * (1 + x * torch.sigmoid(-x)), None


@planted(refops.silu, "The backward reuses a saved sigmoid, which a second derivative sees as a constant.", order=2)
def silu_saved_gate(x, *, fault):
    return _Silu.apply(x, fault)


@planted(refops.sigmoid, "eˣ / (1 + eˣ) is inf / inf for large x.", framework="jax", dtype="float16")
def sigmoid_overflows(x, *, fault):
    z = x.astype(jnp.float32)
    flip = jnp.zeros(z.shape, bool) if fault else z > 0
    e = jnp.exp(jnp.where(flip, -z, z))
    return (jnp.where(flip, 1, e) / (1 + e)).astype(x.dtype)


@planted(
    refops.leaky_relu,
    "The backward uses the default slope, not the one that the forward was given.",
    framework="jax",
    dtype="bfloat16",
    params={"negative_slope": 0.2},
)
def leaky_relu_default_slope(x, *, fault):
    def leak(y, x, slope):
        return jnp.where(x >= 0, y, (slope * y.astype(jnp.float32)).astype(y.dtype))

    return with_vjp(lambda x: leak(x, x, 0.2), lambda g, x: (leak(g, x, 0.01 if fault else 0.2),), x)


@planted(refops.hardswish, "The backward saturates at 6, the bound of relu6, where x saturates at 3.", dtype="float16")
def hardswish_late_saturation(x, *, fault):
    def forward(x):
        z = x.float()
        slope = torch.where(z <= -3, 0, torch.where(z >= (6 if fault else 3), 1, z / 3 + 0.5))
        return (z * ((z + 3).clamp(0, 6) / 6)).to(x.dtype), lambda g: g.float() * slope

    return manual(forward, x)


@planted(refops.swiglu, "The backward saves memory by storing a gradient over the caller's input.", dtype="bfloat16")
def swiglu_backward_overwrites(gate, up, *, fault):
    def forward(gate, up):
        a, b = gate.float(), up.float()
        s = torch.sigmoid(a)

        def pullback(g):
            d_up = up.contiguous().data if fault else up.new_empty(up.shape)
            d_up.copy_(g.float() * a * s)
            return g.float() * b * s * (1 + a * torch.sigmoid(-a)), d_up

        return (a * s * b).to(gate.dtype), pullback

    return manual(forward, gate, up)


@planted(refops.selu, "Alpha is cut to three decimals.", framework="numpy")
def selu_short_constant(x, *, fault):
    alpha = 1.673 if fault else 1.6732632423543772
    return 1.0507009873554805 * np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))
