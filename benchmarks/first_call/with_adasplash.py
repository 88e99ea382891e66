"""AdaSplash (adasplash==0.2.2)."""

import torch

from benchmarks.first_call.inputs import randn


def entmax15(scores):
    """`relu(scores / 2 - threshold) ** 2`, with the threshold at which a row sums to one."""
    halves = (scores - scores.detach().amax(-1, keepdim=True)) / 2
    with torch.no_grad():
        low = torch.full_like(halves[..., :1], -1.0)
        for step in range(1, 50):
            middle = low + 0.5**step
            low = torch.where((halves - middle).relu().square().sum(-1, keepdim=True) >= 1, middle, low)
    roots = (halves - low).relu()
    # One Newton step from the bisection's answer gives the threshold its gradient.
    threshold = low + (roots.square().sum(-1, keepdim=True) - 1) / (2 * roots.sum(-1, keepdim=True))
    return (halves - threshold).relu().square()


def adasplash_attention(verify):
    from adasplash import adasplash

    def reference(q, k, v):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return (entmax15(scores.masked_fill(future, -torch.inf)) @ v.float()).to(q.dtype)

    return verify(adasplash, reference, *(randn(2, 4, 128, 64) for _ in range(3)))


def adasplash_entmax(verify):
    from adasplash import triton_entmax

    return verify(triton_entmax, entmax15, randn(128, 256, dtype=torch.float32))
