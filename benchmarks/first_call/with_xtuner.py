"""XTuner's Triton kernels (github.com/InternLM/xtuner at b934f462095c1e750229de35367c50ae36caa786)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def xtuner_grouped_gemm(verify):
    from xtuner.v1.ops.moe.cuda.group_gemm import triton_group_gemm

    def reference(x, weights, counts):
        return torch.cat(
            [F.linear(rows, weight) for rows, weight in zip(x.split(counts.tolist()), weights, strict=True)]
        )

    counts = torch.tensor([100, 37, 200, 47], device=DEVICE)
    return verify(triton_group_gemm, reference, randn(384, 256), randn(4, 512, 256, std=0.05), counts)


def xtuner_sink_attention(verify):
    from xtuner.v1.ops.flash_attn.flash_sink_varlen_attn_gpt_oss import flash_sink_attn_varlen_func

    kernel = lambda q, k, v, sinks, offsets, window: flash_sink_attn_varlen_func(q, k, v, sinks, offsets, window)[0]

    def reference(q, k, v, sinks, offsets, window):
        steps = torch.arange(len(q), device=q.device)
        sequences = torch.bucketize(steps, offsets, right=True)
        ages = steps[:, None] - steps
        visible = (sequences[:, None] == sequences) & (ages >= 0) & (ages < window)
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = torch.einsum("thd,shd->hts", q.float(), k) * q.shape[-1] ** -0.5
        sinks = sinks.float()[:, None, None].expand(-1, len(q), 1)
        weights = torch.cat([scores.masked_fill(~visible, -torch.inf), sinks], -1).softmax(-1)[..., :-1]
        return torch.einsum("hts,shd->thd", weights, v).to(q.dtype)

    offsets = torch.tensor([0, 200, 290, 384], dtype=torch.int32, device=DEVICE)
    return verify(kernel, reference, randn(384, 8, 64), randn(384, 2, 64), randn(384, 2, 64), randn(8), offsets, 128)


def xtuner_rms_norm(verify):
    from xtuner.model.modules.dispatch.triton_kernels.rms_norm import rms_norm

    reference = lambda x, weight, eps: F.rms_norm(x, x.shape[-1:], weight, eps)
    return verify(rms_norm, reference, randn(2, 64, 1024), randn(1024), 1e-6)


def xtuner_rotary(verify):
    from xtuner.model.modules.dispatch.triton_kernels.rotary import apply_rotary_emb

    def reference(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    frequencies = 10000 ** -(torch.arange(32, device=DEVICE) / 32)
    angles = torch.outer(torch.arange(64, device=DEVICE), frequencies).repeat(1, 2)
    return verify(apply_rotary_emb, reference, randn(2, 64, 4, 64), angles.cos().bfloat16(), angles.sin().bfloat16())
