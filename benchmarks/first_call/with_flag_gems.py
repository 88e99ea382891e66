"""FlagGems' Triton ops (flag-gems==5.0.2)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def flag_gems_conv2d(verify):
    from flag_gems.ops.conv2d import conv2d

    kernel = lambda x, weight, bias: conv2d(x, weight, bias, padding=1)
    reference = lambda x, weight, bias: F.conv2d(x, weight, bias, padding=1)
    x, weight = randn(2, 16, 16, 16, dtype=torch.float16), randn(32, 16, 3, 3, std=0.1, dtype=torch.float16)
    return verify(kernel, reference, x, weight, randn(32, dtype=torch.float16))


def flag_gems_weight_norm(verify):
    from flag_gems.fused.weight_norm import weight_norm

    reference = lambda direction, length: length * direction / direction.norm(dim=1, keepdim=True)
    return verify(weight_norm, reference, randn(256, 512, dtype=torch.float32), randn(256, 1, dtype=torch.float32))


def flag_gems_topk(verify):
    from flag_gems.ops.topk import topk

    return verify(topk, lambda x, k: tuple(x.topk(k)), randn(32, 1000, dtype=torch.float32, grad=False), 5)


def flag_gems_gelu_and_mul(verify):
    from flag_gems.fused.gelu_and_mul import gelu_and_mul

    return verify(gelu_and_mul, lambda gate, up: F.gelu(gate) * up, randn(4, 64, 512), randn(4, 64, 512))


def flag_gems_cumsum(verify):
    from flag_gems.ops.cumsum import cumsum

    return verify(cumsum, torch.cumsum, randn(16, 2048, dtype=torch.float32, grad=False), 1)


def flag_gems_rope(verify):
    from flag_gems.fused.rotary_embedding import apply_rotary_pos_emb

    def reference(q, k, cos, sin, positions):
        cos, sin = cos[positions][:, :, None].float(), sin[positions][:, :, None].float()

        def rotate(x):
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)

        return rotate(q), rotate(k)

    q, k = randn(2, 64, 8, 64, grad=False), randn(2, 64, 2, 64, grad=False)
    angles = torch.outer(torch.arange(512, device=DEVICE), 10000 ** -(torch.arange(32, device=DEVICE) / 32))
    cos, sin, positions = angles.cos().to(q.dtype), angles.sin().to(q.dtype), torch.arange(64, device=DEVICE)
    return verify(apply_rotary_pos_emb, reference, q, k, cos, sin, positions.repeat(2, 1))
