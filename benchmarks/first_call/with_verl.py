"""verl's Triton kernels (verl==0.9.1)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def verl_linear_cross_entropy(verify):
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    def reference(hidden, weight, tokens):
        log_probs = (hidden.float() @ weight.float().T).log_softmax(-1)
        return log_probs.gather(1, tokens[:, None]).squeeze(1), -(log_probs.exp() * log_probs).sum(1)

    tokens = torch.randint(4096, (128,), device=DEVICE)
    return verify(linear_cross_entropy, reference, randn(128, 512), randn(4096, 512, std=0.05), tokens)
