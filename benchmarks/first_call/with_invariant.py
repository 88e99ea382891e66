"""Batch-invariant ops.

They are github.com/thinking-machines-lab/batch_invariant_ops at f22b1fbe534b1fe045080f44a970a441caaf3c4f.
"""

import torch

from benchmarks.first_call.inputs import randn


def invariant_matmul(verify):
    from batch_invariant_ops import matmul_persistent

    reference = lambda a, b, bias: torch.addmm(bias, a, b)
    examples = randn(192, 512, grad=False), randn(512, 384, std=0.05, grad=False), randn(384, grad=False)
    return verify(matmul_persistent, reference, *examples)


def invariant_log_softmax(verify):
    from batch_invariant_ops import log_softmax

    return verify(log_softmax, lambda logits: logits.log_softmax(-1), randn(2, 16, 5000, grad=False))
