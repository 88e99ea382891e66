"""OLMo-core's expert routing (github.com/allenai/OLMo-core at fa6c5014c9f6e9ee789da2d9c20d5126fee8df0d)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn

EXPERTS = 8


def choices():
    return torch.rand(64, EXPERTS, device=DEVICE).topk(2).indices


def sorted_by_expert(chosen):
    experts, order = chosen.flatten().sort(stable=True)
    return order.int(), experts.int(), experts.bincount(minlength=EXPERTS).cumsum(0).int()


def olmo_combine(verify):
    from olmo_core.ops.moe import scatter

    def kernel(outputs, weights, chosen):
        order, experts, ends = sorted_by_expert(chosen)
        return scatter(outputs, order, experts, weights.flatten(), ends, chosen.shape[1])

    def reference(outputs, weights, chosen):
        places = chosen.flatten().argsort(stable=True).argsort().view_as(chosen)
        return (outputs.float()[places] * weights[..., None]).sum(1).to(outputs.dtype)

    weights = randn(64, 2, grad=False).softmax(-1).requires_grad_()
    return verify(kernel, reference, randn(128, 256), weights, choices())


def olmo_dispatch_with_capacity(verify):
    from olmo_core.ops.moe import binned_gather

    def kernel(x, chosen, capacity):
        order, _, ends = sorted_by_expert(chosen)
        return binned_gather(x, order, ends, capacity, chosen.shape[1])

    def reference(x, chosen, capacity):
        admitted = (x[(chosen == expert).nonzero()[:capacity, 0]] for expert in range(EXPERTS))
        return torch.stack([F.pad(rows, (0, 0, 0, capacity - len(rows))) for rows in admitted])

    return verify(kernel, reference, randn(64, 256), choices(), 16)
