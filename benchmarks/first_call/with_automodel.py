"""NeMo Automodel's Triton kernels (nemo-automodel==0.7.0)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, VOCABULARY, randn


def automodel_lora(verify):
    from nemo_automodel.components._peft.lora import apply_memory_efficient_lora

    kernel = lambda x, down, up, scale: apply_memory_efficient_lora(x, down, up, scale, use_triton_kernel=True)
    reference = lambda x, down, up, scale: F.linear(F.linear(x, down), up) * scale
    return verify(kernel, reference, randn(2, 64, 256), randn(16, 256, std=0.05), randn(512, 16, std=0.05), 2.0)


def automodel_attention_residual(verify):
    from nemo_automodel.components.models.kimi_k3.situ import _AttnResTritonFunction

    def reference(stream, blocks, norm_weight, query, eps):
        entries = torch.cat([blocks, stream[:, None]], 1).float()
        scores = (F.rms_norm(entries, entries.shape[-1:], norm_weight.float(), eps) * query.float()).sum(-1)
        return (scores.softmax(1)[..., None] * entries).sum(1).to(stream.dtype)

    examples = randn(64, 512), randn(64, 3, 512), randn(512), randn(512, std=0.05), 1e-6
    return verify(_AttnResTritonFunction.apply, reference, *examples)


def automodel_situ(verify):
    from nemo_automodel.components.models.kimi_k3.situ import _DenseSiTUFunction

    def reference(x, gate_bound, up_bound):
        gate, up = x.float().chunk(2, -1)
        capped = lambda values, bound: bound * torch.tanh(values / bound)
        return (capped(gate, gate_bound) * gate.sigmoid() * capped(up, up_bound)).to(x.dtype)

    return verify(_DenseSiTUFunction.apply, reference, randn(4, 64, 1024), 4.0, 25.0)


def automodel_soft_cross_entropy(verify):
    from nemo_automodel.components.loss.triton.soft_cross_entropy import fused_soft_cross_entropy

    def reference(logits, targets, counted):
        losses = -(targets * logits.float().log_softmax(-1)).sum(-1, keepdim=True)
        return (losses * counted).sum() / counted.sum().clamp(min=1)

    targets = randn(2, 32, VOCABULARY, dtype=torch.float32, grad=False).softmax(-1)
    counted = torch.rand(2, 32, 1, device=DEVICE) < 0.8
    return verify(fused_soft_cross_entropy, reference, randn(2, 32, VOCABULARY), targets, counted)


def automodel_rope(verify):
    from nemo_automodel.components.models.common.rope_triton import apply_rope_triton

    def reference(x, angles):
        start = x.shape[-1] - 2 * angles.shape[-1]
        even, odd = x[..., start::2].float(), x[..., start + 1 :: 2].float()
        cos, sin = angles.cos()[:, :, None], angles.sin()[:, :, None]
        rotated = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
        return torch.cat([x[..., :start], rotated.to(x.dtype)], -1)

    frequencies = 10000 ** -(torch.arange(32, device=DEVICE) / 32)
    angles = torch.outer(torch.arange(64, device=DEVICE), frequencies).repeat(2, 1, 1)
    return verify(apply_rope_triton, reference, randn(2, 64, 8, 128), angles)


def automodel_sum_of_squares(verify):
    from nemo_automodel.components.training.triton.grad_norm import multi_tensor_sumsq

    kernel = lambda *gradients: multi_tensor_sumsq(gradients)
    reference = lambda *gradients: sum(gradient.double().square().sum() for gradient in gradients)
    return verify(kernel, reference, randn(512, 256, grad=False), randn(512, grad=False), randn(10, 512, grad=False))
