"""Seven Hugging Face models and two hand-written ones, each run in two ways, with a fault (FAULTS) or without (SOUND).

`case.layers` has the module paths that count as the layer of the fault; "" is the user's own loop or loss.
"""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from benchmarks.whole_models.first_draw.in_pieces import Case, planted, with_mask

VOCAB, WIDTH, HEADS, TIME, PROMPT = 80, 48, 4, 18, 6
STEPS, LENGTHS = [PROMPT] + [1] * (TIME - PROMPT), [7, 18, 12]
ATTENTION, SCALED = "model.layers.{}.self_attn".format, "transformer.h.1.mlp.c_proj"
SIZES = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 3, "initializer_range": 0.12}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = {"num_attention_heads": HEADS, "intermediate_size": 96}
GROUPED = DENSE | {"num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "gpt2": {"n_head": HEADS, "n_positions": 32},
    "gpt_neox": DENSE,
    "phi": DENSE,
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 5, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 3.0},
    "olmoe": DENSE | {"num_experts": 4, "num_experts_per_tok": 2},
    "mamba2": {"num_heads": 6, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4},
}


class KVCache(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(len(LENGTHS), HEADS, 24, WIDTH // HEADS), persistent=False)

    def forward(self, positions, k, v):
        self.keys[:, :, positions], self.values[:, :, positions] = k, v
        return self.keys, self.values


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wqkv, self.wo, self.kv_cache = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), KVCache()

    def forward(self, x, positions, mask):
        q, k, v = self.wqkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if positions is not None:
            k, v = self.kv_cache(positions, k, v)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        return self.wo(y.transpose(1, 2).flatten(2))


class TimeMix(nn.Module):
    """A gated linear recurrence after a token shift. Its state is (the last input, the hidden vector)."""

    def __init__(self):
        super().__init__()
        self.gates, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, state):
        last, h = state or (torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0]))
        keep, new = self.gates(x + torch.cat([last[:, None], x[:, :-1]], 1)).chunk(2, -1)
        hidden = [h := torch.lerp(new[:, t], h, (keep[:, t] + 1).sigmoid()) for t in range(x.shape[1])]
        return self.out(torch.stack(hidden, 1)), (x[:, -1], h)


def stack(mixer):
    mlp = lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 96), nn.GELU(), nn.Linear(96, WIDTH))
    return nn.ModuleList(nn.ModuleDict({"norm": nn.RMSNorm(WIDTH), "mix": mixer(), "mlp": mlp()}) for _ in range(3))


class Gpt(nn.Module):
    """As in gpt-fast: given `positions`, it writes to and reads from caches that are allocated once."""

    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCAB, WIDTH), nn.Embedding(24, WIDTH)
        self.h, self.head = stack(Attention), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids, positions=None):
        mask = None if positions is None else torch.arange(24) <= positions[:, None]
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1]) if positions is None else positions)
        for block in self.h:
            x = x + block.mix(block.norm(x), positions, mask)
            x = x + block.mlp(x)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cells, self.head = nn.Embedding(VOCAB, WIDTH), stack(TimeMix), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids, states=(None, None, None)):
        x, new_states = self.embed(ids), []
        for cell, state in zip(self.cells, states, strict=True):
            y, state = cell.mix(cell.norm(x), state)
            x = x + y + cell.mlp(x + y)
            new_states.append(state)
        return self.head(x), new_states


def case(kind, sides, *layers, order=1, **options):
    """`sides(model, **options)` gives (candidate, reference), both functions of a batch of tokens."""

    def make(dtype):
        torch.manual_seed(3)
        if kind in CONFIGS:
            config = AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind])
            eager = {"attn_implementation": "eager"} if kind == "gemma2" else {}  # which alone caps the scores
            model = AutoModelForCausalLM.from_config(config, **eager)
        else:
            model = kind()
        both = sides(model.to(getattr(torch, dtype)).eval(), **options)
        both = both if order else [torch.no_grad()(side) for side in both]
        return Case(*both, (torch.randint(3, VOCAB, (len(LENGTHS), TIME)),), order, layers)

    return make


def rows_of(ids):
    return [row[:length] for row, length in zip(ids, LENGTHS, strict=True)]


def one_by_one(model):
    return lambda ids: torch.cat([model(row[None]).logits[0] for row in rows_of(ids)])


def cached(model, sizes=STEPS, change=None, new_cache=DynamicCache):
    served = change(model) if change else model

    def run(ids):
        step = partial(served, past_key_values=new_cache(), use_cache=True)
        return torch.cat([step(part).logits for part in ids.split(sizes, 1)], 1)

    return run, lambda ids: model(ids).logits


