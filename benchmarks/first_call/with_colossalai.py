"""ColossalAI's Triton kernels (github.com/hpcaitech/ColossalAI at 4f9953be335ef371b3848719ddafe596c01ecd37)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def half(*shape):
    return randn(*shape, dtype=torch.float16, grad=False)


def colossalai_prefill_attention(verify):
    from colossalai.kernel.triton import context_attention_unpadded

    def kernel(q, k, v, lengths):
        block = 16
        blocks_each = -(-int(lengths.max()) // block)
        tables = torch.arange(len(lengths) * blocks_each, dtype=torch.int32, device=q.device).view(-1, blocks_each)
        k_cache, v_cache = (k.new_zeros(tables.numel(), k.shape[1], block, k.shape[2]) for _ in range(2))
        return context_attention_unpadded(q, k, v, k_cache, v_cache, lengths, tables, block)

    def reference(q, k, v, lengths):
        parts = zip(*(x.transpose(0, 1).split(lengths.tolist(), 1) for x in (q, k, v)), strict=True)
        outputs = [F.scaled_dot_product_attention(*part, is_causal=True, enable_gqa=True) for part in parts]
        return torch.cat(outputs, 1).transpose(0, 1).flatten(1)

    lengths = torch.tensor([48, 21, 59], dtype=torch.int32, device=DEVICE)
    return verify(kernel, reference, half(128, 8, 64), half(128, 2, 64), half(128, 2, 64), lengths)


def colossalai_flash_decoding(verify):
    from colossalai.kernel.triton import flash_decoding_attention

    def kernel(q, k_cache, v_cache, lengths, tables):
        groups = q.shape[1] // k_cache.shape[1]
        return flash_decoding_attention(q, k_cache, v_cache, lengths, tables, k_cache.shape[2], kv_group_num=groups)

    def reference(q, k_cache, v_cache, lengths, tables):
        outputs = []
        for query, length, table in zip(q, lengths.tolist(), tables, strict=True):
            k, v = (cache[table].transpose(0, 1).flatten(1, 2)[:, :length].float() for cache in (k_cache, v_cache))
            scores = query.float().unflatten(0, (len(k), -1)) @ k.mT * q.shape[-1] ** -0.5
            outputs.append((scores.softmax(-1) @ v).flatten())
        return torch.stack(outputs).to(q.dtype)

    lengths = torch.tensor([64, 17, 40, 55], dtype=torch.int32, device=DEVICE)
    tables = torch.randperm(16, dtype=torch.int32, device=DEVICE).view(4, 4)
    return verify(kernel, reference, half(4, 8, 64), half(16, 2, 16, 64), half(16, 2, 16, 64), lengths, tables)


def colossalai_act_combine(verify):
    from colossalai.kernel.triton.llama_act_combine_kernel import LlamaActCombine

    def reference(gates, up):
        linear, gate = gates.chunk(2, -1)
        return linear * F.silu(gate) * up

    return verify(LlamaActCombine.apply, reference, randn(4, 64, 512), randn(4, 64, 256))


def colossalai_residual_rms_norm(verify):
    from colossalai.kernel.triton import rms_layernorm

    kernel = lambda x, residual, weight, eps: rms_layernorm(x, weight, eps, residual=residual)

    def reference(x, residual, weight, eps):
        total = x + residual
        return F.rms_norm(total, x.shape[-1:], weight, eps), total

    return verify(kernel, reference, half(128, 1024), half(128, 1024), half(1024), 1e-5)


def colossalai_rotary(verify):
    from colossalai.kernel.triton import rotary_embedding

    def kernel(q, k, cos, sin):
        rotary_embedding(q, k, cos, sin)
        return q, k

    def rotated(x, cos, sin):
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)

    reference = lambda q, k, cos, sin: tuple(rotated(x, cos[:, None], sin[:, None]) for x in (q, k))
    angles = torch.outer(torch.arange(64, device=DEVICE), 10000 ** -(torch.arange(32, device=DEVICE) / 32))
    return verify(kernel, reference, half(64, 8, 64), half(64, 8, 64), angles.cos().half(), angles.sin().half())
