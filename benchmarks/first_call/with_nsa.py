"""Native sparse attention's Triton kernels.

They are github.com/XunhaoLai/native-sparse-attention-triton at 9bea856c911ebf263be88d797fb28458f82f1d94.
"""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def packed():
    return torch.tensor([0, 130, 320], dtype=torch.int32, device=DEVICE)


def windows(x, offsets, size, stride):
    """The whole windows of each sequence, as (window, head, dim, position in the window)."""
    parts = x.float().split(offsets.diff().tolist())
    return torch.cat([part.unfold(0, size, stride) for part in parts if len(part) >= size])


def nsa_topk_attention(verify):
    from native_sparse_attention.ops.triton.topk_sparse_attention import topk_sparse_attention

    def reference(q, k, v, chosen, block, offsets):
        steps = torch.arange(len(q), device=q.device)
        starts = offsets[torch.bucketize(steps, offsets, right=True) - 1]
        selected = (chosen[..., None] == (steps - starts) // block).any(2)
        visible = selected & (starts[:, None] == starts) & (steps[:, None] >= steps)
        group = q.shape[1] // k.shape[1]
        k, v = (x.float().repeat_interleave(group, 1) for x in (k, v))
        scores = torch.einsum("thd,shd->hts", q.float(), k) * q.shape[-1] ** -0.5
        weights = scores.masked_fill(~visible.repeat_interleave(group, 0), -torch.inf).softmax(-1)
        return torch.einsum("hts,shd->thd", weights, v).to(q.dtype)

    # Each query reads the first block and one more, which is -1 where it would lie in the future.
    own = torch.cat([torch.arange(length, device=DEVICE) for length in packed().diff().tolist()]) // 64
    other = torch.randint(1, 3, (2, 320), device=DEVICE)
    chosen = torch.stack([torch.zeros_like(other), other.masked_fill(other > own, -1)], -1).int()
    q, k, v = randn(320, 16, 64), randn(320, 2, 64), randn(320, 2, 64)
    return verify(topk_sparse_attention, reference, q, k, v, chosen, 64, packed())


def nsa_linear_compress(verify):
    from native_sparse_attention.ops.triton.linear_compress import linear_compress

    kernel = lambda x, weight, offsets, size, stride: linear_compress(x, weight, offsets, size, stride)[0]

    def reference(x, weight, offsets, size, stride):
        flat = windows(x, offsets, size, stride).mT.flatten(-2)
        return torch.einsum("nhi,hio->nho", flat, weight.float()).to(x.dtype)

    return verify(kernel, reference, randn(320, 2, 64), randn(2, 32 * 64, 64, std=0.02), packed(), 32, 16)


def nsa_weighted_pool(verify):
    from native_sparse_attention.ops.triton.weighted_pool import weightedpool_compress

    kernel = lambda x, weight, offsets, size, stride: weightedpool_compress(x, weight, offsets, size, stride)[0]

    def reference(x, weight, offsets, size, stride):
        return torch.einsum("nhdw,hw->nhd", windows(x, offsets, size, stride), weight.float()).to(x.dtype)

    return verify(kernel, reference, randn(320, 4, 128), randn(4, 32, std=0.2), packed(), 32, 16)
