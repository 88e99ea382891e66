"""FBGEMM's Triton kernels (github.com/pytorch/FBGEMM at 71d6f8b229d964e61cac24df9bbd2ffcc4b4d378)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn

ROWS, LONGEST = 150, 64


def row_offsets():
    return torch.tensor([0, 40, 104, 117, ROWS], device=DEVICE)


def sequences(x, offsets):
    return x.split(offsets.diff().tolist())


def fbgemm_jagged_attention(verify):
    from fbgemm_gpu.sll.triton.triton_jagged_flash_attention_basic import jagged_flash_attention_basic

    def reference(q, k, v, offsets, longest):
        parts = zip(*(sequences(x.float(), offsets) for x in (q, k, v)), strict=True)
        return torch.cat([(q @ k.T).softmax(-1) @ v / longest for q, k, v in parts]).to(q.dtype)

    q, k, v = randn(ROWS, 32, std=0.5), randn(ROWS, 32, std=0.5), randn(ROWS, 32)
    return verify(jagged_flash_attention_basic, reference, q, k, v, row_offsets(), LONGEST)


def fbgemm_jagged_dense_bmm(verify):
    from fbgemm_gpu.sll.triton.triton_jagged_bmm import jagged_dense_bmm

    def kernel(x, matrices, offsets, longest):
        return jagged_dense_bmm(x, matrices, offsets, longest, allow_tf32=False, use_fbgemm_kernel=False)

    def reference(x, matrices, offsets, longest):
        return torch.cat([rows @ matrix for rows, matrix in zip(sequences(x, offsets), matrices, strict=True)])

    x, matrices = randn(ROWS, 64, dtype=torch.float32), randn(4, 64, 128, std=0.1, dtype=torch.float32)
    return verify(kernel, reference, x, matrices, row_offsets(), LONGEST)


def fbgemm_jagged_softmax(verify):
    from fbgemm_gpu.sll.triton.triton_jagged_softmax import jagged_softmax

    kernel = lambda x, offsets, longest: jagged_softmax(x, offsets, longest, use_fbgemm_kernel=False)
    reference = lambda x, offsets, longest: torch.cat([rows.softmax(0) for rows in sequences(x, offsets)])
    return verify(kernel, reference, randn(ROWS, 16, dtype=torch.float32), row_offsets(), LONGEST)


def fbgemm_quantize_fp8_rows(verify):
    from fbgemm_gpu.experimental.gemm.triton_gemm.fp8_gemm import triton_quantize_fp8_row

    def reference(x):
        scale = x.float().abs().amax(-1).clamp(min=1e-12) / 448
        return (x.float() / scale[..., None]).to(torch.float8_e4m3fn), scale

    return verify(triton_quantize_fp8_row, reference, randn(128, 1024, grad=False))


def fbgemm_gather_scale_tokens(verify):
    from fbgemm_gpu.experimental.gen_ai.moe.gather_scatter import gather_scale_dense_tokens

    reference = lambda x, tokens, experts, scores: x[tokens] * scores[tokens, experts][:, None]
    scores = randn(64, 8, grad=False).sigmoid()
    experts, tokens = scores.argmax(1).sort()
    return verify(gather_scale_dense_tokens, reference, randn(64, 1024, grad=False), tokens, experts, scores)


def fbgemm_silu_mul(verify):
    from fbgemm_gpu.experimental.gen_ai.moe.activation import silu_mul

    reference = lambda gate, up: F.silu(gate) * up
    return verify(silu_mul, reference, randn(128, 1024, grad=False), randn(128, 1024, grad=False))
