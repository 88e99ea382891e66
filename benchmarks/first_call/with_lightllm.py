"""LightLLM's Triton kernels (github.com/ModelTC/lightllm at fc72ffab9a3455cfb571f22d45ab777cc29de0de)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def lightllm_prefill_attention(verify):
    from lightllm.models.llama.triton_kernel.context_flashattention_nopad import context_attention_fwd

    def kernel(q, keys, values, lengths, cached, slots):
        out, new = torch.empty_like(q), lengths - cached
        requests = torch.arange(len(lengths), dtype=torch.int32, device=q.device)
        starts = (new.cumsum(0) - new).int()
        context_attention_fwd(q, keys, values, out, requests, starts, lengths, cached, int(new.max()), slots)
        return out

    def reference(q, keys, values, lengths, cached, slots):
        outs = []
        for n, queries in enumerate(q.split((lengths - cached).tolist())):
            own = slots[n, : lengths[n]]
            steps = torch.arange(len(own), device=q.device)
            heads = (x.transpose(0, 1).float() for x in (queries, keys[own], values[own]))
            out = F.scaled_dot_product_attention(*heads, attn_mask=steps[cached[n] :, None] >= steps, enable_gqa=True)
            outs.append(out.transpose(0, 1))
        return torch.cat(outs).to(q.dtype)

    q = randn(240, 8, 128, dtype=torch.float16, grad=False)
    keys, values = (randn(512, 2, 128, dtype=torch.float16, grad=False) for _ in range(2))
    lengths, cached = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([200, 90], [50, 0]))
    slots = torch.randperm(512, device=DEVICE).int().view(2, 256)
    return verify(kernel, reference, q, keys, values, lengths, cached, slots)


def lightllm_gelu_and_mul(verify):
    from lightllm.models.gemma_2b.triton_kernel.gelu_and_mul import gelu_and_mul_fwd

    def reference(x):
        gate, up = x.chunk(2, -1)
        return F.gelu(gate, approximate="tanh") * up

    kernel = lambda x: gelu_and_mul_fwd(x, x.new_empty(len(x), x.shape[1] // 2))
    return verify(kernel, reference, randn(128, 2048, grad=False))


def lightllm_embedding(verify):
    from lightllm.models.llama.triton_kernel.embedding import embedding

    def kernel(tokens, table):
        out = table.new_empty(len(tokens), table.shape[1])
        embedding(tokens, table, 0, len(table), out)
        return out

    tokens = torch.randint(2000, (200,), device=DEVICE)
    return verify(kernel, F.embedding, tokens, randn(2000, 512, dtype=torch.float16, grad=False))
