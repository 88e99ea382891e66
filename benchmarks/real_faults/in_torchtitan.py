"""A fault that torchtitan's history has mended, with the call that a user would have typed."""

import torch

from benchmarks.first_call.inputs import DEVICE, TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in


@fixed_in(
    "torchtitan",
    "torchtitan",
    "b3a13eed9bfc2e3dad316b3a51699de4ab5837be",
    "A token's offset was computed in 32 bits, and wrapped on a result of more than 2**31 elements.",
    parts=("distributed/minimal_async_ep/kernels.py",),
)
def titan_sum_of_experts(verify):
    from torchtitan.distributed.minimal_async_ep.kernels import reduce_topk_slots_kernel

    chosen = 2

    def kernel(routed, rows, scores):
        return reduce_topk_slots_kernel(routed, rows, scores, num_tokens=len(rows) // chosen, top_k=chosen)

    def reference(routed, rows, scores):
        return (routed.float() * scores[:, None])[rows].unflatten(0, (-1, chosen)).sum(1).to(routed.dtype)

    slots = chosen * TOKENS
    rows, scores = torch.randperm(slots, device=DEVICE), torch.rand(slots, device=DEVICE)
    return verify(kernel, reference, randn(slots, WIDTH, grad=False), rows, scores)
