"""OpenFold3's Triton attention (openfold3==0.5.1)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def openfold_evoformer_attention(verify):
    from openfold3.core.kernels.triton.evoformer import TritonEvoformer

    def reference(q, k, v, mask_bias, pair_bias):
        scores = torch.einsum("bnihd,bnjhd->bnhij", q.float(), k.float()) * q.shape[-1] ** -0.5
        weights = (scores + mask_bias + pair_bias).softmax(-1)
        return torch.einsum("bnhij,bnjhd->bnihd", weights, v.float()).to(q.dtype)

    q, k, v = (randn(1, 8, 96, 4, 32) for _ in range(3))
    mask_bias = (-1e9 * (torch.rand(1, 8, 1, 1, 96, device=DEVICE) < 0.1)).bfloat16()
    return verify(TritonEvoformer, reference, q, k, v, mask_bias, randn(1, 1, 4, 96, 96))
