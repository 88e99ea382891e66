"""Protenix's Triton attention (protenix==2.0.0)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def protenix_triangle_attention(verify):
    from protenix.model.tri_attention.op import TriAttentionFunction

    def reference(q, k, v, mask_bias, pair_bias):
        scores = torch.einsum("bnqhd,bnkhd->bnhqk", q.float(), k.float()) + mask_bias + pair_bias
        return torch.einsum("bnhqk,bnkhd->bnqhd", scores.softmax(-1), v.float()).to(q.dtype)

    shape = (1, 32, 32, 4, 32)
    q, k, v = randn(*shape, std=32**-0.5), randn(*shape), randn(*shape)  # the caller scales the queries
    mask_bias = -1e9 * (torch.rand(1, 32, 1, 1, 32, device=DEVICE) < 0.1)
    pair_bias = randn(1, 1, 4, 32, 32)
    return verify(TriAttentionFunction.apply, reference, q, k, v, mask_bias, pair_bias)
