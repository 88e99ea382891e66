"""The example tensors of a unit test."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 256
HIDDEN = (4, 64, WIDTH)  # batch, time, width
TOKENS = 64
VOCABULARY = 1000


def randn(*shape, std=1.0, dtype=torch.bfloat16, grad=True):
    return (std * torch.randn(shape, device=DEVICE)).to(dtype).requires_grad_(grad)


def labels():
    return torch.randint(VOCABULARY, (TOKENS,), device=DEVICE)


def placed(module):
    """`module` in bfloat16 on the device."""
    return module.to(DEVICE, torch.bfloat16)
