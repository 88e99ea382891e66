"""A fault that SpecForge's history has mended, with the call that a user would have typed."""

import torch

from benchmarks.first_call.inputs import DEVICE, TOKENS, VOCABULARY, randn
from benchmarks.real_faults.fixes import fixed_in


@fixed_in(
    "SpecForge",
    "specforge",
    "6e73a23049b0d159433826609230e4522f11a21b",
    "The arguments were viewed as rows before they were made contiguous, which fails on a slice of the time axis.",
    parts=("core/loss.py",),
)
def specforge_soft_cross_entropy(verify):
    from specforge.core.loss import LogSoftmaxLoss

    def kernel(logits, targets, mask):
        return LogSoftmaxLoss.apply(logits.clone(), targets, mask)  # the gradient is written over the logits

    def reference(logits, targets, mask):
        return -(mask * targets * logits.float().log_softmax(-1)).sum(-1).mean()

    targets = torch.randn(2, TOKENS, VOCABULARY, device=DEVICE).softmax(-1)
    mask = torch.rand(2, TOKENS, 1, device=DEVICE) < 0.8
    return verify(kernel, reference, randn(2, TOKENS, VOCABULARY), targets, mask)
