"""The Triton ops of flash_attn (github.com/Dao-AILab/flash-attention at 0251105a2fb19d2957484b7f023cd8c115286ced)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def rotary_tables(positions, dim, dtype):
    frequencies = 10000 ** -(torch.arange(0, dim, 2, device=DEVICE) / dim)
    angles = torch.arange(positions, device=DEVICE)[:, None] * frequencies
    return angles.cos().to(dtype), angles.sin().to(dtype)


def flash_attn_layer_norm(verify):
    from flash_attn.ops.triton.layer_norm import layer_norm_fn

    kernel = lambda x, weight, bias, eps: layer_norm_fn(x, weight, bias, eps=eps)
    reference = lambda x, weight, bias, eps: F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    x, weight, bias = (randn(*shape, dtype=torch.float16) for shape in [(4, 256, 1024), (1024,), (1024,)])
    return verify(kernel, reference, x, weight, bias, 1e-5)


def flash_attn_add_rms_norm(verify):
    from flash_attn.ops.triton.layer_norm import rms_norm_fn

    def kernel(x, residual, weight):
        return rms_norm_fn(x, weight, None, residual=residual, eps=1e-6, prenorm=True, residual_in_fp32=True)

    def reference(x, residual, weight):
        total = x.float() + residual
        normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
        return (normed * weight).to(x.dtype), total

    return verify(kernel, reference, randn(2, 256, 2048), randn(2, 256, 2048, dtype=torch.float32), randn(2048))


def flash_attn_layer_norm_linear(verify):
    from flash_attn.ops.triton.layer_norm import layer_norm_linear_fn

    def reference(x, norm_weight, norm_bias, weight, bias):
        return F.linear(F.layer_norm(x, x.shape[-1:], norm_weight, norm_bias, 1e-6), weight, bias)

    x, weight = randn(4, 128, 512), randn(1536, 512, std=0.02)
    return verify(layer_norm_linear_fn, reference, x, randn(512), randn(512), weight, randn(1536, std=0.02))


def flash_attn_cross_entropy(verify):
    from flash_attn.losses.cross_entropy import CrossEntropyLoss

    kernel = CrossEntropyLoss(label_smoothing=0.1)
    reference = lambda logits, targets: F.cross_entropy(logits.float(), targets, label_smoothing=0.1)
    targets = torch.randint(50257, (128,), device=DEVICE)
    targets[-10:] = -100
    return verify(kernel, reference, randn(128, 50257), targets)


def flash_attn_cross_entropy_z_loss(verify):
    from flash_attn.ops.triton.cross_entropy import cross_entropy_loss

    def kernel(logits, targets, z_scale):
        return cross_entropy_loss(logits, targets, lse_square_scale=z_scale)[0]

    def reference(logits, targets, z_scale):
        logits = logits.float()
        return F.cross_entropy(logits, targets, reduction="none") + z_scale * logits.logsumexp(-1) ** 2

    logits, targets = randn(64, 32000, dtype=torch.float16), torch.randint(32000, (64,), device=DEVICE)
    return verify(kernel, reference, logits, targets, 1e-4)


def flash_attn_rotary(verify):
    from flash_attn.layers.rotary import apply_rotary_emb

    def reference(x, cos, sin):
        first, second = x.chunk(2, -1)
        cos, sin = cos[: x.shape[1], None], sin[: x.shape[1], None]
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

    return verify(apply_rotary_emb, reference, randn(2, 256, 8, 128), *rotary_tables(256, 128, torch.bfloat16))


def flash_attn_rotary_interleaved(verify):
    from flash_attn.layers.rotary import apply_rotary_emb

    def kernel(x, cos, sin, offsets):
        return apply_rotary_emb(x, cos, sin, interleaved=True, seqlen_offsets=offsets)

    def reference(x, cos, sin, offsets):
        positions = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        cos, sin = cos[positions][:, :, None].float(), sin[positions][:, :, None].float()
        even, odd = x[..., 0::2].float(), x[..., 1::2].float()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)

    x, offsets = randn(4, 100, 4, 64, dtype=torch.float16), torch.randint(400, (4,), device=DEVICE, dtype=torch.int32)
    return verify(kernel, reference, x, *rotary_tables(512, 64, torch.float16), offsets)
