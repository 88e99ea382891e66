"""Faults that torchao's history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call.inputs import DEVICE, TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

fixed = partial(fixed_in, "ao", "torchao")


@fixed(
    "a6be48f70ee5e8b4fbe6bb248ec4cdb3f68f1d71",
    "The scales of a whole block of rows were stored, over the next column's and past the end when the rows do not "
    "fill the last block.",
    parts=("prototype/blockwise_fp8_training/kernels.py",),
    stand_ins={
        "float8/config.py": "from torch import float8_e4m3fn as e4m3_dtype",
        "prototype/moe_training/utils.py": "_is_column_major = _is_row_major = None",
    },
)
def torchao_fp8_groups(verify):
    from torchao.prototype.blockwise_fp8_training.kernels import triton_fp8_blockwise_act_quant_lhs

    def reference(x):
        groups = x.unflatten(1, (-1, 128))
        scales = (448 / groups.abs().amax(-1).double().clamp(min=1e-12)).float()
        return (groups.float() * scales[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn), 1 / scales

    return verify(lambda x: triton_fp8_blockwise_act_quant_lhs(x), reference, randn(TOKENS, WIDTH, grad=False))


@fixed(
    "f33cff7053530506d11085eb18e6b93f5e224faf",
    "Loads and stores had no mask, and went past the end when a row is not a whole number of groups.",
    parts=("prototype/galore/kernels/quant.py",),
)
def torchao_dequantisation(verify):
    from torchao.prototype.galore.kernels.quant import triton_dequant_blockwise

    def reference(codes, levels, scales, size):
        return (levels[codes.long()].reshape(len(scales), size) * scales[:, None]).reshape(codes.shape)

    size = 64
    codes = torch.randint(256, (TOKENS, WIDTH), dtype=torch.uint8, device=DEVICE)
    levels, scales = torch.linspace(-1, 1, 256, device=DEVICE), torch.rand(codes.numel() // size, device=DEVICE)
    return verify(triton_dequant_blockwise, reference, codes, levels, scales, size)
