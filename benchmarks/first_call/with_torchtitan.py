"""torchtitan's grouped norm (torchtitan==0.5.0)."""

import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def torchtitan_grouped_rms_norm(verify):
    from torchtitan_recipes.overrides.flash_next_grouped_rms_norm import grouped_offset_rms_norm

    kernel = lambda x, weight, eps, group: grouped_offset_rms_norm(x, weight, eps=eps, group_size=group)

    def reference(x, weight, eps, group):
        normed = F.rms_norm(x.float().unflatten(-1, (-1, group)), (group,), eps=eps).flatten(-2)
        return (normed * (1 + weight.float())).to(x.dtype)

    return verify(kernel, reference, randn(96, 1024), randn(1024, std=0.1), 1e-6, 256)
