"""Attention, rotary embedding and recurrences, one token at a time in mpmath."""

import mpmath as mp
import numpy as np


def capped(score, softcap):
    return score if softcap is None else softcap * mp.tanh(score / softcap)


def seen(query, queries, keys, causal, window, align):
    """The keys that one query of a sequence may look at."""
    place = query + keys - queries if align == "bottom_right" else query
    left, right = (keys + queries if side in (None, -1) else side for side in window or (None, None))
    return [j for j in range(keys) if place - left <= j <= place + right and not (causal and j > place)]


def one_query(q, keys, values, biases, scale, softcap):
    """The mean of the values by the softmax of the scores, and their log-sum-exp."""
    if not len(keys):
        return 0, -mp.inf
    scale = 1 / mp.sqrt(len(q)) if scale is None else scale
    powers = [mp.exp(capped(mp.fdot(q, k) * scale, softcap) + bias) for k, bias in zip(keys, biases, strict=True)]
    total = mp.fsum(powers)
    return sum(v * (power / total) for v, power in zip(values, powers, strict=True)), mp.log(total)


def attention(q, k, v, mask=None, *, causal, scale, window, softcap, align, return_lse):
    y, lse = np.zeros((*q.shape[:-1], v.shape[-1]), object), np.zeros(q.shape[:-1], object)
    mask = np.broadcast_to(True if mask is None else mask, (*q.shape[:-1], k.shape[2]))
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    for b, h, i in np.ndindex(lse.shape):
        shared = h * k.shape[1] // q.shape[1]
        kept = [j for j in seen(i, q.shape[2], k.shape[2], causal, window, align) if bias[b, h, i, j] != -np.inf]
        y[b, h, i], lse[b, h, i] = one_query(
            q[b, h, i], k[b, shared, kept], v[b, shared, kept], bias[b, h, i, kept], scale, softcap
        )
    return (y, lse) if return_lse else y


def one_sequence(q, k, v, **params):
    """From [tokens, heads, dim] arrays to the result in that layout, and the log-sum-exp [heads, tokens]."""
    y, lse = attention(*(x.swapaxes(0, 1)[None] for x in (q, k, v)), return_lse=True, **params)
    return y[0].swapaxes(0, 1), lse[0]


def varlen_attention(q, k, v, q_offsets, k_offsets=None, *, return_lse, **params):
    y, lse = np.zeros((*q.shape[:2], v.shape[2]), object), np.full((q.shape[1], len(q)), -mp.inf, object)
    k_offsets = q_offsets if k_offsets is None else k_offsets
    for i in range(len(q_offsets) - 1):
        queries, keys = slice(*q_offsets[i : i + 2]), slice(*k_offsets[i : i + 2])
        y[queries], lse[:, queries] = one_sequence(q[queries], k[keys], v[keys], **params)
    return (y, lse) if return_lse else y


def paged_attention(q, k_pages, v_pages, table, lengths, *, return_lse, **params):
    results = []
    for b, length in enumerate(lengths):
        page, slot = np.divmod(np.arange(length), k_pages.shape[1])
        keys, values = k_pages[table[b, page], slot], v_pages[table[b, page], slot]
        queries = q[b] if q.ndim == 4 else q[b, None]
        y, lse = one_sequence(queries, keys, values, causal=True, align="bottom_right", **params)
        results.append((y, lse) if q.ndim == 4 else (y[0], lse[:, 0]))
    y, lse = map(np.stack, zip(*results, strict=True))
    return (y, lse) if return_lse else y


def pair(i, pairs, interleaved):
    return (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)


def rope(x, base, interleaved, offset):
    y, half = x.copy(), x.shape[-1] // 2
    for *row, i in np.ndindex(*x.shape[:-1], half):
        a, b = pair(i, half, interleaved)
        turned = mp.mpc(x[*row, a], x[*row, b]) * mp.expj((row[-1] + offset) * mp.power(base, mp.mpf(-i) / half))
        y[*row, a], y[*row, b] = turned.real, turned.imag
    return y


