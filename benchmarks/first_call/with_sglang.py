"""SGLang's Triton kernels (sglang==0.5.5)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def sglang_decode_attention(verify):
    from sglang.srt.layers.attention.triton_ops.decode_attention import decode_attention_fwd

    def kernel(q, keys, values, starts, slots, scale):
        batch, heads, _ = q.shape
        out = q.new_zeros(batch, heads, values.shape[-1])
        partial = torch.empty(batch, heads, 8, values.shape[-1], device=q.device)
        lse = torch.empty(batch, heads, 8, device=q.device)
        splits = torch.full((batch,), 4, dtype=torch.int32, device=q.device)
        decode_attention_fwd(q, keys, values, out, starts, slots, partial, lse, splits, 8, scale)
        return out

    def reference(q, keys, values, starts, slots, scale):
        group, outs = q.shape[1] // keys.shape[1], []
        for n, query in enumerate(q.float()):
            own = slots[starts[n] : starts[n + 1]]
            k, v = (pool[own].repeat_interleave(group, 1).float() for pool in (keys, values))
            weights = (scale * torch.einsum("hd,shd->hs", query, k)).softmax(-1)
            outs.append(torch.einsum("hs,shd->hd", weights, v))
        return torch.stack(outs).to(q.dtype)

    keys, values = (randn(512, 4, 64, grad=False) for _ in range(2))
    starts = torch.tensor([0, 100, 356, 361, 500], dtype=torch.int32, device=DEVICE)
    slots = torch.randperm(512, device=DEVICE)[:500]
    return verify(kernel, reference, randn(4, 16, 64, grad=False), keys, values, starts, slots, 0.125)


def sglang_softcap(verify):
    from sglang.srt.layers.elementwise import fused_softcap

    reference = lambda logits, cap: cap * (logits.float() / cap).tanh()
    return verify(fused_softcap, reference, randn(16, 4096, std=10.0, grad=False), 30.0)


def sglang_dual_residual_rms_norm(verify):
    from sglang.srt.layers.elementwise import fused_dual_residual_rmsnorm

    def reference(x, residual, first, second, eps):
        norm = lambda x, weight: F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)
        middle = residual + norm(x, first)
        return norm(middle, second), middle

    x, residual = (randn(64, 2048, grad=False) for _ in range(2))
    first, second = (randn(2048, grad=False) for _ in range(2))
    return verify(fused_dual_residual_rmsnorm, reference, x, residual, first, second, 1e-5)


def sglang_moe_router(verify):
    from sglang.srt.layers.moe.router import fused_moe_router_cudacore

    def reference(x, weight, top_k, cap):
        logits = cap * (x.float() @ weight.float().T / cap).tanh()
        shares, experts = logits.softmax(-1).topk(top_k)
        return shares, experts.int()

    x, weight = randn(64, 1024, grad=False), randn(8, 1024, std=0.02, grad=False)
    return verify(fused_moe_router_cudacore, reference, x, weight, 2, 30.0)
