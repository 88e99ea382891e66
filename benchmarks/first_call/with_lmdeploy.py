"""LMDeploy's Triton kernels (lmdeploy==0.18.0)."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def lmdeploy_silu_and_mul(verify):
    from lmdeploy.pytorch.kernels.cuda.activation import silu_and_mul

    def reference(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    return verify(silu_and_mul, reference, randn(128, 2 * 1408, dtype=torch.float16, grad=False))


def lmdeploy_interleaved_rope(verify):
    from lmdeploy.pytorch.kernels.cuda.apply_rotary_pos_emb import apply_rotary_pos_emb

    def reference(q, k, cos, sin):
        def rotate(x):
            even, odd, c, s = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
            return torch.stack([even * c - odd * s, odd * c + even * s], -1).flatten(-2)

        return rotate(q), rotate(k)

    kernel = lambda q, k, cos, sin: apply_rotary_pos_emb(q, k, cos, sin, complex_mode=True)
    q, k = randn(100, 8, 128, grad=False), randn(100, 2, 128, grad=False)
    angles = torch.outer(torch.arange(100, device=DEVICE), 10000 ** -(torch.arange(64, device=DEVICE) / 64))
    return verify(kernel, reference, q, k, angles.cos().to(q.dtype), angles.sin().to(q.dtype))


def lmdeploy_varlen_attention(verify):
    from lmdeploy.pytorch.kernels.cuda.flashattention import flash_attn_varlen_func

    def kernel(q, k, v, starts):
        return flash_attn_varlen_func(q, k, v, starts, starts, causal=True, kv_layout="shd")

    def reference(q, k, v, starts):
        outs = []
        for start, end in pairwise(starts.tolist()):
            heads = (x[start:end].transpose(0, 1).float() for x in (q, k, v))
            outs.append(F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(0, 1))
        return torch.cat(outs).to(q.dtype)

    q, k, v = (randn(320, heads, 64, dtype=torch.float16, grad=False) for heads in (8, 2, 2))
    return verify(kernel, reference, q, k, v, torch.tensor([0, 30, 230, 320], dtype=torch.int32, device=DEVICE))


def lmdeploy_quantise_int8(verify):
    from lmdeploy.pytorch.kernels.cuda.w8a8_triton_kernels import per_token_quant_int8

    def reference(x, eps):
        scale = x.float().abs().amax(-1, keepdim=True).clamp(min=eps) / 127
        return (x.float() / scale).round().to(torch.int8), scale

    return verify(per_token_quant_int8, reference, randn(64, 1024, dtype=torch.float16, grad=False), 1e-7)
