"""DeepSpeed's Triton ops (deepspeed==0.20.4)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def deepspeed_rms_norm(verify):
    from deepspeed.ops.triton_ops.fused_rms_norm import fused_rms_norm

    def reference(x, weight, eps):
        wide = x.float()
        return weight * (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)

    return verify(fused_rms_norm, reference, randn(2, 128, 1024), randn(1024), 1e-6)


def deepspeed_cross_entropy(verify):
    from deepspeed.ops.triton_ops.chunked_cross_entropy import chunked_cross_entropy

    reference = lambda logits, targets: F.cross_entropy(logits.float(), targets)
    targets = torch.randint(32000, (64,), device=DEVICE)
    targets[:8] = -100
    return verify(chunked_cross_entropy, reference, randn(64, 32000), targets)


def deepspeed_grouped_matmul(verify):
    from deepspeed.ops.triton_ops import group_gemm_triton

    def reference(x, weights, ends):
        groups = x.tensor_split(ends[:-1].tolist())
        return torch.cat([rows @ weight for rows, weight in zip(groups, weights, strict=True)])

    ends = torch.tensor([70, 128, 300, 384], dtype=torch.int32, device=DEVICE)
    return verify(group_gemm_triton, reference, randn(384, 256), randn(4, 256, 512, std=0.05), ends)


def deepspeed_rope(verify):
    from deepspeed.ops.triton_ops.fused_rotary_pos_emb import fused_apply_rotary_pos_emb

    def reference(q, k, cos, sin):
        def rotate(x):
            low, high = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]

        return rotate(q), rotate(k)

    q, k = randn(2, 8, 128, 64), randn(2, 2, 128, 64)
    frequencies = 10000 ** -(torch.arange(32, device=DEVICE) / 32)
    angles = torch.outer(torch.arange(128, device=DEVICE), frequencies).repeat(2, 1, 2)
    return verify(fused_apply_rotary_pos_emb, reference, q, k, angles.cos().to(q.dtype), angles.sin().to(q.dtype))


def deepspeed_weighted_swiglu(verify):
    from deepspeed.ops.triton_ops.swiglu_triton import swiglu_weighted

    def reference(gate, up, weights):
        return (weights[:, None] * up.float() * F.silu(gate.float())).to(gate.dtype)

    weights = torch.rand(256, device=DEVICE, requires_grad=True)
    return verify(swiglu_weighted, reference, randn(256, 768), randn(256, 768), weights)


def deepspeed_softmax(verify):
    from deepspeed.ops.transformer.inference.triton.softmax import softmax

    return verify(softmax, lambda x: x.softmax(-1), randn(2, 4, 128, 128, dtype=torch.float16, grad=False))


def deepspeed_residual_layer_norm(verify):
    from deepspeed.ops.transformer.inference.triton.layer_norm import layer_norm_residual

    def reference(x, x_bias, residual, weight, bias, eps):
        total = x.float() + x_bias.float() + residual.float()
        return F.layer_norm(total, x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)

    x, residual = (randn(2, 128, 768, dtype=torch.float16, grad=False) for _ in range(2))
    x_bias, weight, bias = (randn(768, dtype=torch.float16, grad=False) for _ in range(3))
    return verify(layer_norm_residual, reference, x, x_bias, residual, weight, bias, 1e-5)
