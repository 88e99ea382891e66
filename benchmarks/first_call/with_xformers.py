"""xFormers' Triton ops (xformers==0.0.32.post2)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def xformers_scaled_index_add(verify):
    from xformers.ops.indexing import scaled_index_add

    def reference(x, index, source, scaling, alpha):
        return x.float().index_add(0, index, source.float() * scaling.float(), alpha=alpha).to(x.dtype)

    kernel = lambda x, index, source, scaling, alpha: scaled_index_add(x.clone(), index, source, scaling, alpha)
    x, source, scaling = (randn(*shape, dtype=torch.float16) for shape in [(16, 50, 384), (10, 50, 384), (384,)])
    return verify(kernel, reference, x, torch.randperm(16, device=DEVICE)[:10], source, scaling, 0.7)


def xformers_index_select_cat(verify):
    from xformers.ops.indexing import index_select_cat

    kernel = lambda a, b, rows_a, rows_b: index_select_cat([a, b], [rows_a, rows_b])
    reference = lambda a, b, rows_a, rows_b: torch.cat([a[rows_a].flatten(), b[rows_b].flatten()])
    a, b = randn(48, 1536, dtype=torch.float16), randn(24, 768, dtype=torch.float16)
    rows_a, rows_b = torch.randperm(48, device=DEVICE)[:28], torch.randperm(24, device=DEVICE)[:14]
    return verify(kernel, reference, a, b, rows_a, rows_b)
