"""SageAttention's Triton kernels (sageattention==1.0.6)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def sage_attention(verify):
    from sageattention import sageattn

    kernel = lambda q, k, v: sageattn(q, k, v, is_causal=True)
    reference = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return verify(kernel, reference, *(randn(2, 4, 256, 64, dtype=torch.float16, grad=False) for _ in range(3)))
