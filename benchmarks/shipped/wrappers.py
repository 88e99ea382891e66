"""Each function imports one library's kernel, and returns it as a function of arrays only."""

import math

import jax
import jax.numpy as jnp

GROUPS = 4  # of a group norm
GATE_SCALE = 1 / 16  # as in GLA: without it, a state is forgotten within a few steps
LOG_DECAY = -1 / 32  # of each step, where there is no gate


def _sparing_cotangent(result):
    """`result`, whose backward pass may now overwrite its cotangent, since it gets a copy."""
    if result.requires_grad:
        result.register_hook(lambda cotangent: cotangent.clone())
    return result


def liger_rms_norm():
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    return lambda x, weight: _sparing_cotangent(LigerRMSNormFunction.apply(x, weight, 1e-6))


def liger_layer_norm():
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction

    return lambda x, weight, bias: LigerLayerNormFunction.apply(x, weight, bias, 1e-5)


def liger_group_norm():
    from liger_kernel.ops.group_norm import LigerGroupNormFunction

    return lambda x, weight, bias: LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], GROUPS, 1e-5)


def liger_swiglu():
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return lambda gate, up: LigerSiLUMulFunction.apply(gate.clone(), up.clone())


def liger_geglu():
    from liger_kernel.ops.geglu import LigerGELUMulFunction

    return lambda gate, up: LigerGELUMulFunction.apply(gate.clone(), up.clone())


def liger_softmax():
    from liger_kernel.ops.softmax import LigerSoftmaxFunction

    return lambda x: LigerSoftmaxFunction.apply(x)


def liger_cross_entropy(reduction):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction

    def kernel(logits, labels):
        return LigerCrossEntropyFunction.apply(logits.clone(), labels, None, -100, 0.0, 0.0, reduction)[0]

    return kernel


def liger_kl_div():
    from liger_kernel.ops.kl_div import LigerKLDivLossFunction

    return lambda log_p, targets: LigerKLDivLossFunction.apply(log_p, targets, "batchmean").to(log_p.dtype)


def liger_linear_cross_entropy():
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    # The kernel writes at each label unchecked, so labels wrap around when the vocabulary is made smaller.
    def kernel(x, weight, labels):
        return LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels % len(weight))[0].to(x.dtype)

    return kernel


def fla_rms_norm():
    from fla.modules.norm.layernorm import rms_norm

    return lambda x, weight: rms_norm(x, weight, None, eps=1e-6)


def fla_layer_norm():
    from fla.modules.norm.layernorm import layer_norm

    return lambda x, weight, bias: layer_norm(x, weight, bias, eps=1e-5)


def fla_swiglu():
    from fla.modules.activations import swiglu

    return lambda gate, up: swiglu(gate, up)


def fla_l2norm():
    from fla.modules.norm.l2norm import l2norm

    return lambda x: l2norm(x, eps=1e-6)


def fla_cross_entropy():
    from fla.modules.fused_cross_entropy import cross_entropy_loss

    return lambda logits, labels: cross_entropy_loss(logits, labels)[0].to(logits.dtype)


def _log_decay(gate):
    from torch.nn.functional import logsigmoid

    return logsigmoid(gate.float()) * GATE_SCALE


def fla_chunk_gla():
    from fla.ops.gla import chunk_gla

    return lambda q, k, v, gate: chunk_gla(q, k, v, _log_decay(gate))[0]


def fla_chunk_simple_gla():
    """With a fixed decay: on Hopper, fla refuses the backward pass of the gated form before Triton 3.7.1."""
    import torch
    from fla.ops.simple_gla import chunk_simple_gla

    return lambda q, k, v: chunk_simple_gla(q, k, v, g_gamma=torch.full(q.shape[2:3], LOG_DECAY, device=q.device))[0]


def fla_recurrent_simple_gla():
    from fla.ops.simple_gla import fused_recurrent_simple_gla

    return lambda q, k, v, gate: fused_recurrent_simple_gla(q, k, v, _log_decay(gate))[0]


def torch_attention(backend, causal):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    def kernel(q, k, v):
        with sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION")):
            return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=backend != "efficient")

    return kernel


def _interpret():
    return jax.default_backend() == "cpu"


def pallas_mha(causal):
    """On [batch, time, heads, dim]."""
    from jax.experimental.pallas.ops.gpu.attention import mha

    return lambda q, k, v: mha(q, k, v, None, sm_scale=q.shape[-1] ** -0.5, causal=causal, interpret=_interpret())


def pallas_mha_heads_first():
    mha = pallas_mha(causal=False)
    return lambda q, k, v: mha(q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2)).swapaxes(1, 2)


def _on_three_axes(norm, x, weight, bias):
    rows = x.reshape(1, math.prod(x.shape[:-1]), x.shape[-1])
    return norm(rows, weight, bias, eps=1e-5, interpret=_interpret()).reshape(x.shape)


def pallas_rms_norm():
    from jax.experimental.pallas.ops.gpu.rms_norm import rms_norm

    return lambda x, weight: _on_three_axes(rms_norm, x, weight, jnp.zeros_like(weight))


def pallas_layer_norm():
    from jax.experimental.pallas.ops.gpu.layer_norm import layer_norm

    return lambda x, weight, bias: _on_three_axes(layer_norm, x, weight, bias)


def pallas_softmax():
    from jax.experimental.pallas.ops.gpu.softmax import softmax

    return lambda x: softmax(x, interpret=_interpret())
