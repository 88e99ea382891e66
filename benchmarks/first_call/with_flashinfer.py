"""FlashInfer's Triton kernels (flashinfer-python==0.7.8.post1)."""

import math

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def flashinfer_merge_states(verify):
    from flashinfer.triton.cascade import variable_length_merge_states

    def reference(values, log2_sums, starts):
        counts, merged, totals = starts.diff().tolist(), [], []
        for parts, logs in zip(values.split(counts), (log2_sums * math.log(2)).split(counts), strict=True):
            merged.append((logs.softmax(0)[..., None] * parts).sum(0))
            totals.append(logs.logsumexp(0) / math.log(2))
        return torch.stack(merged).to(values.dtype), torch.stack(totals)

    values = randn(20, 8, 128, dtype=torch.float16, grad=False)
    log2_sums = randn(20, 8, dtype=torch.float32, grad=False)
    starts = torch.tensor([0, 3, 4, 10, 12, 20], dtype=torch.int32, device=DEVICE)
    return verify(variable_length_merge_states, reference, values, log2_sums, starts)


def flashinfer_rms_norm(verify):
    from flashinfer.triton.norm import rms_norm

    def kernel(x, weight, eps):
        out = torch.empty_like(x)
        rms_norm(x, weight, out, eps)
        return out

    reference = lambda x, weight, eps: F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)
    x, weight = randn(32, 4096, dtype=torch.float16, grad=False), randn(4096, dtype=torch.float16, grad=False)
    return verify(kernel, reference, x, weight, 1e-6)


def flashinfer_silu_and_mul(verify):
    from flashinfer.triton.activation import silu_and_mul

    def reference(x):
        gate, up = x.float().chunk(2, -1)
        return (F.silu(gate) * up).to(x.dtype)

    return verify(silu_and_mul, reference, randn(64, 4096, dtype=torch.float16, grad=False))
