"""DeepSeek-V3's inference kernels (github.com/deepseek-ai/DeepSeek-V3 at 9b4e9788e4a3a731f7567338ed15d3ec549ce03b).

The repository is no package: its `inference/kernel.py` is expected in a folder named `deepseek_v3`.
"""

import torch

from benchmarks.first_call.inputs import DEVICE, randn

BLOCK = 128


def quantized(x):
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) / 448
    return (blocks / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales


def dequantized(weight, scales):
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return weight.float() * spread[: weight.shape[0], : weight.shape[1]]


def fp8_weight(rows, columns):
    scales = 0.001 * (1 + torch.rand(rows // BLOCK, columns // BLOCK, device=DEVICE))
    return randn(rows, columns, std=50, dtype=torch.float8_e4m3fn, grad=False), scales


def deepseek_fp8_gemm(verify):
    from deepseek_v3.kernel import fp8_gemm

    def reference(x, x_scales, weight, weight_scales):
        return (x.float() * x_scales.repeat_interleave(BLOCK, -1)) @ dequantized(weight, weight_scales).T

    return verify(fp8_gemm, reference, *quantized(randn(64, 512, grad=False)), *fp8_weight(256, 512))


def deepseek_quantize_activations(verify):
    from deepseek_v3.kernel import act_quant

    return verify(act_quant, quantized, randn(4, 32, 512, grad=False))


def deepseek_dequantize_weight(verify):
    from deepseek_v3.kernel import weight_dequant

    return verify(weight_dequant, dequantized, *fp8_weight(256, 512))
