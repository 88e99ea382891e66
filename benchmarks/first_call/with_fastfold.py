"""FastFold's Triton layer norm (github.com/hpcaitech/FastFold at eba496808a91bbcd9661cf832349a418b197015f)."""

import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def fastfold_layer_norm(verify):
    from fastfold.model.fastnn.kernel.triton.layer_norm import LayerNormTritonFunc

    kernel = lambda x, weight, bias, eps: LayerNormTritonFunc.apply(x, x.shape[-1:], weight, bias, eps)
    reference = lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return verify(kernel, reference, randn(1, 16, 16, 128), randn(128), randn(128), 1e-5)
