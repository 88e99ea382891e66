"""trifast (trifast==0.1.13)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def trifast_triangle_attention(verify):
    from trifast import triangle_attention

    def reference(q, k, v, bias, hidden):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5 + bias[:, :, None]
        scores = scores.masked_fill(hidden[:, None, :, None], torch.finfo(q.dtype).min)
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    q, k, v = (randn(1, 2, 32, 32, 32) for _ in range(3))  # batch, heads, residues, residues, dim
    hidden = torch.rand(1, 32, 32, device=DEVICE) < 0.2
    return verify(triangle_attention, reference, q, k, v, randn(1, 2, 32, 32), hidden)
