"""Liger's kernels."""

from types import SimpleNamespace

import torch

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, TOKENS, VOCABULARY, WIDTH, labels, placed, randn


def liger_rms_norm(verify):
    from liger_kernel.transformers.functional import liger_rms_norm

    return verify(liger_rms_norm, references.rms_norm, randn(*HIDDEN), randn(WIDTH), 1e-6)


def liger_rms_norm_module(verify):
    from liger_kernel.transformers.rms_norm import LigerRMSNorm

    return verify(placed(LigerRMSNorm(WIDTH)), placed(references.RMSNorm(WIDTH)), randn(*HIDDEN))


def liger_add_rms_norm(verify):
    from liger_kernel.transformers.functional import liger_fused_add_rms_norm

    x, residual, weight = randn(*HIDDEN), randn(*HIDDEN), randn(WIDTH)
    return verify(liger_fused_add_rms_norm, references.add_rms_norm, x, residual, weight, 1e-6)


def liger_layer_norm(verify):
    from liger_kernel.transformers.functional import liger_layer_norm

    return verify(liger_layer_norm, references.layer_norm, randn(*HIDDEN), randn(WIDTH), randn(WIDTH), 1e-5)


def liger_group_norm(verify):
    from liger_kernel.transformers.functional import liger_group_norm

    x, weight, bias = (randn(*shape, dtype=torch.float32) for shape in [(2, 16, 64), (16,), (16,)])
    kernel = lambda x, weight, bias, groups, eps: liger_group_norm(x, weight, bias, x.shape[1], groups, eps)
    return verify(kernel, references.group_norm, x, weight, bias, 4, 1e-5)


def liger_dyt(verify):
    from liger_kernel.transformers.functional import liger_dyt

    return verify(liger_dyt, references.dyt, randn(*HIDDEN), randn(1), randn(WIDTH), randn(WIDTH))


def liger_swiglu(verify):
    from liger_kernel.transformers.functional import liger_swiglu

    return verify(liger_swiglu, references.swiglu, randn(*HIDDEN), randn(*HIDDEN))


def liger_geglu(verify):
    from liger_kernel.transformers.functional import liger_geglu

    return verify(liger_geglu, references.geglu, randn(*HIDDEN), randn(*HIDDEN))


def liger_swiglu_module(verify):
    from liger_kernel.transformers.swiglu import LigerSwiGLUMLP

    config = SimpleNamespace(hidden_size=WIDTH, intermediate_size=2 * WIDTH, hidden_act="silu")
    return verify(placed(LigerSwiGLUMLP(config)), placed(references.SwiGLUMLP(WIDTH, 2 * WIDTH)), randn(*HIDDEN))


def liger_rope(verify):
    from liger_kernel.transformers.functional import liger_rope

    q, k, angles = randn(2, 8, 48, 64), randn(2, 4, 48, 64), randn(1, 48, 32, grad=False).repeat(1, 1, 2)
    return verify(liger_rope, references.rope, q, k, angles.cos(), angles.sin())


def liger_softmax(verify):
    from liger_kernel.transformers.functional import liger_softmax

    return verify(liger_softmax, references.softmax, randn(*HIDDEN))


def liger_sparsemax(verify):
    from liger_kernel.transformers.functional import liger_sparsemax

    return verify(liger_sparsemax, references.sparsemax, randn(*HIDDEN, dtype=torch.float32))


def liger_cross_entropy(verify):
    from liger_kernel.transformers.functional import liger_cross_entropy

    return verify(liger_cross_entropy, references.cross_entropy, randn(TOKENS, VOCABULARY), labels())


def liger_linear_cross_entropy(verify):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    x, weight = randn(TOKENS, WIDTH), randn(VOCABULARY, WIDTH, std=WIDTH**-0.5)
    return verify(liger_fused_linear_cross_entropy, references.linear_cross_entropy, x, weight, labels())


def liger_kl_div(verify):
    from liger_kernel.transformers.functional import liger_kl_div

    student, teacher = (randn(TOKENS, VOCABULARY, grad=False) for _ in range(2))
    kernel = lambda log_p, targets: liger_kl_div(log_p, targets, reduction="batchmean")
    return verify(kernel, references.kl_div, student.log_softmax(-1).requires_grad_(), teacher.softmax(-1))
