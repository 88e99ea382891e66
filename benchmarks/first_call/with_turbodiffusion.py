"""TurboDiffusion's Triton norm (github.com/thu-ml/TurboDiffusion at aaecff54f819a646ad5e35b9bceb5b72ad16a144)."""

import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def turbodiffusion_modulated_rms_norm(verify):
    from ltx_distillation.fast_norm_kernels import fast_modulated_rms_norm

    kernel = lambda x, scale, shift, eps: fast_modulated_rms_norm(x, scale, shift, eps, fallback=None)

    def reference(x, scale, shift, eps):
        return (F.rms_norm(x.float(), x.shape[-1:], eps=eps) * (1 + scale.float()) + shift).to(x.dtype)

    scale, shift = (randn(2, 1, 2048, std=0.5, grad=False) for _ in range(2))
    return verify(kernel, reference, randn(2, 40, 2048, grad=False), scale, shift, 1e-6)
