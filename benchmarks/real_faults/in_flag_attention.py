"""Faults that FlagAttention's history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call.inputs import randn
from benchmarks.real_faults.fixes import fixed_in

fixed = partial(fixed_in, "FlagAttention", "src/flag_attn", parts=("flash.py", "piecewise.py"))


def _heads(count):
    return [randn(2, 4, 128, 64, dtype=torch.float16) for _ in range(count)]


def _verify_flash(verify, is_causal):
    from flag_attn.flash import attention

    def kernel(q, k, v):
        return attention(q, k, v, causal=is_causal)

    def reference(q, k, v):
        """The last query is aligned with the last key."""
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        if is_causal:
            scores = scores.masked_fill(_distances(q, k) < 0, -torch.inf)
        return (scores.softmax(-1) @ v.float()).to(q.dtype)

    return verify(kernel, reference, *_heads(3))


def _distances(q, k):
    """How far each key lies before each query."""
    queries, keys = q.shape[-2], k.shape[-2]
    return torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)


@fixed(
    "18a4f44407d1cf58cd5926dc064fda1ab7bcb8c5",
    "The keys that pad the last block took part in the softmax with a score of zero.",
)
def flag_piecewise_attention(verify):
    from flag_attn.piecewise import attention

    threshold = 32

    def kernel(near_q, near_k, far_q, far_k, v):
        return attention(near_q, near_k, far_q, far_k, v, threshold)

    def reference(near_q, near_k, far_q, far_k, v):
        near, far = near_q.float() @ near_k.float().mT, far_q.float() @ far_k.float().mT
        scores = torch.where(_distances(near_q, near_k) < threshold, near, far) * v.shape[-1] ** -0.5
        return (scores.softmax(-1) @ v.float()).to(v.dtype)

    return verify(kernel, reference, *_heads(5))


@fixed(
    "63735de5d84702766babcc3f8a2cfa983b06a68f",
    "The backward pass summed the output times its cotangent for the first head of the first sequence alone, and "
    "ignored their strides, so the gradients of queries and keys were wrong.",
)
def flag_flash_attention(verify):
    return _verify_flash(verify, is_causal=False)


@fixed(
    "7b91f0039c7384062935dca62495bedec72becc4",
    "The loop over the keys ran to the end of a whole block of queries, and read past the keys' end without a mask "
    "when they fill their last block and the queries do not.",
)
def flag_causal_flash_attention(verify):
    return _verify_flash(verify, is_causal=True)
