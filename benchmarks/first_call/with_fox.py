"""FoX's Triton kernels (github.com/zhixuan-lin/forgetting-transformer at 883f260c636e87971339749b0d8310004794a5cc)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def fox_attention(verify):
    from forgetting_transformer.ops.forgetting_attention import forgetting_attention

    def reference(q, k, v, log_gates):
        decay = log_gates.cumsum(1).mT
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
        scores = scores + (decay[..., None] - decay[..., None, :])
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -torch.inf).softmax(-1), v.float()).to(
            q.dtype
        )

    log_gates = F.logsigmoid(3 + torch.randn(2, 256, 4, device=DEVICE)).requires_grad_()
    return verify(forgetting_attention, reference, *(randn(2, 256, 4, 64) for _ in range(3)), log_gates)


def fox_token_shift(verify):
    from forgetting_transformer.model.forgetting_transformer.token_shift import token_shift

    def reference(x, of_previous, of_current):
        previous = F.pad(x, (0, 0, 0, 0, 1, 0))[:, :-1]
        return (of_previous[..., None] * previous + of_current[..., None] * x).to(x.dtype)

    share = torch.rand(2, 100, 4, device=DEVICE)
    return verify(token_shift, reference, randn(2, 100, 4, 64), (1 - share).requires_grad_(), share.requires_grad_())
