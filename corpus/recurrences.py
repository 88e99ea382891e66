"""Linear recurrences in chunks of 64 steps, with a float32 state between the chunks."""

import math

import torch

import refops
from corpus._parts import blocks, masked_product
from corpus.entry import planted

_CHUNK = 64


def _heads_first(*arrays):
    """[B, H, T, dim] in float32. An array with one number for each head gets a dim of 1."""
    return [(x if x.ndim == 4 else x[..., None]).float().transpose(1, 2) for x in arrays]


def _decayed_scores(q, k, decays):
    if decays.shape[-1] == 1:
        return q @ k.mT * decays[..., 0]
    return (q[..., None, :] * decays * k[..., None, :, :]).sum(-1)


def _chunk(q, k, v, g, beta, state, *, factored=False, short_decay=False):
    """The results of one chunk, and the state after it. With a `beta`, it follows the delta rule."""
    causal = q.new_ones(q.shape[-2], q.shape[-2], dtype=torch.bool).tril()
    # Each span of gates is summed by itself, since a difference of running sums loses digits.
    decays = torch.where(causal.tril(-1)[..., None], g[..., None, :], 0).cumsum(-3).exp()
    running = g.cumsum(-2)
    so_far = running.exp()
    if beta is not None:
        overlaps = (beta * _decayed_scores(k, k, decays)).tril(-1)
        v = torch.linalg.solve_triangular(overlaps, beta * (v - k * so_far @ state), upper=False, unitriangular=True)
    scores = q * so_far @ (k * (-running).exp()).mT if factored else _decayed_scores(q, k, decays)
    y = q * so_far @ state + masked_product(scores.tril(), v, causal)
    whole = decays[..., -1, 0, :] if short_decay else so_far[..., -1, :]
    return y, whole[..., None] * state + (k * decays[..., -1, :, :]).mT @ v


def _scan(q, k, v, g, beta=None, state=None, *, scale=None, carry=lambda state: state, **options):
    """Over [B, T, H, dim] arrays: the results and the last state, both in float32."""
    q, k, v, g = _heads_first(q, k, v, g)
    beta = None if beta is None else _heads_first(beta)[0]
    q = q * (scale or q.shape[-1] ** -0.5)
    state = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]) if state is None else state.float()
    results = [v[:, :, :0]]
    for steps in blocks(q.shape[2], _CHUNK):
        own = (None if x is None else x[:, :, steps] for x in (q, k, v, g, beta))
        y, state = _chunk(*own, carry(state) if steps.start else state, **options)
        results.append(y)
    return torch.cat(results, 2).transpose(1, 2), state


@planted(refops.gated_linear_attention, "The state that crosses a chunk misses the decay of that chunk's first step.")
def gla_carried_state_misses_a_gate(q, k, v, g, *, fault):
    return _scan(q, k, v, g, short_decay=fault)[0]


@planted(
    refops.gated_linear_attention,
    "The decay between two steps is split into exp(G) · exp(-G), whose second factor overflows under strong decay.",
    dtype="bfloat16",
)
def gla_inverse_decay_overflows(q, k, v, g, state, *, fault):
    y, last = _scan(q, k, v, g, state=state, factored=fault)
    return y.to(v.dtype), last


@planted(refops.gated_delta_rule, "The initial state is never loaded.", dtype="bfloat16")
def delta_rule_ignores_initial_state(q, k, v, g, beta, state, *, fault):
    y, last = _scan(q, k, v, g, beta, state * 0 if fault else state)
    return y.to(v.dtype), last


@planted(refops.gated_delta_rule, "The backward does not pass the state's gradient on to the chunk before.")
def delta_rule_gradient_stops_at_chunk(q, k, v, g, beta, *, fault):
    return _scan(q, k, v, g, beta, carry=lambda state: state.detach() if fault else state)[0]


@planted(
    refops.selective_scan,
    "The steps that fill the last chunk have a delta of softplus(0), not 0, so the final state decays on through them.",
)
def selective_scan_decays_through_padding(x, delta, a, b, c, d, state, *, fault):
    a = a[:, None] if a.ndim == 1 else a
    b, c = (own.repeat_interleave(x.shape[2] // own.shape[2], 2) for own in (b, c))
    y, last = _scan(c, b, x * delta[..., None], delta[..., None] * a, state=state.mT, scale=1.0)
    if fault:
        last = last * (a[..., None] * math.log(2) * (-x.shape[1] % _CHUNK)).exp()
    return y + d[:, None] * x, last.mT


@planted(
    refops.causal_conv1d,
    "Every chunk starts from the initial state, not from the last steps of the chunk before.",
    dtype="bfloat16",
)
def causal_conv_restarts_each_chunk(x, weight, bias, state, *, fault):
    dtype, results = x.dtype, []
    x, weight, bias, first = (array.float() for array in (x, weight, bias, state))
    state = first
    for steps in blocks(x.shape[1], _CHUNK):
        window, length = torch.cat([first if fault else state, x[:, steps]], 1), steps.stop - steps.start
        results.append(sum(window[:, tap : tap + length] * weight[..., tap] for tap in range(weight.shape[-1])) + bias)
        state = window[:, length:]
    return torch.cat([x[:, :0], *results], 1).to(dtype), state.to(dtype)
