"""vLLM's Triton kernels (vllm==0.11.0)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def vllm_paged_attention(verify):
    from vllm.attention.ops.triton_unified_attention import unified_attention

    def kernel(q, key_cache, value_cache, starts, lengths, block_table):
        out = torch.empty_like(q)
        unified_attention(
            q,
            key_cache,
            value_cache,
            out,
            cu_seqlens_q=starts,
            max_seqlen_q=int(starts.diff().max()),
            seqused_k=lengths,
            max_seqlen_k=int(lengths.max()),
            softmax_scale=q.shape[-1] ** -0.5,
            causal=True,
            window_size=(-1, -1),
            block_table=block_table,
            softcap=0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
        )
        return out

    def reference(q, key_cache, value_cache, starts, lengths, block_table):
        group, outs = q.shape[1] // key_cache.shape[2], []
        for n, length in enumerate(lengths.tolist()):
            queries = q[starts[n] : starts[n + 1]].float()
            k = key_cache[block_table[n]].flatten(0, 1)[:length].repeat_interleave(group, 1).float()
            v = value_cache[block_table[n]].flatten(0, 1)[:length].repeat_interleave(group, 1).float()
            scores = torch.einsum("thd,shd->hts", queries, k) * q.shape[-1] ** -0.5
            steps = torch.arange(length, device=q.device)
            scores = scores.masked_fill(steps[length - len(queries) :, None] < steps, -torch.inf)
            outs.append(torch.einsum("hts,shd->thd", scores.softmax(-1), v))
        return torch.cat(outs).to(q.dtype)

    key_cache, value_cache = (randn(64, 16, 2, 128, grad=False) for _ in range(2))
    starts = torch.tensor([0, 1, 6, 70], dtype=torch.int32, device=DEVICE)
    lengths = torch.tensor([200, 18, 131], dtype=torch.int32, device=DEVICE)
    block_table = torch.randint(64, (3, 13), dtype=torch.int32, device=DEVICE)
    q = randn(70, 8, 128, grad=False)
    return verify(kernel, reference, q, key_cache, value_cache, starts, lengths, block_table)


def vllm_merge_attention_states(verify):
    from vllm.attention.ops.triton_merge_attn_states import merge_attn_states

    def kernel(prefix, prefix_lse, suffix, suffix_lse):
        out, lse = torch.empty_like(prefix), torch.empty_like(prefix_lse)
        merge_attn_states(out, prefix, prefix_lse, suffix, suffix_lse, lse)
        return out, lse

    def reference(prefix, prefix_lse, suffix, suffix_lse):
        both = torch.stack([prefix_lse, suffix_lse])
        shares = both.softmax(0).mT[..., None]
        return (shares[0] * prefix + shares[1] * suffix).to(prefix.dtype), both.logsumexp(0)

    prefix, suffix = (randn(64, 8, 128, grad=False) for _ in range(2))
    prefix_lse, suffix_lse = (randn(8, 64, dtype=torch.float32, grad=False) for _ in range(2))
    return verify(kernel, reference, prefix, prefix_lse, suffix, suffix_lse)


def vllm_write_cache(verify):
    from vllm.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    def kernel(k, v, key_cache, value_cache, slots):
        one = torch.ones((), device=k.device)
        triton_reshape_and_cache_flash(k, v, key_cache, value_cache, slots, "auto", one, one)
        return key_cache, value_cache

    def reference(k, v, key_cache, value_cache, slots):
        where = slots // key_cache.shape[1], slots % key_cache.shape[1]
        return key_cache.index_put(where, k), value_cache.index_put(where, v)

    k, v = (randn(42, 8, 64, grad=False) for _ in range(2))
    key_cache, value_cache = (randn(32, 16, 8, 64, grad=False) for _ in range(2))
    return verify(kernel, reference, k, v, key_cache, value_cache, torch.randperm(32 * 16, device=DEVICE)[:42])


def vllm_int8_scaled_matmul(verify):
    from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import triton_scaled_mm

    def reference(a, b, scale_a, scale_b, dtype, bias):
        return (a.float() @ b.float() * scale_a * scale_b.T).to(dtype) + bias

    a = torch.randint(-127, 128, (64, 512), dtype=torch.int8, device=DEVICE)
    b = torch.randint(-127, 128, (512, 256), dtype=torch.int8, device=DEVICE)
    scale_a, scale_b = (0.01 * torch.rand(rows, 1, device=DEVICE) for rows in (64, 256))
    return verify(triton_scaled_mm, reference, a, b, scale_a, scale_b, torch.bfloat16, randn(256, grad=False))


def vllm_awq_matmul(verify):
    from vllm.model_executor.layers.quantization.awq_triton import awq_gemm_triton

    def unpack(words):
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], device=words.device)
        return (words[..., None] >> shifts & 15).flatten(1)

    def reference(x, packed, scales, zeros):
        group = len(packed) // len(scales)
        levels = unpack(packed) - unpack(zeros).repeat_interleave(group, 0)
        return x @ (levels * scales.repeat_interleave(group, 0))

    kernel = lambda x, packed, scales, zeros: awq_gemm_triton(x, packed, scales, zeros, split_k_iters=8)
    packed, zeros = (torch.randint(-(2**31), 2**31, (rows, 32), device=DEVICE).int() for rows in (512, 4))
    x = randn(16, 512, dtype=torch.float16, grad=False)
    return verify(kernel, reference, x, packed, (0.02 * torch.rand(4, 256, device=DEVICE)).to(x.dtype), zeros)
