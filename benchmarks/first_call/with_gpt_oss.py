"""gpt-oss's Triton attention (gpt-oss==0.0.9)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def gpt_oss_sink_attention(verify):
    from gpt_oss.triton.attention import attention

    def reference(q, k, v, sinks, scale, window, start):
        scores = torch.einsum("bqhgd,bkhd->bqhgk", q.float(), k.float()) * scale
        ages = start + torch.arange(q.shape[1], device=q.device)[:, None] - torch.arange(k.shape[1], device=q.device)
        scores = scores.masked_fill(((ages < 0) | (ages >= window))[:, None, None], -torch.inf)
        sinks = sinks.float().view(*q.shape[2:4], 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return torch.einsum("bqhgk,bkhd->bqhgd", weights, v.float()).flatten(2).to(q.dtype)

    q = randn(2, 256, 2, 4, 64, grad=False)  # batch, time, key heads, queries of a key head, dim
    k, v = (randn(2, 256, 2, 64, grad=False) for _ in range(2))
    start = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    return verify(attention, reference, q, k, v, randn(8, grad=False), 0.125, 128, start)
