"""PyTorch's own fused and compiled kernels."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, TOKENS, VOCABULARY, WIDTH, labels, placed, randn

HEADS = (2, 4, 128, 64)  # batch, heads, time, dim
SLOPE = 1 / 16  # what a score loses for each step between its query and its key
ADAMW = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1}


def torch_fused_adamw(verify):
    p, g, m, v = (randn(64, WIDTH, dtype=torch.float32, grad=False) for _ in range(4))
    kernel = lambda p, g, m, v, step, **settings: torch._fused_adamw_(
        [p], [g], [m], [v], [], [torch.tensor(step, device=p.device)], amsgrad=False, maximize=False, **settings
    )
    return verify(kernel, references.adamw_, p, g, m, v.square(), 10.0, kwargs=ADAMW)


def torch_flex_attention(verify):
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (randn(*HEADS) for _ in range(3))
    kernel = partial(torch.compile(flex_attention), score_mod=lambda score, b, h, i, j: score - SLOPE * (i - j).abs())
    return verify(kernel, partial(references.attention, slope=SLOPE), q, k, v)


def torch_flash_attention(verify):
    q, k, v = (randn(*HEADS) for _ in range(3))
    kernel = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(F.scaled_dot_product_attention)
    return verify(kernel, references.attention, q, k, v, kwargs={"is_causal": True})


def torch_efficient_attention(verify):
    q, k, v = (randn(*HEADS) for _ in range(3))
    kernel = sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)(F.scaled_dot_product_attention)
    return verify(kernel, references.attention, q, k, v)


def torch_cudnn_attention(verify):
    q, k, v = (randn(*HEADS) for _ in range(3))
    kernel = sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(F.scaled_dot_product_attention)
    return verify(kernel, references.attention, q, k, v, kwargs={"is_causal": True})


def torch_rms_norm(verify):
    kernel = lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps)
    return verify(kernel, references.rms_norm, randn(*HIDDEN), randn(WIDTH), 1e-6)


def torch_cross_entropy(verify):
    return verify(F.cross_entropy, references.cross_entropy, randn(TOKENS, VOCABULARY), labels())


def torch_compiled_mlp(verify):
    mlp = placed(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 512), nn.GELU(), nn.Linear(512, WIDTH)))
    return verify(torch.compile(mlp), mlp, randn(*HIDDEN))


def torch_cudnn_conv(verify):
    kernel, reference = (placed(conv(16, 32, 3, padding=1)) for conv in (nn.Conv2d, references.Conv2d))
    return verify(kernel, reference, randn(4, 16, 24, 24))
