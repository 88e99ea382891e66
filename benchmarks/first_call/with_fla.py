"""The kernels of fla, the library of linear attention."""

import torch.nn.functional as F

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, TOKENS, VOCABULARY, WIDTH, labels, randn

SEQUENCE = (2, 64, 4, 32)  # batch, time, heads, dim
GATE_SCALE = 1 / 16  # as in GLA: without it, a state is forgotten within a few steps


def fla_rms_norm(verify):
    from fla.modules.norm.layernorm import rms_norm

    kernel = lambda x, weight, eps: rms_norm(x, weight, None, eps=eps)
    return verify(kernel, references.rms_norm, randn(*HIDDEN), randn(WIDTH), 1e-6)


def fla_gated_rms_norm(verify):
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    kernel = lambda x, gate, weight, eps: rms_norm_gated(x, gate, weight, None, eps=eps)
    return verify(kernel, references.gated_rms_norm, randn(*HIDDEN), randn(*HIDDEN), randn(WIDTH), 1e-6)


def fla_l2norm(verify):
    from fla.modules.norm.l2norm import l2norm

    return verify(l2norm, references.l2norm, randn(*HIDDEN), 1e-6)


def fla_swiglu(verify):
    from fla.modules.activations import swiglu

    return verify(swiglu, references.swiglu, randn(*HIDDEN), randn(*HIDDEN))


def fla_cross_entropy(verify):
    from fla.modules.fused_cross_entropy import cross_entropy_loss

    kernel = lambda logits, labels: cross_entropy_loss(logits, labels)[0]
    return verify(kernel, references.token_cross_entropy, randn(TOKENS, VOCABULARY), labels())


def fla_recurrent_gla(verify):
    from fla.ops.gla import fused_recurrent_gla

    q, k, v = (randn(*SEQUENCE) for _ in range(3))
    g = (GATE_SCALE * F.logsigmoid(randn(*SEQUENCE, grad=False))).requires_grad_()
    return verify(lambda q, k, v, g: fused_recurrent_gla(q, k, v, g)[0], references.gla, q, k, v, g)


def fla_chunk_gla(verify):
    from fla.ops.gla import chunk_gla

    q, k, v = (randn(*SEQUENCE) for _ in range(3))
    g = (GATE_SCALE * F.logsigmoid(randn(*SEQUENCE, grad=False))).requires_grad_()
    return verify(lambda q, k, v, g: chunk_gla(q, k, v, g)[0], references.gla, q, k, v, g)
