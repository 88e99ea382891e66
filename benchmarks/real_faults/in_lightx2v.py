"""Faults that LightX2V's history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call.inputs import DEVICE, TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

PARTS = ("common/ops/mm/triton_kernels.py", "models/networks/wan/infer/triton_ops.py")
fixed = partial(fixed_in, "LightX2V", "lightx2v", parts=PARTS)


@fixed(
    "adc81a3ce7ce28867d2523980c33ed17652341b9",
    "A scale and a shift for each token, of [tokens, 1, width], were taken for a batch and refused.",
)
def lightx2v_modulation(verify):
    from lightx2v.models.networks.wan.infer.triton_ops import fuse_scale_shift_kernel

    def kernel(x, scale, shift):
        return fuse_scale_shift_kernel(x, scale, shift)

    def reference(x, scale, shift):
        return (x.float() * (1 + scale.float().transpose(0, 1)) + shift.float().transpose(0, 1)).to(x.dtype)

    scale, shift = (randn(TOKENS, 1, WIDTH, grad=False) for _ in range(2))
    return verify(kernel, reference, randn(1, TOKENS, WIDTH, grad=False), scale, shift)


@fixed(
    "522609ecc121b49c20d201b3f00c3dc052821bce",
    "The factors, the scales and the bias were loaded without masks, past their ends when a size does not fill the "
    "last block, which gives a wrong result if it is the inner one.",
)
def lightx2v_int8_linear(verify):
    from lightx2v.common.ops.mm.triton_kernels import int8_gemm_bias_triton

    def kernel(x, weight, bias, x_scales, weight_scales):
        return int8_gemm_bias_triton(x, weight, bias, x_scales, weight_scales, output_dtype=bias.dtype)

    def reference(x, weight, bias, x_scales, weight_scales):
        return (x.float() @ weight.float().T * x_scales[:, None] * weight_scales + bias.float()).to(bias.dtype)

    def quantised(x):
        scales = x.abs().amax(-1) / 127
        return (x / scales[:, None]).round().to(torch.int8), scales

    x, x_scales = quantised(torch.randn(TOKENS, WIDTH, device=DEVICE))
    weight, weight_scales = quantised(torch.randn(128, WIDTH, device=DEVICE) * WIDTH**-0.5)
    return verify(kernel, reference, x, weight, randn(128, grad=False), x_scales, weight_scales)
