"""VeOmni's Triton kernels (github.com/ByteDance-Seed/VeOmni at d9774494f5d8042321386c65c9406e732a271501)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def veomni_grouped_matmul(verify):
    from veomni.ops.kernels.moe._kernels.kernel.group_gemm import group_gemm_same_nk

    kernel = lambda x, weights, ends: group_gemm_same_nk(x, weights, ends, len(x), transpose_b=True)

    def reference(x, weights, ends):
        return torch.cat(
            [rows @ weight.T for rows, weight in zip(x.tensor_split(ends[:-1].tolist()), weights, strict=True)]
        )

    ends = torch.tensor([40, 100, 6, 110], device=DEVICE).cumsum(0)
    return verify(kernel, reference, randn(256, 256, grad=False), randn(4, 384, 256, std=0.05, grad=False), ends)


def veomni_load_balancing_loss(verify):
    from veomni.ops.kernels.load_balancing_loss.triton import load_balancing_loss_triton

    kernel = lambda logits, mask, k: load_balancing_loss_triton(logits.unbind(), logits.shape[-1], k, mask)

    def reference(logits, mask, k):
        shares = logits.float().softmax(-1)
        chosen = torch.zeros_like(shares).scatter(-1, shares.topk(k).indices, 1)
        weights = mask.reshape(-1, 1) / (len(logits) * mask.sum())
        return logits.shape[-1] * ((chosen * weights).sum((0, 1)) * (shares * weights).sum((0, 1))).sum()

    mask = (torch.arange(64, device=DEVICE) < torch.tensor([[64], [50]], device=DEVICE)).long()
    return verify(kernel, reference, randn(2, 128, 16, dtype=torch.float32), mask, 2)  # layers, tokens, experts


def veomni_rotary(verify):
    from veomni.ops.kernels.rotary.triton_wan import apply_rotary_emb

    kernel = lambda x, cos, sin: apply_rotary_emb(x, cos=cos, sin=sin, head_dim=2 * cos.shape[1])

    def reference(x, cos, sin):
        even, odd = x.float().unflatten(-1, (-1, cos.shape[1], 2)).unbind(-1)
        cos, sin = cos[:, None], sin[:, None]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(2).to(x.dtype)

    angles = torch.outer(torch.arange(48, device=DEVICE), 10000 ** -(torch.arange(64, device=DEVICE) / 64))
    return verify(kernel, reference, randn(2, 48, 512), angles.cos(), angles.sin())


def veomni_rms_norm(verify):
    from veomni.ops.kernels.rms_norm.triton_batch_invariant import batch_invariant_rms_norm

    reference = lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6)
    return verify(batch_invariant_rms_norm, reference, randn(2, 32, 1536), randn(1536))
