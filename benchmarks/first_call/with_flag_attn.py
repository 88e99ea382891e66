"""The kernels of FlagAttention (github.com/FlagOpen/FlagAttention at ee91638dec6da8c00c4113d179f469e0ffcd5852)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def scores(q, k):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return q.float() @ k.float().mT * q.shape[-1] ** -0.5


def distances(q, k):
    """How far each key lies behind each query, with the last query at the last key."""
    queries, keys = q.shape[2], k.shape[2]
    return torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)


def attention(q, k, v, causal=False):
    logits = scores(q, k)
    if causal:
        logits = logits.masked_fill(distances(q, k) < 0, -torch.inf)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return (logits.softmax(-1) @ v.float()).to(q.dtype)


def flag_attn_flash(verify):
    from flag_attn import flash_attention

    q, k, v = randn(2, 8, 512, 64), randn(2, 2, 512, 64), randn(2, 2, 512, 64)
    return verify(flash_attention, attention, q, k, v, True)


def flag_attn_split_kv(verify):
    from flag_attn import flash_attention_split_kv

    q, k, v = (randn(2, 8, length, 128, dtype=torch.float16, grad=False) for length in (1, 2048, 2048))
    return verify(flash_attention_split_kv, attention, q, k, v)


def flag_attn_piecewise(verify):
    from flag_attn import piecewise_attention

    def kernel(q1, k1, q2, k2, v, threshold):
        return piecewise_attention(q1, k1, q2, k2, v, threshold, causal=True)

    def reference(q1, k1, q2, k2, v, threshold):
        distance = distances(q1, k1)
        logits = torch.where(distance < threshold, scores(q1, k1), scores(q2, k2))
        return logits.masked_fill(distance < 0, -torch.inf).softmax(-1).to(v.dtype) @ v

    return verify(kernel, reference, *(randn(2, 4, 256, 64, dtype=torch.float16) for _ in range(5)), 128)


def flag_attn_paged(verify):
    from flag_attn import paged_attention

    def reference(q, key_cache, value_cache, lengths, tables, scale, max_length):
        group = q.shape[1] // key_cache.shape[1]
        gather = lambda cache: cache[tables].transpose(1, 2).flatten(2, 3).repeat_interleave(group, 1).float()
        logits = torch.einsum("bhd,bhtd->bht", q.float(), gather(key_cache)) * scale
        padding = torch.arange(logits.shape[-1], device=q.device) >= lengths[:, None, None]
        weights = logits.masked_fill(padding, -torch.inf).softmax(-1)
        return torch.einsum("bht,bhtd->bhd", weights, gather(value_cache)).to(q.dtype)

    sequences, pages, page, max_length = 8, 256, 16, 512
    q = randn(sequences, 16, 64, dtype=torch.float16, grad=False)
    key_cache, value_cache = (randn(pages, 4, page, 64, dtype=torch.float16, grad=False) for _ in range(2))
    lengths = torch.randint(1, max_length + 1, (sequences,), device=DEVICE, dtype=torch.int32)
    tables = torch.randint(pages, (sequences, max_length // page), device=DEVICE)
    return verify(paged_attention, reference, q, key_cache, value_cache, lengths, tables, 64**-0.5, max_length)
