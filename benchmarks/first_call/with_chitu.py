"""Chitu's Triton kernels (github.com/thu-pacman/chitu at 6261b7a06d348b865154dab5d018168bd92e75da)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def page_table():
    return torch.randperm(12, device=DEVICE).int().view(3, 4)


def chitu_latent_attention_decode(verify):
    from chitu.triton_decode_attention import mla_decode

    def kernel(q, q_rotary, cache, pages, lengths, scale):
        rank, splits = q.shape[-1], 4
        out, partial = torch.zeros_like(q), q.new_empty(*q.shape[:2], splits, rank + 1, dtype=torch.float32)
        latent, rotary = cache[..., :rank], cache[..., rank:]
        mla_decode(q, q_rotary, latent, rotary, out, pages, lengths, partial, splits, scale, cache.shape[1])
        return out

    def reference(q, q_rotary, cache, pages, lengths, scale):
        keys = cache[pages.long()].flatten(1, 2).float()
        scores = torch.cat([q, q_rotary], -1).float() @ keys.mT * scale
        unused = torch.arange(keys.shape[1], device=q.device) >= lengths[:, None, None]
        return (scores.masked_fill(unused, -torch.inf).softmax(-1) @ keys[..., : q.shape[-1]]).to(q.dtype)

    q, q_rotary, cache = (randn(*shape, grad=False) for shape in [(3, 16, 512), (3, 16, 64), (12, 64, 576)])
    lengths = torch.tensor([200, 37, 129], dtype=torch.int32, device=DEVICE)
    return verify(kernel, reference, q, q_rotary, cache, page_table(), lengths, 192**-0.5)


def chitu_append_to_cache(verify):
    from chitu.ops import append_to_paged_kv_cache

    def kernel(cache, pages, new, lengths):
        append_to_paged_kv_cache(cache, pages, new, lengths)
        return cache

    def reference(cache, pages, new, lengths):
        lengths, size = lengths.long(), cache.shape[1]
        page = pages.long().gather(1, lengths[:, None] // size).squeeze(1)
        return cache.index_put((page, lengths % size), new)

    lengths = torch.tensor([200, 37, 128], dtype=torch.int32, device=DEVICE)
    return verify(kernel, reference, randn(12, 64, 576, grad=False), page_table(), randn(3, 576, grad=False), lengths)