def apply_rope(x, cos, sin, interleaved):
    """x · cos + rotate_half(x) · sin"""
    y, is_full = x.copy(), cos.shape[-1] == x.shape[-1]
    pairs = x.shape[-1] // 2 if is_full else cos.shape[-1]
    cos, sin = (np.broadcast_to(table, (*x.shape[:-1], table.shape[-1])) for table in (cos, sin))
    for *row, i in np.ndindex(*x.shape[:-1], pairs):
        a, b = pair(i, pairs, interleaved)
        for own, partner in ((a, -x[*row, b]), (b, x[*row, a])):
            column = own if is_full else i
            y[*row, own] = x[*row, own] * cos[*row, column] + partner * sin[*row, column]
    return y


def decay_matrix(gate, order):
    return np.diag([mp.exp(g) for g in np.broadcast_to(gate, order)])


def gated_linear_attention(q, k, v, g, state=None, *, scale):
    """The parallel form: each query meets every earlier key, through the gates that lie between them."""
    (batch, length, heads, order), y = q.shape, np.zeros(v.shape, object)
    last = np.zeros((batch, heads, order, v.shape[3]), object)
    for b, t, h in np.ndindex(batch, length, heads):
        since = [decay_matrix(g[b, start : t + 1, h].sum(0), order) for start in range(t + 2)]
        memory = sum(np.outer(since[s + 1] @ k[b, s, h], v[b, s, h]) for s in range(t + 1))
        last[b, h] = memory if state is None else memory + since[0] @ state[b, h]
        y[b, t, h] = q[b, t, h] @ last[b, h] * (1 / mp.sqrt(order) if scale is None else scale)
    return y, last


def gated_delta_rule(q, k, v, g, beta, state=None, *, scale):
    """S = (I - β k kᵀ) Diag(α) S + β k vᵀ"""
    (batch, length, heads, order), y = q.shape, np.zeros(v.shape, object)
    last = np.zeros((batch, heads, order, v.shape[3]), object) if state is None else state.copy()
    for b, t, h in np.ndindex(batch, length, heads):
        written = k[b, t, h] * beta[b, t, h]
        transition = (np.eye(order, dtype=int) - np.outer(written, k[b, t, h])) @ decay_matrix(g[b, t, h], order)
        last[b, h] = transition @ last[b, h] + np.outer(written, v[b, t, h])
        y[b, t, h] = q[b, t, h] @ last[b, h] * (1 / mp.sqrt(order) if scale is None else scale)
    return y, last


def selective_scan(x, delta, a, b, c, d=None, state=None):
    """Each channel is a system of its own: h = exp(Δ A) h + Δ B x, and y = C h + D x."""
    (batch, length, heads, channels), (groups, order) = x.shape, b.shape[2:]
    y = np.zeros(x.shape, object)
    last = np.zeros((batch, heads, channels, order), object) if state is None else state.copy()
    for n, t, h, p in np.ndindex(batch, length, heads, channels):
        group, step, signal = h * groups // heads, delta[n, t, h], x[n, t, h, p]
        last[n, h, p] = decay_matrix(a[h] * step, order) @ last[n, h, p] + b[n, t, group] * step * signal
        y[n, t, h, p] = mp.fdot(c[n, t, group], last[n, h, p]) + (0 if d is None else d[h] * signal)
    return y, last


def causal_conv1d(x, weight, bias=None, state=None, *, activation):
    """A shift register for each channel."""
    y = np.zeros(x.shape, object)
    last = np.zeros((len(x), weight.shape[-1] - 1, *x.shape[2:]), object) if state is None else state.copy()
    for b, t, *channel in np.ndindex(x.shape):
        recent = [*last[b, :, *channel], x[b, t, *channel]]
        total = mp.fdot(recent, weight[*channel]) + (0 if bias is None else bias[*channel])
        y[b, t, *channel] = total / (1 + mp.exp(-total)) if activation == "silu" else total
        last[b, :, *channel] = recent[1:]
    return y, last


SEQUENCE_LOOPS = {
    "attention": attention,
    "varlen_attention": varlen_attention,
    "paged_attention": paged_attention,
    "rope": rope,
    "apply_rope": apply_rope,
    "gated_linear_attention": gated_linear_attention,
    "gated_delta_rule": gated_delta_rule,
    "selective_scan": selective_scan,
    "causal_conv1d": causal_conv1d,
}
