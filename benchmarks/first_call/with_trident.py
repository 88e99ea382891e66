"""Trident's Triton layers (github.com/kakaobrain/trident at 6c429c6b1a2d33711d964a9d643c2b4b1610afdf)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def trident_group_norm(verify):
    from trident.function import group_norm

    return verify(group_norm, F.group_norm, floats(4, 32, 100), 8, floats(32), floats(32))


def trident_prelu(verify):
    from trident.function import prelu

    return verify(prelu, F.prelu, floats(4, 32, 100), floats(32))


def trident_linear(verify):
    from trident.function import linear

    return verify(linear, F.linear, floats(2, 64, 128), floats(96, 128), floats(96))


def trident_batch_norm(verify):
    from trident.function import batch_norm

    def call(norm):
        return lambda x, mean, variance, weight, bias: norm(x, mean, variance, weight, bias, training=True)

    mean, variance = torch.zeros(32, device=DEVICE), torch.ones(32, device=DEVICE)
    return verify(call(batch_norm), call(F.batch_norm), floats(8, 32, 50), mean, variance, floats(32), floats(32))


def trident_layer_norm(verify):
    from trident.function import layer_norm

    return verify(layer_norm, F.layer_norm, floats(4, 16, 200), (200,), floats(200), floats(200))