class FourBitCache(DynamicCache):
    def update(self, keys, values, layer, *args, **kwargs):
        if layer == 2:
            step = values.abs().amax(-1, keepdim=True) / 7
            values = (values / step).round() * step
        return super().update(keys, values, layer, *args, **kwargs)


def no_window(model):
    causal = lambda mask, length: torch.full_like(mask, torch.finfo(mask.dtype).min).triu(mask.shape[-1] - length + 1)
    return with_mask(model, ATTENTION(2), causal)


def no_cap_for_one_token(model):
    def forward(self, original, hidden_states, **kwargs):
        self.attn_logit_softcapping = 3.0 if hidden_states.shape[1] > 1 else None
        return original(hidden_states, **kwargs)

    return planted(model, ATTENTION(1), forward)


def no_key_norm_for_one_token(model):
    return planted(model, ATTENTION(1) + ".k_norm", lambda self, original, x: original(x) if x.shape[1] > 1 else x * 1)


def beams(model, forgotten=None):
    """After the prompt each row continues the beam `parents[row]`."""
    parents, name = torch.tensor([2, 0, 0]), "cache_params" if hasattr(model, "backbone") else "past_key_values"

    def search(ids):
        cache = model(ids[:, :PROMPT], use_cache=True)[name]
        for index, layer in enumerate(cache.layers):
            if index != forgotten:
                layer.reorder_cache(parents)
        tokens = ids[:, PROMPT:].split(1, 1)
        return torch.cat([model(token, use_cache=True, **{name: cache}).logits for token in tokens], 1)

    return search, lambda ids: model(torch.cat([ids[parents, :PROMPT], ids[:, PROMPT:]], 1)).logits[:, PROMPT:]


def speculation(model, removed):
    """Each round verifies six drafted tokens, of which the last three are rejected."""

    def run(ids):
        cache, kept = DynamicCache(), []
        for accepted in ids.split(3, 1):
            draft = torch.cat([accepted, VOCAB - accepted], 1)
            kept.append(model(draft, past_key_values=cache, use_cache=True).logits[:, :3])
            cache.crop(-removed)
        return torch.cat(kept, 1)

    return run, lambda ids: model(ids).logits


def left_padding(model, counts_pads=False):
    def run(ids):
        batch = pad_sequence(rows_of(ids), batch_first=True, padding_side="left")
        mask = (batch != 0).long()
        positions = None if counts_pads else (mask.cumsum(1) - 1).clamp(min=0)
        return model(batch, attention_mask=mask, position_ids=positions).logits[mask.bool()]

    return run, one_by_one(model)


def packing(model, leaks=False):
    served = with_mask(model, ATTENTION(1), lambda mask, length: torch.ones_like(mask).tril()) if leaks else model
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    run = lambda ids: served(torch.cat(rows_of(ids))[None], position_ids=positions, use_cache=False).logits[0]
    return run, one_by_one(model)


def accumulation(model, by_tokens=True, clears_each_time=False):
    def microbatches(ids):
        total, count = 0.0, sum(LENGTHS) - len(LENGTHS)
        for row in rows_of(ids):
            if clears_each_time:
                model.zero_grad()
            loss = F.cross_entropy(model(row[None]).logits[0, :-1].float(), row[1:], reduction="none")
            loss = loss.sum() / count if by_tokens else loss.mean() / len(ids)
            loss.backward()
            total += loss.detach()
        return total

    def one_batch(ids):
        batch = pad_sequence(rows_of(ids), batch_first=True)
        loss = model(batch, attention_mask=(batch != 0).long(), labels=batch.masked_fill(batch == 0, -100)).loss
        loss.backward()
        return loss.detach()

    return microbatches, one_batch


def checkpointing(model, later=1.5):
    """One layer has a scale, as an adapter has: 1.5 in the forward pass, and `later` when it is recomputed."""
    model = planted(model, SCALED, lambda self, original, x: original(x) * self.scale)
    saving = copy.deepcopy(model)
    for block in saving.transformer.h:
        block.mlp.forward = partial(checkpoint, block.mlp.forward, use_reentrant=True)

    def step(model, ids):
        model.transformer.h[1].mlp.c_proj.scale = 1.5
        loss = model(ids, labels=ids, use_cache=False).loss
        model.transformer.h[1].mlp.c_proj.scale = later
        loss.backward()
        return loss.detach()

    return partial(step, saving), partial(step, model)


