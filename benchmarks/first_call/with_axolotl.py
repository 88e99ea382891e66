"""Axolotl's Triton kernels (axolotl==0.21.0)."""

import torch

from benchmarks.first_call.inputs import DEVICE, randn


def axolotl_indexer_scores(verify):
    from axolotl.integrations.kernels.libs.dsv4.indexer import indexer_scores

    def reference(q, keys, head_weights, scale):
        scores = torch.einsum("bshd,btd->bsht", q.float(), keys.float()).relu()
        return scale * (scores * head_weights[..., None]).sum(2)

    q, keys = randn(2, 128, 8, 128, grad=False), randn(2, 32, 128, grad=False)
    return verify(indexer_scores, reference, q, keys, randn(2, 128, 8, dtype=torch.float32, grad=False), 128**-0.5)


def axolotl_gated_pool(verify):
    from axolotl.integrations.kernels.libs.dsv4.gated_pool import gated_softmax_pool

    reference = lambda values, gate: (gate.float().softmax(-2) * values).sum(-2)
    return verify(gated_softmax_pool, reference, randn(2, 32, 8, 128), randn(2, 32, 8, 128))


def axolotl_sinkgd(verify):
    from axolotl.utils.optimizers.sinkgd_triton import fused_sinkgd_step

    def kernel(weight, gradient, lr, weight_decay, rounds, eps):
        fused_sinkgd_step(weight, gradient, lr, weight_decay, rounds, eps)
        return weight

    def reference(weight, gradient, lr, weight_decay, rounds, eps):
        step = gradient
        for dim in [-1, -2] * rounds:
            step = step.shape[dim] ** 0.5 * torch.nn.functional.normalize(step, dim=dim, eps=eps)
        return (1 - lr * weight_decay) * weight - lr * step

    weight, gradient = (randn(256, 512, std=0.02, dtype=torch.float32, grad=False) for _ in range(2))
    return verify(kernel, reference, weight, gradient, 1e-3, 0.01, 5, 1e-8)


def axolotl_token_log_probs(verify):
    from axolotl.core.trainers.ebft.kernels import fused_log_softmax_gather

    reference = lambda logits, tokens: logits.float().log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)
    tokens = torch.randint(4096, (2, 32), device=DEVICE)
    return verify(fused_log_softmax_gather, reference, randn(2, 32, 4096, grad=False), tokens)
