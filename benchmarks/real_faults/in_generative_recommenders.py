"""A fault that generative-recommenders' history has mended, with the call that a user would have typed."""

import torch

from benchmarks.first_call.inputs import DEVICE, TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in


@fixed_in(
    "generative-recommenders",
    "generative_recommenders",
    "342f03619920a4b53f04bdcc4d7f1279cadd36de",
    "Offsets within a sequence were computed in 32 bits, and wrapped on a sequence of more than 2**31 elements.",
    parts=("common.py", "ops/triton/triton_jagged.py"),
)
def recommenders_jagged_linear(verify):
    from generative_recommenders.ops.triton.triton_jagged import triton_jagged_dense_bmm_add

    def kernel(offsets, x, weights, biases):
        return triton_jagged_dense_bmm_add(int(offsets.diff().max()), offsets, x, weights, biases)

    def reference(offsets, x, weights, biases):
        sequences = zip(x.float().split(offsets.diff().tolist()), weights.float(), biases.float(), strict=True)
        return torch.cat([rows @ weight + bias for rows, weight, bias in sequences]).to(x.dtype)

    offsets = torch.tensor([0, 40, 104, 128, 4 * TOKENS], device=DEVICE)
    x, weights = randn(4 * TOKENS, WIDTH), randn(4, WIDTH, 128, std=WIDTH**-0.5)
    return verify(kernel, reference, offsets, x, weights, randn(4, 128))
