"""The layers of attorch (github.com/BobMcDear/attorch at 67c2772baf33913ef51c2d1064f746ca17b63749)."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.first_call.inputs import DEVICE, randn


class LinearGELU(nn.Module):
    """With the weight laid out as attorch has it: inputs by outputs."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return F.gelu(x @ self.weight + self.bias)


def attorch_layer_norm(verify):
    import attorch

    kernel = attorch.LayerNorm(768, device=DEVICE, dtype=torch.bfloat16)
    reference = nn.LayerNorm(768, device=DEVICE, dtype=torch.bfloat16)
    return verify(kernel, reference, randn(4, 128, 768))


def attorch_batch_norm(verify):
    import attorch

    kernel, reference = attorch.BatchNorm2d(32, device=DEVICE), nn.BatchNorm2d(32, device=DEVICE)
    return verify(kernel, reference, randn(8, 32, 28, 28, dtype=torch.float32))


def attorch_mish(verify):
    import attorch

    return verify(attorch.Mish(), nn.Mish(), randn(64, 1024, dtype=torch.float16))


def attorch_log_softmax(verify):
    import attorch

    return verify(attorch.LogSoftmax(dim=-1), nn.LogSoftmax(dim=-1), randn(128, 1000))


def attorch_linear_gelu(verify):
    import attorch

    kernel = attorch.Linear(384, 1536, act_func="gelu", device=DEVICE, dtype=torch.float16)
    reference = LinearGELU(384, 1536).to(DEVICE, torch.float16)
    return verify(kernel, reference, randn(2, 197, 384, dtype=torch.float16))


def attorch_conv2d(verify):
    import attorch

    kernel = attorch.Conv2d(32, 64, 3, padding=1, device=DEVICE, dtype=torch.float16)
    reference = nn.Conv2d(32, 64, 3, padding=1, device=DEVICE, dtype=torch.float16)
    return verify(kernel, reference, randn(4, 32, 28, 28, dtype=torch.float16))


def attorch_cross_entropy(verify):
    import attorch

    logits, targets = randn(128, 1000, dtype=torch.float32), torch.randint(1000, (128,), device=DEVICE)
    return verify(attorch.CrossEntropyLoss(), nn.CrossEntropyLoss(), logits, targets)


def attorch_huber_loss(verify):
    import attorch

    predictions, targets = randn(256, 100, dtype=torch.float32), randn(256, 100, dtype=torch.float32, grad=False)
    return verify(attorch.HuberLoss(), nn.HuberLoss(), predictions, targets)
