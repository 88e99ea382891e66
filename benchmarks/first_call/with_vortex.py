"""The Hyena kernels of Evo 2's Vortex (vtx==1.1.0)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def vortex_fft_convolution(verify):
    from vortex.ops.hcm_interface import hcm_fft_conv

    kernel = lambda x, taps, skip: hcm_fft_conv(x, taps, skip, None)

    def reference(x, taps, skip):
        past = F.pad(x.float(), (taps.shape[-1] - 1, 0))
        return (F.conv1d(past, taps.float().flip(-1), groups=len(taps)) + x.float() * skip[:, None]).to(x.dtype)

    taps, skip = randn(32, 1, 128, std=0.1, dtype=torch.float32, grad=False), randn(32, dtype=torch.float32, grad=False)
    return verify(kernel, reference, randn(2, 32, 512, dtype=torch.float32, grad=False), taps, skip)


def vortex_gated_short_convolution(verify):
    from vortex.ops.hcs_interface import hcs_conv

    def reference(before, after, x, taps, bias):
        past = F.pad(before.float() * x.float(), (taps.shape[-1] - 1, 0))
        return (after * F.conv1d(past, taps.float(), bias.float(), groups=len(taps))).to(x.dtype)

    streams = (randn(2, 64, 200, grad=False) for _ in range(3))
    return verify(hcs_conv, reference, *streams, randn(64, 1, 7, std=0.4, grad=False), randn(64, grad=False))
