"""torchao's Triton kernels (torchao==0.18.0)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn

BLOCK = 128


def torchao_blockwise_fp8_matmul(verify):
    from torchao.kernel.blockwise_quantization import blockwise_fp8_gemm

    def reference(x, x_scales, weight, weight_scales):
        x = x.float() * x_scales.repeat_interleave(BLOCK, 1)
        weight = weight.float() * weight_scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
        return (x @ weight.T).bfloat16()

    x, weight = (randn(rows, 512, dtype=torch.float8_e4m3fn, grad=False) for rows in (64, 256))
    x_scales, weight_scales = torch.rand(64, 4, device=DEVICE), torch.rand(2, 4, device=DEVICE)
    return verify(blockwise_fp8_gemm, reference, x, x_scales, weight, weight_scales)


def torchao_int4_matmul(verify):
    from torchao.prototype.hqq.mixed_mm import pack_2xint4, triton_mixed_mm

    def reference(x, packed, scales, zeros, group):
        levels = torch.stack([packed & 15, packed >> 4], 1).flatten(0, 1)
        return x @ ((levels - zeros.repeat_interleave(group, 0)) * scales.repeat_interleave(group, 0))

    x = randn(64, 512, dtype=torch.float16, grad=False)
    packed = pack_2xint4(torch.randint(16, (512, 256), dtype=torch.uint8, device=DEVICE))
    scales, zeros = 0.02 * torch.rand(256, 4, device=DEVICE), 7 + torch.rand(256, 4, device=DEVICE)  # outputs, groups
    return verify(triton_mixed_mm, reference, x, packed, scales.half().T, zeros.half().T, 128)


def torchao_int8_matmul(verify):
    from torchao.prototype.quantized_training.int8_mm import scaled_int8_mm

    def reference(a, b, row_scales, column_scales):
        return (a.float() @ b.float() * row_scales[:, None] * column_scales).to(row_scales.dtype)

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE) for shape in [(128, 512), (512, 256)])
    row_scales, column_scales = ((0.01 * torch.rand(count, device=DEVICE)).bfloat16() for count in (128, 256))
    return verify(scaled_int8_mm, reference, a, b, row_scales, column_scales)


def torchao_quantize_fp8(verify):
    from torchao.kernel.blockwise_quantization import fp8_blockwise_act_quant

    def reference(x):
        blocks = x.float().unflatten(-1, (-1, BLOCK))
        scales = blocks.abs().amax(-1) / torch.finfo(torch.float8_e4m3fn).max
        return (blocks / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales

    return verify(fp8_blockwise_act_quant, reference, randn(64, 1024, grad=False))
