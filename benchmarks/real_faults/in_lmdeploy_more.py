"""Another fault that LMDeploy's history has mended, with the call that a user would have typed."""

import torch
import torch.nn.functional as F

from benchmarks.first_call import references
from benchmarks.first_call.inputs import TOKENS, randn
from benchmarks.real_faults.in_lmdeploy import fixed


@fixed(
    "408bdace6a509c14357c39f49d1b8b0ef7463efc",
    "The number of value heads for each key head was the length of a block, which Triton refuses unless it is a power "
    "of two.",
    parts=("pytorch/kernels/cuda/gated_delta_preprocess.py",),
)
def lmdeploy_delta_rule_inputs(verify):
    from lmdeploy.pytorch.kernels.cuda.gated_delta_preprocess import gated_delta_preprocess

    def kernel(q, k, strengths, steps, bias, rates):
        return gated_delta_preprocess(q, k, strengths, steps, bias, rates, strengths.shape[2] // q.shape[2])

    def reference(q, k, strengths, steps, bias, rates):
        q, k = (references.l2norm(x, 1e-6).repeat_interleave(strengths.shape[2] // x.shape[2], 2) for x in (q, k))
        return q, k, strengths.sigmoid(), rates * F.softplus(steps.float() + bias.float())

    q, k = (randn(2, TOKENS, 4, 64, grad=False) for _ in range(2))
    strengths, steps = (randn(2, TOKENS, 8, grad=False) for _ in range(2))
    bias, log_rates = (randn(8, dtype=torch.float32, grad=False) for _ in range(2))
    return verify(kernel, reference, q, k, strengths, steps, bias, -log_rates.exp())
