"""AutoAWQ's Triton GEMM (github.com/casper-hansen/AutoAWQ at 88e4c76b20755db275574e6a03c83c84ba3bece5)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def awq_gemm(verify):
    from awq.modules.triton.gemm import awq_gemm_triton

    def unpacked(words):
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], device=words.device)
        return (words[..., None] >> shifts & 15).flatten(1)

    def reference(x, codes, scales, zeros):
        group = len(codes) // len(scales)
        steps = unpacked(codes) - unpacked(zeros).repeat_interleave(group, 0)
        return x @ (steps * scales.repeat_interleave(group, 0))

    kernel = lambda x, codes, scales, zeros: awq_gemm_triton(x, codes, scales, zeros, split_k_iters=8)
    codes, zeros = (torch.randint(-(2**31), 2**31, (rows, 32), dtype=torch.int32, device=DEVICE) for rows in (512, 4))
    scales = (0.005 + 0.01 * torch.rand(4, 256, device=DEVICE)).half()
    return verify(kernel, reference, randn(16, 512, dtype=torch.float16, grad=False), codes, scales, zeros)
