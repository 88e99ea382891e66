"""Lightning Attention (github.com/OpenNLPLab/lightning-attention at d15c38529bbd5c2c82b44ddda3cac885825aa873)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def lightning_attention(verify):
    from lightning_attn.ops.lightning_attn_interface import lightning_attn_func

    def reference(q, k, v, slopes):
        steps = torch.arange(q.shape[2], device=q.device)
        decay = (-slopes * (steps[:, None] - steps).clamp(min=0)).exp().tril()
        return ((q.float() @ k.float().mT * decay) @ v.float()).to(q.dtype)

    slopes = 2.0 ** -torch.arange(2, 10, 2, device=DEVICE).view(4, 1, 1)
    return verify(lightning_attn_func, reference, *(randn(2, 4, 256, 64, std=0.1) for _ in range(3)), slopes)


def lightning_simple_rms_norm(verify):
    from lightning_attn.ops.triton.srmsnorm import SimpleRMSNorm

    reference = lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6)
    return verify(SimpleRMSNorm(768), reference, randn(4, 32, 768))
