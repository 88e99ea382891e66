"""The Triton scans of accelerated-scan==0.3.1."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def recurrence(forget, inputs):
    state, states = torch.zeros_like(inputs[..., 0]), []
    for gate, token in zip(forget.unbind(-1), inputs.unbind(-1), strict=True):
        state = gate * state + token
        states.append(state)
    return torch.stack(states, -1)


def accelerated_scan_scalar(verify):
    from accelerated_scan.scalar import scan

    forget = torch.rand(2, 64, 512, device=DEVICE, requires_grad=True)
    return verify(scan, recurrence, forget, randn(2, 64, 512, dtype=torch.float32))


def accelerated_scan_complex(verify):
    from accelerated_scan.complex import scan

    shape = (2, 32, 256)
    radius, phase = 0.9 + 0.1 * torch.rand(shape, device=DEVICE), 2 * torch.pi * torch.rand(shape, device=DEVICE)
    inputs = torch.randn(shape, device=DEVICE, dtype=torch.complex64, requires_grad=True)
    return verify(scan, recurrence, torch.polar(radius, phase).requires_grad_(), inputs)
