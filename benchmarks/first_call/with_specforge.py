"""SpecForge's distillation loss (github.com/sgl-project/SpecForge at a6b6b0230009d15ec2a97a57384e6f53f0f96946)."""

import torch

from benchmarks.first_call.inputs import DEVICE, VOCABULARY, randn


def specforge_distillation_loss(verify):
    from specforge.core.loss import LogSoftmaxLoss

    def reference(logits, teacher, counted):
        losses = -(teacher * logits.float().log_softmax(-1)).sum(-1, keepdim=True)
        return (losses * counted).mean()

    teacher = randn(2, 32, VOCABULARY, dtype=torch.float32, grad=False).softmax(-1)
    counted = torch.rand(2, 32, 1, device=DEVICE) < 0.8
    return verify(LogSoftmaxLoss.apply, reference, randn(2, 32, VOCABULARY), teacher, counted)
