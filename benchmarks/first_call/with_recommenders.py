"""Meta's Triton ops (github.com/meta-recsys/generative-recommenders at db1bf8f2e8f6a92a738dafd52a245eafb25a222b)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def _sequences(rows, offsets):
    return rows.split(offsets.diff().tolist())


def recommenders_hstu_attention(verify):
    from generative_recommenders.common import HammerKernel
    from generative_recommenders.ops.hstu_attention import hstu_mha

    def kernel(q, k, v, offsets):
        longest = int(offsets.diff().max())
        return hstu_mha(longest, q.shape[-1] ** -0.5, q, k, v, offsets, kernel=HammerKernel.TRITON)

    def reference(q, k, v, offsets):
        outs = []
        for queries, keys, values in zip(*(_sequences(x.float(), offsets) for x in (q, k, v)), strict=True):
            scores = torch.einsum("thd,shd->hts", queries, keys) * q.shape[-1] ** -0.5
            outs.append(torch.einsum("hts,shd->thd", F.silu(scores).tril(), values))
        return (torch.cat(outs) / offsets.diff().max()).to(q.dtype)

    q, k, v = (randn(300, 4, 64) for _ in range(3))
    return verify(kernel, reference, q, k, v, torch.tensor([0, 100, 172, 300], device=DEVICE))


def recommenders_jagged_bmm(verify):
    from generative_recommenders.common import HammerKernel
    from generative_recommenders.ops.jagged_tensors import jagged_dense_bmm_broadcast_add

    def kernel(offsets, jagged, dense, bias):
        longest = int(offsets.diff().max())
        return jagged_dense_bmm_broadcast_add(longest, offsets, jagged, dense, bias, kernel=HammerKernel.TRITON)

    def reference(offsets, jagged, dense, bias):
        return torch.cat([rows @ dense[n] + bias[n] for n, rows in enumerate(_sequences(jagged, offsets))])

    offsets = torch.tensor([0, 50, 80, 170, 200], device=DEVICE)
    return verify(kernel, reference, offsets, randn(200, 128), randn(4, 128, 256, std=0.1), randn(4, 256))


def recommenders_swish_layer_norm(verify):
    from generative_recommenders.common import HammerKernel
    from generative_recommenders.ops.layer_norm import swish_layer_norm

    def reference(x, weight, bias):
        normed = F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float())
        return (x * normed.sigmoid()).to(x.dtype)

    kernel = lambda x, weight, bias: swish_layer_norm(x, weight, bias, kernel=HammerKernel.TRITON)
    return verify(kernel, reference, randn(256, 512), randn(512), randn(512))


def recommenders_concat_jagged(verify):
    from generative_recommenders.common import HammerKernel
    from generative_recommenders.ops.jagged_tensors import concat_2D_jagged

    def kernel(left, right, left_offsets, right_offsets):
        longest = int(left_offsets.diff().max()), int(right_offsets.diff().max())
        return concat_2D_jagged(sum(longest), left, right, *longest, left_offsets, right_offsets, HammerKernel.TRITON)

    def reference(left, right, left_offsets, right_offsets):
        pairs = zip(_sequences(left, left_offsets), _sequences(right, right_offsets), strict=True)
        return torch.cat([rows for pair in pairs for rows in pair])

    left_offsets = torch.tensor([0, 40, 55, 100, 120], device=DEVICE)
    right_offsets = torch.tensor([0, 5, 15, 18, 30], device=DEVICE)
    return verify(kernel, reference, randn(120, 128), randn(30, 128), left_offsets, right_offsets)
