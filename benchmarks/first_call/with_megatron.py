"""Megatron-Core's Triton kernels (megatron-core==0.21.0)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def megatron_mla_rope(verify):
    from megatron.core.fusions.fused_mla_yarn_rope_apply import fused_mla_rope_out_of_place

    def reference(q, cos, sin, plain_width, rotary_width):
        plain, rotary = q.split([plain_width, rotary_width], -1)
        even, odd = rotary[..., ::2].float(), rotary[..., 1::2].float()
        rotated = torch.cat([even, odd], -1) * cos[: len(q)] + torch.cat([-odd, even], -1) * sin[: len(q)]
        return torch.cat([plain, rotated.to(q.dtype)], -1)

    q = randn(64, 2, 16, 192)  # time, batch, heads, dim
    frequencies = 10000 ** -(torch.arange(32, device=DEVICE) / 32)
    angles = torch.outer(torch.arange(64, device=DEVICE), frequencies.repeat(2))[:, None, None]
    cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
    return verify(fused_mla_rope_out_of_place, reference, q, cos, sin, 128, 64)


def megatron_gated_norm(verify):
    from megatron.core.fusions.fused_gated_norm import fused_gated_norm

    def reference(x, gate, weight, eps):
        return (F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps) * F.silu(gate.float())).to(x.dtype)

    return verify(fused_gated_norm, reference, randn(2, 64, 4, 128), randn(2, 64, 4, 128), randn(128), 1e-6)


def megatron_sigmoid_routing(verify):
    from megatron.core.inference.moe.sigmoid_topk import sigmoid_topk_routing

    def kernel(logits, bias, k):
        weights, experts = sigmoid_topk_routing(logits, bias, k)
        return torch.zeros_like(logits).scatter(1, experts, weights)  # the experts come in no promised order

    def reference(logits, bias, k):
        scores = logits.sigmoid()
        chosen = scores * torch.zeros_like(scores).scatter(1, (scores + bias).topk(k).indices, 1.0)
        return chosen / chosen.sum(1, keepdim=True)

    logits, bias = randn(128, 64, dtype=torch.float32, grad=False), randn(64, std=0.1, dtype=torch.float32, grad=False)
    return verify(kernel, reference, logits, bias, 4)


def megatron_indices_to_multihot(verify):
    from megatron.core.fusions.fused_indices_converter import fused_indices_to_multihot

    def reference(experts, weights, expert_count):
        hits = experts[..., None] == torch.arange(expert_count, device=experts.device)
        return hits.any(1), (hits * weights[..., None]).sum(1)

    weights, experts = randn(128, 16, dtype=torch.float32, grad=False).softmax(-1).topk(4)
    return verify(fused_indices_to_multihot, reference, experts, weights.requires_grad_(), 16)
