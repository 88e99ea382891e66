"""EleutherAI's sparse decoder (eai-sparsify==1.3.3)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def sparsify_embedding_bag(verify):
    from sparsify.xformers import xformers_embedding_bag

    reference = lambda indices, table, weights: F.embedding_bag(indices, table, per_sample_weights=weights, mode="sum")
    weights, indices = randn(64, 512, dtype=torch.float32, grad=False).topk(8)
    table = randn(512, 192, dtype=torch.float32)
    return verify(xformers_embedding_bag, reference, indices, table, weights.requires_grad_())
