"""RWKV in Triton (github.com/codekansas/rwkv at f5d882731c31c2082d7cb0b58eacec0b8e858091)."""

import torch

from benchmarks.first_call.inputs import randn


def rwkv_wkv(verify):
    from rwkv.triton.wkv.eps import wkv_triton_with_eps

    def kernel(log_decay, bonus, k, v):
        return wkv_triton_with_eps(log_decay, bonus, k, v, k.new_zeros(len(k), 3, 1, k.shape[2]))[0]

    def reference(log_decay, bonus, k, v):
        outputs = []
        for t in range(k.shape[1]):
            ages = torch.arange(t - 1, -1, -1, device=k.device)[:, None]
            logits = torch.cat([k[:, :t] + ages * log_decay, k[:, t : t + 1] + bonus], 1)
            outputs.append((logits.softmax(1) * v[:, : t + 1]).sum(1))
        return torch.stack(outputs, 1)

    log_decay = -randn(128, dtype=torch.float32, grad=False).exp()
    k, v = (randn(2, 32, 128, dtype=torch.float32) for _ in range(2))
    return verify(kernel, reference, log_decay.requires_grad_(), randn(128, dtype=torch.float32), k, v)
