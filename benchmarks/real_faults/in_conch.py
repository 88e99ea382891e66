"""Faults that Conch's history has mended, each with the call that a user would have typed."""

import torch
import torch.nn.functional as F

from benchmarks.first_call import references
from benchmarks.first_call.inputs import DEVICE, randn
from benchmarks.real_faults.fixes import fixed_in

CONCH = ("conch", "conch")
PAGE = 16  # the tokens in a page of the cache


def _prompts():
    """Queries, keys and values of [batch, time, heads, dim]."""
    return [randn(2, 128, 4, 64, grad=False) for _ in range(3)]


def _pages(x):
    """[batch, time, heads, dim] as a cache of [pages, PAGE, heads, dim]."""
    return F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % PAGE)).reshape(-1, PAGE, *x.shape[2:]).contiguous()


def _layout(k):
    """Each sequence's pages, its length, and the bounds of the sequences when they lie end to end."""
    batch, time = k.shape[:2]
    table = torch.arange(batch * -(-time // PAGE), dtype=torch.int32, device=k.device).view(batch, -1)
    lengths = torch.full((batch,), time, dtype=torch.int32, device=k.device)
    return table, lengths, time * torch.arange(batch + 1, dtype=torch.int32, device=k.device)


def _causal_attention(q, k, v):
    return references.attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)


@fixed_in(
    *CONCH,
    "3b310ab9bdfe4cea9744d16bb5c48f17c86f07a9",
    "The sorted copy of the boxes was read with the original's stride, which shows on boxes that are not contiguous, "
    "and threads raced on which boxes were still kept.",
)
def conch_nms(verify):
    from conch.ops.vision.nms import nms

    def reference(boxes, scores, threshold):
        order = scores.argsort(descending=True, stable=True)
        low, high = boxes[order].chunk(2, -1)
        shared = (torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)).clamp(min=0).prod(-1)
        areas = (high - low).prod(-1)
        overlaps = (shared / (areas[:, None] + areas - shared) > threshold).triu(1)
        kept = torch.ones_like(order, dtype=torch.bool)
        for i in range(len(order)):
            kept = kept & ~(overlaps[i] & kept[i])
        return order[kept]

    corners, sides = 100 * torch.rand(2, 100, 2, device=DEVICE)
    return verify(nms, reference, torch.cat([corners, corners + sides], -1), torch.rand(100, device=DEVICE), 0.5)


@fixed_in(
    *CONCH,
    "9534c72869efd9c369a6da5d2ac27826ee56980c",
    "The indices of the query's and the cache's splits were exchanged, so queries past the first chunk of a sequence "
    "got no output.",
)
def conch_varlen_attention(verify):
    from conch.ops.attention.varlen_attention import varlen_attention

    def kernel(q, k, v):
        (table, lengths, bounds), time = _layout(k), k.shape[1]
        y = varlen_attention(q.flatten(0, 1), _pages(k), _pages(v), bounds, time, lengths, time, table, causal=True)
        return y.reshape(q.shape)

    return verify(kernel, _causal_attention, *_prompts())


@fixed_in(
    *CONCH,
    "2d482bc238fa47947b4c52a904493e8e69522089",
    "Under a causal mask, the merge left out splits of the cache that begin inside a chunk of queries, on sequences "
    "longer than a page.",
)
def conch_early_varlen_attention(verify):
    from conch.ops.attention.varlen_attention import varlen_attention

    def kernel(q, k, v):
        (table, lengths, bounds), time = _layout(k), k.shape[1]
        keys, values = (_pages(x).transpose(1, 2).contiguous() for x in (k, v))
        y = varlen_attention(q.flatten(0, 1), keys, values, table, lengths, bounds, bounds, time, time, causal=True)
        return y.reshape(q.shape)

    return verify(kernel, _causal_attention, *_prompts())
