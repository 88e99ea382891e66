"""Stick-breaking (github.com/shawntan/stickbreaking-attention at 3147a3841b025a31d271fc8f873120ff6fa0461b)."""

import os

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def stickbreaking_attention(verify):
    os.environ["TRITON_ALLOW_NON_CONSTEXPR_GLOBALS"] = "1"  # the library was written for an older Triton
    from stickbreaking_attention import sb_attn

    def reference(q, k, v):
        logits = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        past = torch.ones(logits.shape[-2:], dtype=torch.bool, device=q.device).tril(-1)
        passed_over = F.logsigmoid(-logits).masked_fill(~past, 0)
        left_by_later_keys = F.pad(passed_over[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1)
        weights = (F.logsigmoid(logits) + left_by_later_keys).exp().masked_fill(~past, 0)
        return (weights @ v.float()).to(q.dtype), (1 - weights.sum(-1)).to(q.dtype)

    # Triton 3.6 compiles only the forward pass.
    return verify(sb_attn, reference, *(randn(2, 4, 128, 64, grad=False) for _ in range(3)))
