"""Whisper's Triton median filter (openai-whisper==20250625)."""

import torch

from benchmarks.first_call.inputs import randn


def whisper_median_filter(verify):
    from whisper.triton_ops import median_filter_cuda

    reference = lambda x, width: x.unfold(-1, width, 1).median(-1).values
    return verify(median_filter_cuda, reference, randn(4, 20, 300, dtype=torch.float32, grad=False), 7)
