"""FastVideo's Triton kernels (fastvideo==0.2.1, with the fastvideo_kernel that it ships)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def fastvideo_block_sparse_attention(verify):
    from fastvideo_kernel.triton_kernels.sla_triton import _attention

    def block_map(chosen):
        return chosen.new_zeros(*chosen.shape[:3], chosen.shape[2], dtype=torch.int8).scatter(-1, chosen, 1)

    kernel = lambda q, k, v, chosen: _attention.apply(q, k, v, block_map(chosen), chosen, chosen.shape[-1], 64, 64)

    def reference(q, k, v, chosen):
        blocks = torch.arange(q.shape[2], device=q.device) // 64
        visible = block_map(chosen).bool()[:, :, blocks][..., blocks]
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        return (scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)

    chosen = torch.rand(2, 4, 4, 4, device=DEVICE).topk(2).indices
    return verify(kernel, reference, *(randn(2, 4, 256, 64) for _ in range(3)), chosen)


def fastvideo_block_mean(verify):
    from fastvideo_kernel.triton_kernels.fused_compress_topk import fused_block_mean

    def reference(x, sizes, block):
        return (x.float().unflatten(2, (-1, block)).sum(3) / sizes[:, None]).to(x.dtype)

    sizes = torch.tensor([64, 48, 64, 16], dtype=torch.int32, device=DEVICE)
    padding = (torch.arange(64, device=DEVICE) >= sizes[:, None]).view(256, 1)
    x = randn(2, 4, 256, 64, grad=False).masked_fill(padding, 0).requires_grad_()
    return verify(fused_block_mean, reference, x, sizes, 64)


def fastvideo_topk_mask(verify):
    from fastvideo_kernel.triton_kernels.fused_compress_topk import fused_topk_mask

    def reference(scores, k):
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., :k]
        return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)

    return verify(fused_topk_mask, reference, randn(1, 4, 48, 48, grad=False), 8)


def fastvideo_norm_and_rope(verify):
    from fastvideo.models.dits.minimax_h3_fusions.qknorm_rope import fused_qknorm_rope

    def reference(x, weight, cos, sin, eps):
        normed = F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
        turning, rest = normed[..., : cos.shape[1]], normed[..., cos.shape[1] :]
        first, second = turning.chunk(2, -1)
        turned = turning * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned, rest], -1).to(x.dtype)

    frequencies = 10000 ** -(torch.arange(48, device=DEVICE) / 48)
    angles = torch.outer(torch.arange(40, device=DEVICE), frequencies).repeat(1, 2)
    x, weight = randn(2, 40, 4, 128, grad=False), randn(128, grad=False)
    return verify(fused_qknorm_rope, reference, x, weight, angles.cos().bfloat16(), angles.sin().bfloat16(), 1e-6)


def fastvideo_gated_modulation(verify):
    from fastvideo.models.dits.minimax_h3_fusions.modulation import fused_residual_gate_rmsnorm_modulate

    def reference(residual, branch, gate, weight, scale, shift, rows, eps):
        hidden = residual.float() + gate[rows].float() * branch.float()
        normed = F.rms_norm(hidden, hidden.shape[-1:], weight.float(), eps)
        return hidden.to(residual.dtype), (normed * (1 + scale[rows].float()) + shift[rows]).to(residual.dtype)

    residual, branch = (randn(2, 48, 768, grad=False) for _ in range(2))
    gate, scale, shift = (randn(6, 768, std=0.5, grad=False) for _ in range(3))
    examples = (
        residual,
        branch,
        gate,
        randn(768, grad=False),
        scale,
        shift,
        torch.randint(6, (48,), device=DEVICE),
        1e-6,
    )
    return verify(fused_residual_gate_rmsnorm_modulate, reference, *examples)
