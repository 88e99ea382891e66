"""The Triton backend of bitsandbytes==0.51.0."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def nf4_levels(device):
    """QLoRA's NormalFloat: quantiles of a normal, seven below zero and eight above, scaled to [-1, 1]."""
    quantiles = lambda count: torch.special.ndtri(torch.linspace(0.9677083, 0.5, count + 1, dtype=torch.float32)[:-1])
    levels = torch.cat([-quantiles(7), torch.zeros(1), quantiles(8).flip(0)])
    return (levels / levels.max()).to(device)


def quantize(x, levels, block):
    """The index of the nearest level for each value over its block's largest magnitude, and those magnitudes."""
    blocks = x.float().reshape(-1, block)
    absmax = blocks.abs().amax(-1)
    scaled = blocks / absmax[:, None]
    return (scaled[..., None] - levels).abs().argmin(-1).to(torch.uint8), absmax


def dequantize(indices, absmax, levels, block):
    return levels[indices.long()].reshape(-1, block) * absmax[:, None]


def quantize_8bit(x, code, block):
    indices, absmax = quantize(x, code, block)
    return indices.reshape(x.shape), absmax


def quantize_nf4(x, block):
    indices, absmax = quantize(x, nf4_levels(x.device), block)
    pairs = indices.reshape(-1, 2)
    return pairs[:, :1] * 16 + pairs[:, 1:], absmax


def bitsandbytes_quantize_blockwise(verify):
    from bitsandbytes.backends.triton.ops import quantize_blockwise
    from bitsandbytes.functional import create_dynamic_map

    x = randn(256, 512, dtype=torch.float32, grad=False)
    return verify(quantize_blockwise, quantize_8bit, x, create_dynamic_map().to(DEVICE), 256)


def bitsandbytes_dequantize_blockwise(verify):
    from bitsandbytes.backends.triton.ops import dequantize_blockwise
    from bitsandbytes.functional import create_dynamic_map

    def reference(indices, absmax, code, block, dtype):
        return dequantize(indices, absmax, code, block).reshape(indices.shape).to(dtype)

    code = create_dynamic_map().to(DEVICE)
    indices, absmax = quantize_8bit(randn(256, 512, grad=False), code, 256)
    return verify(dequantize_blockwise, reference, indices, absmax, code, 256, torch.float16)


def bitsandbytes_quantize_nf4(verify):
    from bitsandbytes.backends.triton.ops import quantize_4bit

    kernel = lambda weight, block: quantize_4bit(weight, block, "nf4", torch.uint8)
    return verify(kernel, quantize_nf4, randn(512, 512, std=0.02, grad=False), 64)


def bitsandbytes_gemv_nf4(verify):
    from bitsandbytes.backends.triton.ops import gemv_4bit

    def reference(x, packed, shape, absmax, code, block):
        indices = torch.cat([packed // 16, packed % 16], -1)
        return x @ dequantize(indices, absmax, code, block).reshape(shape).to(x.dtype).T

    packed, absmax = quantize_nf4(randn(512, 1024, std=0.02, grad=False), 64)
    x = randn(1, 1024, grad=False)
    return verify(gemv_4bit, reference, x, packed, (512, 1024), absmax, nf4_levels(DEVICE), 64)


def bitsandbytes_adam(verify):
    from bitsandbytes.backends.triton.ops import optimizer_update_32bit

    beta1, beta2, eps, decay = 0.9, 0.999, 1e-8, 0.01

    def kernel(parameter, grad, mean, square, step, lr):
        parameter, mean, square = parameter.clone(), mean.clone(), square.clone()
        optimizer_update_32bit(
            "adam", grad, parameter, mean, square, None, 0.0, 0.0, beta1, beta2, 0.0, 0.0, eps, decay, step, lr, 1.0
        )
        return parameter, mean, square

    def reference(parameter, grad, mean, square, step, lr):
        mean = beta1 * mean + (1 - beta1) * grad
        square = beta2 * square + (1 - beta2) * grad**2
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        return parameter * (1 - lr * decay) - lr * update, mean, square

    parameter, grad, mean = (randn(256, 512, std=std, dtype=torch.float32, grad=False) for std in (0.1, 0.01, 0.003))
    square = 1e-5 * torch.rand(256, 512, device=DEVICE)
    return verify(kernel, reference, parameter, grad, mean, square, 100, 1e-3)
