"""EfficientViT's Triton norm (github.com/mit-han-lab/efficientvit at de7d7733cc0329f391b33f1f459271562ec27bd5)."""

import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def efficientvit_channel_rms_norm(verify):
    from efficientvit.models.nn.triton_rms_norm import TritonRMSNorm2dFunc

    def reference(x, weight, bias, eps):
        normed = F.rms_norm(x.float().movedim(1, -1), weight.shape, weight.float(), eps)
        return (normed + bias).movedim(-1, 1).to(x.dtype)

    return verify(TritonRMSNorm2dFunc.apply, reference, randn(2, 64, 16, 16), randn(64), randn(64), 1e-5)
