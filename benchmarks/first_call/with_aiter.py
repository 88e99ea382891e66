"""AITER's Triton kernels (github.com/ROCm/aiter at e4048607a535ace3a2b51ded31b1c8c2d45c0879)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def aiter_layer_norm(verify):
    from aiter.ops.triton.normalization.norm import layer_norm

    reference = lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return verify(layer_norm, reference, randn(128, 1024), randn(1024), randn(1024), 1e-5)


def aiter_rms_norm(verify):
    from aiter.ops.triton.normalization.rmsnorm import rms_norm

    reference = lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps)
    return verify(rms_norm, reference, randn(256, 768), randn(768), 1e-6)


def aiter_topk(verify):
    from aiter.ops.triton.topk import topk

    reference = lambda scores, k: tuple(scores.topk(k))
    return verify(topk, reference, randn(128, 64, dtype=torch.float32, grad=False), 4)


def aiter_quantize_int8_tokens(verify):
    from aiter.ops.triton.quant.quant import dynamic_per_token_quant_fp8_i8

    def kernel(x):
        codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
        return dynamic_per_token_quant_fp8_i8(codes, x, scales)

    def reference(x):
        scales = x.float().abs().amax(1) / 127
        return (x.float() / scales[:, None]).to(torch.int8), scales  # truncated, as in the library's tests

    return verify(kernel, reference, randn(128, 1024, grad=False))
