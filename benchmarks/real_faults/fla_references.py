"""Plain PyTorch references for the calls in in_fla.py. Sequences are laid out as (batch, time, heads, width)."""

import torch
import torch.nn.functional as F


def wide(*tensors):
    """The tensors in float32 at least."""
    return [t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]


def unit(x):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def read(state, key):
    """A (batch, heads, keys, values) state read at `key`."""
    return (key.unsqueeze(-1) * state).sum(-2)


def outer(key, value):
    return key.unsqueeze(-1) * value.unsqueeze(-2)


def empty_state(k, v):
    return v.new_zeros(k.shape[0], k.shape[2], k.shape[3], v.shape[3])


def delta_rule(q, k, v, beta, log_decay=None):
    """The delta rule on normalized queries and keys, with an optional decay for each key channel."""
    dtype = v.dtype
    q, k, v, beta = wide(q, k, v, beta)
    q, k = unit(q) * q.shape[-1] ** -0.5, unit(k)
    state, outputs = empty_state(k, v), []
    for t in range(q.shape[1]):
        if log_decay is not None:
            state = state * log_decay[:, t].to(state.dtype).exp().unsqueeze(-1)
        state = state + outer(k[:, t], beta[:, t, :, None] * (v[:, t] - read(state, k[:, t])))
        outputs.append(read(state, q[:, t]))
    return torch.stack(outputs, 1).to(dtype)


def diagonal_plus_low_rank(q, k, v, a, b, log_decay):
    dtype = v.dtype
    q, k, v, a, b, log_decay = wide(q, k, v, a, b, log_decay)
    state, outputs = empty_state(k, v), []
    for t in range(q.shape[1]):
        decayed = state * log_decay[:, t].exp().unsqueeze(-1)
        state = decayed + outer(b[:, t], read(state, a[:, t])) + outer(k[:, t], v[:, t])
        outputs.append(read(state, q[:, t]) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1).to(dtype)


def gated_recurrence(x, log_decay):
    dtype = x.dtype
    x, log_decay = wide(x, log_decay)
    state, outputs = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = state * log_decay[:, t].exp() + x[:, t]
        outputs.append(state)
    return torch.stack(outputs, 1).to(dtype)


def log_linear_attention(q, k, v, log_decay, level_scales):
    """All heads share one query and key. The level of a pair of times is the bit length of their exclusive or."""
    dtype = v.dtype
    q, k, v, log_decay, level_scales = wide(q, k, v, log_decay, level_scales)
    batch, length, heads, _ = v.shape
    time = torch.arange(length, device=v.device)
    differing = time[:, None] ^ time
    level = sum(((differing >> bit) > 0).long() for bit in range(length.bit_length()))
    scales = level_scales.transpose(1, 2).gather(-1, level.expand(batch, heads, length, length))
    decay = torch.where(time[:, None] > time, log_decay.transpose(1, 2).unsqueeze(-1), 0).cumsum(-2).exp()
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1)
    return ((scores * scales * decay).tril() @ v.transpose(1, 2)).transpose(1, 2).to(dtype)


def attention(q, k, v, visible=None):
    """Softmax attention with grouped query heads; `visible` is a (queries, keys) mask."""
    dtype = v.dtype
    q, k, v = wide(q, k, v)
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).to(dtype)


def causal_attention(q, k, v):
    time = torch.arange(q.shape[1], device=q.device)
    return attention(q, k, v, time[:, None] >= time)


def first_and_own_block_attention(q, k, v):
    """Causal attention in which a query sees the first block of 64 keys and its own."""
    time = torch.arange(q.shape[1], device=q.device)
    block = time // 64
    return attention(q, k, v, (time[:, None] >= time) & ((block == 0) | (block[:, None] == block)))


def short_convolution(x, weight, bias, state):
    """A causal depthwise convolution and SiLU that go on from `state`, and the state that they leave."""
    dtype, length, taps = x.dtype, x.shape[1], weight.shape[1]
    x, weight, bias, state = wide(x, weight, bias, state)
    history = torch.cat([state.transpose(1, 2), x], 1)
    y = bias + sum(history[:, 1 + tap : 1 + tap + length] * weight[:, tap] for tap in range(taps))
    return F.silu(y).to(dtype), history[:, -taps:].transpose(1, 2).to(dtype)


def channel_mixing(x, before, mix, key_weight, value_weight):
    dtype = x.dtype
    x, before, mix, key_weight, value_weight = wide(x, before, mix, key_weight, value_weight)
    previous = torch.cat([before.unsqueeze(1), x[:, :-1]], 1)
    return (((x + (previous - x) * mix) @ key_weight).relu().square() @ value_weight).to(dtype)


def gated_output(o, r, k, bonus, v, gate):
    dtype = o.dtype
    o, r, k, bonus, v, gate = wide(o, r, k, bonus, v, gate)
    return (gate * (o + (v * (r * bonus * k).sum(-1, keepdim=True)).flatten(2))).to(dtype)


def gated_norm_linear(x, gate, norm_weight, weight, bias):
    dtype = x.dtype
    x, gate, norm_weight, weight, bias = wide(x, gate, norm_weight, weight, bias)
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * norm_weight
    return F.linear(normed * F.silu(gate), weight, bias).to(dtype)


def rotary(x, cos, sin, offsets):
    """Rotates the two halves of each head. A token whose position is not in the table is padding, and gives zero."""
    dtype = x.dtype
    x, cos, sin = wide(x, cos, sin)
    position = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    row = position.clamp(0, len(cos) - 1)
    cos, sin = cos[row].unsqueeze(2), sin[row].unsqueeze(2)
    first, second = x.chunk(2, -1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    return torch.where((row == position)[..., None, None], rotated, 0).to(dtype)


def clipped_policy_loss(logps, reference_logps, old_logps, mask, rewards):
    """GRPO's loss for one group of completions, with a clip range and a KL weight of 0.2."""
    advantage = ((rewards - rewards.mean()) / (rewards.std() + 1e-8)).unsqueeze(1)
    ratio = (logps - old_logps).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    gap = reference_logps - logps
    return ((0.2 * (gap.exp() - gap - 1) - gain) * mask).sum() / mask.sum()


def with_top_logit_penalty(loss, logits):
    """The value of `loss`, with the added gradient of 1e-4 times half the mean square of the top logits."""
    top = logits.max(-1).values
    return loss + 1e-4 * (top.detach() * (top - top.detach())).mean()


def chunk_inverses(lower):
    """The inverse of one plus each strictly lower triangular chunk, whose rows lie along time."""
    length, size = lower.shape[1], lower.shape[3]
    chunks = F.pad(lower.transpose(1, 2), (0, 0, 0, -length % size)).unflatten(2, (-1, size))
    identity = torch.eye(size, dtype=lower.dtype, device=lower.device)
    inverses = torch.linalg.solve_triangular(identity + chunks, identity.expand_as(chunks), upper=False)
    return inverses.flatten(2, 3)[:, :, :length].transpose(1, 2)
