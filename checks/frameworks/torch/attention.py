"""PyTorch's fused attention ops as the steps that such a kernel takes. On a GPU they have no float64 form."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from checks.frameworks.torch import private
from checks.frameworks.torch.ops import named_arguments, plain_name

_ALIGNED_AT_THE_END = (
    "_scaled_dot_product_flash_attention"  # its last query sees every key. The others' first sees one.
)
_MOST_SCORES = 2**25  # that are held at once. In float64, with a few draws, that is a gigabyte.


def as_formula(func: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    """A function that gives the op's first results, and its arguments. None for any other op, and with dropout."""
    name = plain_name(func)
    if not name.startswith("_scaled_dot_product"):
        return None
    given = named_arguments(func, args, kwargs)
    if given.get("dropout_p") or "query" not in given or "q_descale" in given:
        return None
    query, key, scale = given["query"], given["key"], given["scale"]
    ahead = 0 if given["is_causal"] else None  # how many keys a query sees beyond its own position
    if given["is_causal"] and name.removesuffix("_backward") == _ALIGNED_AT_THE_END:
        ahead = key.shape[-2] - query.shape[-2]
    mask = given.get("attn_mask", given.get("attn_bias"))
    common = [query, key, given["value"], mask, ahead, 1 / math.sqrt(query.shape[-1]) if scale is None else scale]
    if not name.endswith("_backward"):
        return _forward, common
    return _backward, [*common, args[0], given["out"], given.get("grad_input_mask", [False])[-1]]


def results_of(formula: Any, args: Any) -> int:
    """How many of the op's results a formula gives. The others are the kernel's notes for its backward pass."""
    if formula is _forward:
        return 1
    return 4 if args[-1] else 3


def _groups(query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice]]:
    """Some of the keys' heads, and the queries' heads that they serve."""
    shared = query.shape[1] // key.shape[1]
    scores = len(query) * shared * query.shape[2] * key.shape[2]
    count = max(_MOST_SCORES // max(scores, 1), 1)
    for first in range(0, key.shape[1], count):
        yield slice(first, first + count), slice(first * shared, (first + count) * shared)


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    """A head of keys or values for each head of queries."""
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _added_up(gradient: Tensor, like: Tensor) -> Tensor:
    return gradient if gradient.shape == like.shape else gradient.unflatten(1, (like.shape[1], -1)).sum(2)


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, heads: slice, ahead: int | None, scale: float) -> Tensor:
    scores = query @ _repeated(key, query).mT * scale
    if mask is not None:
        scores = scores + (mask[:, heads] if mask.ndim == 4 and mask.shape[1] > 1 else mask).to(scores.dtype)
    if ahead is not None:
        is_ahead = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1 + ahead)
        scores = scores.masked_fill(is_ahead, -math.inf)
    return private.safe_softmax(scores, -1)


def _forward(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *settings: Any) -> list[Tensor]:
    parts = []
    for own, heads in _groups(query, key):
        weights = _weights(query[:, heads], key[:, own], mask, heads, *settings)
        parts.append(weights @ _repeated(value[:, own], weights))
    return [torch.cat(parts, 1)]


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    ahead: int | None,
    scale: float,
    cotangent: Tensor,
    output: Tensor,
    for_the_mask: bool,
) -> list[Tensor]:
    """Each row's mean slope comes from the stored output, whose rounding therefore counts."""
    parts = []
    for own, heads in _groups(query, key):
        q, k, v, g = query[:, heads], key[:, own], value[:, own], cotangent[:, heads]
        weights = _weights(q, k, mask, heads, ahead, scale)
        slopes = weights * (g @ _repeated(v, q).mT - (g * output[:, heads]).sum(-1, keepdim=True))
        scaled = slopes * scale
        found = [scaled @ _repeated(k, q), _added_up(scaled.mT @ q, k), _added_up(weights.mT @ g, v)]
        parts.append([*found, slopes] if for_the_mask else found)
    return [torch.cat(each, 1) for each in zip(*parts, strict=True)]
