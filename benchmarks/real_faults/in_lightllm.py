"""Faults that LightLLM's history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call import references
from benchmarks.first_call.inputs import DEVICE, TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

PARTS = (
    "common/basemodel/triton_kernel/destindex_copy_kv.py",
    "common/fused_moe/grouped_topk.py",
    "models/llama/triton_kernel/silu_and_mul.py",
    "models/qwen2_vl/triton_kernel/mrope.py",
    "models/vit/triton_kernel/flashattention_nopad.py",
)
STAND_INS = {"utils/device_utils.py": "is_hopper = lambda: False"}  # or it would prefer a compiled extension
fixed = partial(fixed_in, "lightllm", "lightllm", parts=PARTS, stand_ins=STAND_INS)


def _half(*shape):
    return randn(*shape, dtype=torch.float16, grad=False)


@fixed(
    "f7dfc16ba5867e9d232c1e312b6356b889fdd13c",
    "The logarithm of the softmax's denominator began at zero, which added one to the denominator on any input, and "
    "shows most on short sequences and low scores.",
)
def lightllm_vision_attention(verify):
    from lightllm.models.vit.triton_kernel.flashattention_nopad import flash_attention_fwd

    def kernel(q, k, v):
        y = q.new_empty(q.shape)
        flash_attention_fwd(q, k, v, y)
        return y

    return verify(kernel, references.attention_time_first, *(_half(2, 128, 4, 64) for _ in range(3)))


@fixed(
    "058eb80c49ee7aec061acf9753fc931b736bf5c0",
    "Offsets into the cache were computed in 32 bits, and wrapped on a cache of more than 2**31 elements.",
)
def lightllm_cache_write(verify):
    from lightllm.common.basemodel.triton_kernel.destindex_copy_kv import destindex_copy_kv

    def kernel(k, slots, cache):
        cache = cache.clone()
        destindex_copy_kv(k, slots, cache)
        return cache

    def reference(k, slots, cache):
        return cache.index_copy(0, slots.long(), k)

    slots = torch.randperm(1024, device=DEVICE)[:TOKENS].int()
    return verify(kernel, reference, _half(TOKENS, 8, 128), slots, _half(1024, 8, 128))


@fixed(
    "7cf74df526ab77e31edd30578aa313f8f0d405ce",
    "The tables' axis of tokens was found by its length, so on three tokens the axis of coordinates was taken for it.",
)
def lightllm_multimodal_rope(verify):
    from lightllm.models.qwen2_vl.triton_kernel.mrope import mrope_triton

    def reference(q, k, cos, sin, axes):
        def merged(table):
            return table.float().gather(0, axes.long().expand(1, *table.shape[1:]))[0, :, None]

        def rotated(x):
            first, second = x.float().chunk(2, -1)
            return (x.float() * merged(cos) + torch.cat([-second, first], -1) * merged(sin)).to(x.dtype)

        return rotated(q), rotated(k)

    # Which of time, height and width turns each channel.
    axes = torch.tensor(2 * (16 * [0] + 24 * [1] + 24 * [2]), dtype=torch.int32, device=DEVICE)
    frequencies = 10000 ** (-torch.arange(0, 128, 2, device=DEVICE) / 128)
    angles = torch.randint(TOKENS, (3, 1, TOKENS, 1), device=DEVICE) * frequencies.repeat(2)
    q, k = _half(1, 8, TOKENS, 128), _half(1, 2, TOKENS, 128)
    return verify(mrope_triton, reference, q, k, angles.cos().half(), angles.sin().half(), axes)


@fixed(
    "865eff93805e83b4564ce7127c1676c2e79261d4",
    "The sigmoid was taken in the logits' dtype, which Triton refuses for bfloat16.",
)
def lightllm_grouped_topk(verify):
    from lightllm.common.fused_moe.grouped_topk import triton_grouped_topk

    groups, kept_groups, chosen = 8, 4, 6

    def kernel(logits):
        return triton_grouped_topk(None, logits, None, chosen, True, groups, kept_groups, "sigmoid")[0]

    def reference(logits):
        scores = logits.float().sigmoid().unflatten(1, (groups, -1))
        best = scores.amax(-1, keepdim=True)
        shares = (scores * (best >= best.topk(kept_groups, 1).values[:, -1:])).flatten(1).topk(chosen).values
        return shares / shares.sum(-1, keepdim=True)

    return verify(kernel, reference, randn(TOKENS, 64, grad=False))


@fixed(
    "e2b5168a50f24d960ead314b0649428e35381f80",
    "Row offsets were computed in 32 bits, and wrapped on inputs of more than 2**31 elements.",
)
def lightllm_swiglu(verify):
    from lightllm.models.llama.triton_kernel.silu_and_mul import silu_and_mul_fwd

    def reference(gate_up):
        return references.swiglu(*gate_up.unflatten(1, (2, -1)).unbind(1))

    return verify(lambda gate_up: silu_and_mul_fwd(gate_up.clone()), reference, _half(TOKENS, 2 * WIDTH))