def preallocated(model, sizes=STEPS, at=None, forward=None, late=0):
    served = planted(model, at, forward) if at else model

    def run(ids):
        for buffer in served.buffers():
            buffer.zero_()
        steps = torch.arange(TIME).split(sizes)
        return torch.cat([served(ids[:, step], step + late * (step >= PROMPT)) for step in steps], 1)

    return run, model


def in_gpt(at, forward, sizes=STEPS):
    return case(Gpt, preallocated, at, at.removesuffix(".kv_cache"), order=0, sizes=sizes, at=at, forward=forward)


def read_before_write(self, original, positions, k, v):
    before = self.keys.clone(), self.values.clone()
    after = original(positions, k, v)
    return after if len(positions) > 1 else before


def streaming(model, size, layer=0, carry=lambda last, h: (last, h), axis=1):
    """Along axis 0 the pieces are separate requests, and only the state of `layer` outlives one."""

    def run(ids):
        states, logits = [None] * 3, []
        for part in ids.split(size, axis):
            out, states = model(part, states)
            states = [carry(*state) if i == layer else state if axis else None for i, state in enumerate(states)]
            logits.append(out)
        return torch.cat(logits, axis)

    return run, lambda ids: model(ids)[0]


NEOX_CACHE = ("", "gpt_neox", "gpt_neox.rotary_emb", "gpt_neox.layers.0.attention")
FAULTS = {
    "positions_count_the_padding": case("gpt2", left_padding, "", "transformer", "transformer.wpe", counts_pads=True),
    "four_bit_values": case("phi", cached, ATTENTION(2), order=0, new_cache=FourBitCache),
    "window_ignored_in_chunks": case("gemma2", cached, ATTENTION(2), sizes=4, change=no_window),
    "scores_not_capped_when_decoding": case("gemma2", cached, ATTENTION(1), order=0, change=no_cap_for_one_token),
    "key_norm_skipped": case("qwen3", cached, ATTENTION(1) + ".k_norm", ATTENTION(1), change=no_key_norm_for_one_token),
    "keys_not_reordered_with_the_beams": case("qwen3", beams, ATTENTION(2), order=0, forgotten=2),
    "state_not_reordered_with_the_beams": case("mamba2", beams, "backbone.layers.1.mixer", order=0, forgotten=1),
    "rejected_draft_token_stays": case("gpt_neox", speculation, *NEOX_CACHE, order=0, removed=2),
    "packed_documents_leak": case("olmoe", packing, ATTENTION(1), leaks=True),
    "mean_of_row_means": case("gpt_neox", accumulation, "", by_tokens=False),
    "zero_grad_in_the_inner_loop": case("phi", accumulation, "", clears_each_time=True),
    "recomputed_with_another_scale": case("gpt2", checkpointing, SCALED, "transformer.h.1.mlp", later=1.0),
    "decoding_starts_one_late": case(Gpt, preallocated, "", "wpe", order=0, late=1),
    "ring_too_short": in_gpt("h.1.mix.kv_cache", lambda _, original, positions, k, v: original(positions % 14, k, v)),
    "cache_read_before_the_write": in_gpt("h.0.mix.kv_cache", read_before_write),
    "is_causal_in_a_later_chunk": in_gpt("h.2.mix", lambda _, original, x, steps, mask: original(x, steps, None), 8),
    "state_of_the_last_request": case(Recurrent, streaming, "cells.2.mix", size=1, layer=2, axis=0),
    "shift_not_carried": case(Recurrent, streaming, "cells.1.mix", size=5, layer=1, carry=lambda x, h: (0 * x, h)),
    "state_detached": case(Recurrent, streaming, "cells.2.mix", size=3, layer=2, carry=lambda x, h: (x, h.detach())),
    "state_in_the_wrong_order": case(Recurrent, streaming, "cells.0.mix", size=1, carry=lambda x, h: (h, x)),
}
SOUND = {
    "left_padding_with_positions": case("gpt2", left_padding),
    "chunks_with_a_window": case("gemma2", cached, sizes=[7, 1, 6, 4]),
    "keys_follow_the_beams": case("qwen3", beams),
    "state_follows_the_beams": case("mamba2", beams, order=0),
    "drafts_rolled_back": case("gpt_neox", speculation, order=0, removed=3),
    "packed_documents": case("olmoe", packing),
    "unpadded_rows_accumulated": case("phi", accumulation),
    "reentrant_checkpoints": case("gpt2", checkpointing),
    "preallocated_cache": case(Gpt, preallocated, order=0),
    "recurrence_in_chunks": case(Recurrent, streaming, size=[1, 8, 2, 7]),
}
