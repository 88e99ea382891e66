"""nano-vllm's cache kernel (github.com/GeeeekExplorer/nano-vllm at bb823b3e06983d71485a8e1f23715ebd87d98ef8)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def nanovllm_store_cache(verify):
    from nanovllm.layers.attention import store_kvcache

    def kernel(k, v, k_cache, v_cache, slots):
        store_kvcache(k, v, k_cache, v_cache, slots)
        return k_cache, v_cache

    def reference(k, v, k_cache, v_cache, slots):
        real = slots != -1
        stored = lambda cache, new: cache.flatten(0, 1).index_put((slots[real],), new[real]).view_as(cache)
        return stored(k_cache, k), stored(v_cache, v)

    k, v = (randn(40, 4, 64, grad=False) for _ in range(2))
    k_cache, v_cache = (randn(2, 256, 4, 64, grad=False) for _ in range(2))
    slots = torch.randperm(512, dtype=torch.int32, device=DEVICE)[:40]
    slots[-3:] = -1
    return verify(kernel, reference, k, v, k_cache, v_cache, slots)
