"""TransformerEngine's Triton ops (github.com/NVIDIA/TransformerEngine at d0067d0da6cb01811b8072a7d304f0e00344ce2b)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def transformer_engine_sinkhorn(verify):
    from transformer_engine.pytorch.triton.mhc import mhc_fused_sinkhorn

    def reference(logits):
        for _ in range(20):
            logits = logits.log_softmax(-1).log_softmax(-2)
        return logits.exp()

    return verify(mhc_fused_sinkhorn, reference, randn(64, 2, 4, 4, dtype=torch.float32))


def transformer_engine_permute(verify):
    from transformer_engine.pytorch.permutation import moe_permute

    kernel = lambda x, routed: moe_permute(x, routed, int(routed.sum()))[0]
    reference = lambda x, routed: torch.cat([x[tokens.bool()] for tokens in routed.T])
    experts = torch.rand(128, 8, device=DEVICE).topk(2).indices
    routed = torch.zeros(128, 8, dtype=torch.int32, device=DEVICE).scatter(1, experts, 1)
    return verify(kernel, reference, randn(128, 512), routed)


def transformer_engine_cross_entropy(verify):
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    def reference(logits, targets, smoothing):
        return F.cross_entropy(logits.float().mT, targets, reduction="none", label_smoothing=smoothing)

    targets = torch.randint(8000, (2, 32), device=DEVICE)
    return verify(parallel_cross_entropy, reference, randn(2, 32, 8000), targets, 0.1)
