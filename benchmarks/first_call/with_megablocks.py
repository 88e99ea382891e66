"""MegaBlocks' Triton kernels (github.com/databricks/megablocks at 78eea65fda01e638af36ae38853bc51efb04a4b4)."""

import torch

from benchmarks.first_call.inputs import randn


def megablocks_scatter(verify):
    from megablocks.ops.scatter import scatter

    def kernel(x, experts, weights, expert_count):
        bin_ids, indices = experts.flatten().sort(stable=True)
        bins = torch.bincount(bin_ids, minlength=expert_count).cumsum(0)
        return scatter(x, indices.int(), bin_ids.int(), weights.flatten(), bins.int(), experts.shape[1])

    def reference(x, experts, weights, expert_count):
        rows = experts.flatten().argsort(stable=True).argsort().view_as(experts)
        return (x[rows] * weights[..., None]).sum(1)

    x = randn(256, 512)  # the experts' outputs, sorted by expert
    weights, experts = randn(128, 8, grad=False).softmax(-1).topk(2)
    return verify(kernel, reference, x, experts, weights.requires_grad_(), 8)
