"""One model run in two ways, with a planted fault (FAULTS) or without one (SOUND).

    case = FAULTS[name]("bfloat16")
    checks.compare(case.candidate, case.reference, *case.args, order=case.order)

`case.layers` has the module paths that count as the layer of the fault; "" is the user's own loop or loss.
It needs transformers 5.27, whose models take their cache as `cache`. Those of 5.17 ignore that keyword.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, StaticLayer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.whole_models.two_ways import LENGTH, PROMPT, VOCABULARY, model_of

STEPS, CHUNKS = [PROMPT] + [1] * (LENGTH - PROMPT), [7, 7, 7, 3]
LENGTHS = [24, 19, 13, 22]  # of the rows of a ragged batch
ATTENTION, MIXER = "model.layers.{}.self_attn".format, "backbone.layers.{}.mixer".format
POSITIONS = ("", "model.rotary_emb", ATTENTION(0))
FAULTS, SOUND = {}, {}


class Case(NamedTuple):
    candidate: Callable
    reference: Callable
    args: tuple
    order: int
    layers: tuple[str, ...]


def case(kind, sides, *layers, rows=4, order=1):
    """`sides` is a function from a model to (candidate, reference), both functions of a batch of tokens."""
    ids = torch.randint(3, VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(1))
    return lambda dtype: Case(*sides(model_of(kind, dtype)), (ids.clone(),), order, layers)


def register(table, kind, *layers, **options):
    return lambda sides: table.setdefault(sides.__name__, case(kind, sides, *layers, **options))


fault, sound = partial(register, FAULTS), partial(register, SOUND)


def planted(model, path, forward):
    """A copy of the model, in which one module is of a subclass with `forward(self, original, ...)`."""
    model = copy.deepcopy(model)
    module = model.get_submodule(path)
    base = type(module)

    class Custom(base):
        def forward(self, *args, **kwargs):
            return forward(self, super().forward, *args, **kwargs)

    module.__class__ = Custom
    return model


def with_mask(model, path, change):
    def forward(self, original, hidden_states, attention_mask=None, **kwargs):
        return original(hidden_states, attention_mask=change(attention_mask, hidden_states.shape[1]), **kwargs)

    return planted(model, path, forward)


def whole(model):
    return lambda ids: model(ids, use_cache=False).logits


def stepped(model, sizes=STEPS, new_cache=None, positions=None, between=None):
    def run(ids):
        cache, logits, done = new_cache() if new_cache else DynamicCache(config=model.config), [], 0
        for part in ids.split(sizes, 1):
            steps = torch.arange(done, done + part.shape[1]).repeat(len(ids), 1)
            extra = {"position_ids": positions(steps)} if positions else {}
            logits.append(model(input_ids=part, cache=cache, use_cache=True, **extra).logits)
            done += part.shape[1]
            if between:
                between(cache, done)
        return torch.cat(logits, 1)

    return run


def swapped(cache, index, layer):
    cache.layers[index] = layer
    return cache


def next_tokens(model, ids, cached=True, new_cache=None):
    """The loop of `generate`, fed the given tokens: the last logits of each step from the prompt on."""
    cache, logits, done = (new_cache or DynamicCache)() if cached else None, [], 0
    for end in range(PROMPT, ids.shape[1] + 1):
        logits.append(model(ids[:, done:end], cache=cache, use_cache=cached, logits_to_keep=1).logits[:, -1])
        done = end if cached else 0
    return torch.stack(logits, 1)


def requests(model, reset):
    """Serves the rows one after another, token by token, from one cache whose layers `reset` are cleared between."""

    def run(ids):
        cache, rows = DynamicCache(config=model.config), []
        for row in ids:
            rows.append(torch.cat([model(token.view(1, 1), cache=cache).logits[0] for token in row]))
            for index in reset:
                cache.layers[index].reset()
        return torch.stack(rows)

    return run


def pad(ids, left=True):
    mask = torch.arange(LENGTH) < torch.tensor(LENGTHS)[:, None]
    mask = mask.flip(1) if left else mask
    return torch.zeros_like(ids).masked_scatter(mask, torch.cat(documents(ids))), mask


def documents(ids):
    return [row[:length] for row, length in zip(ids, LENGTHS, strict=True)]


def padded(model, left=True):
    def run(ids):
        batch, mask = pad(ids, left)
        return model(batch, attention_mask=mask.long()).logits[mask]

    return run


def packed(model):
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    return lambda ids: model(torch.cat(documents(ids))[None], position_ids=positions, use_cache=False).logits[0]


def unpadded(model):
    return lambda ids: torch.cat([model(row[None]).logits[0] for row in documents(ids)])


def accumulated(model, sizes, weight=None):
    """A training step on ragged rows. `weight(labels of the part, all labels)` scales each microbatch's mean loss."""
    weight = weight or (lambda part, every: (part[:, 1:] >= 0).sum() / (every[:, 1:] >= 0).sum())

    def step(ids):
        batch, mask = pad(ids, left=False)
        labels, total = batch.masked_fill(~mask, -100), 0
        for part, wanted in zip(batch.split(sizes), labels.split(sizes), strict=True):
            loss = model(input_ids=part, labels=wanted, use_cache=False).loss * weight(wanted, labels)
            loss.backward()
            total = total + loss.detach()
        return total

    return step


def summed(model, pieces, divide):
    def step(ids):
        losses = []
        for part in ids.chunk(pieces):
            losses.append(model(part, labels=part, use_cache=False).loss)
            losses[-1].backward()
        if divide:
            for parameter in model.parameters():
                parameter.grad /= pieces
        return torch.stack(losses).mean().detach()

    return step


# Faults of cached decoding

FAULTS["position_off_by_one"] = case(
    "llama", lambda m: (stepped(m, positions=lambda steps: steps + (steps >= PROMPT)), whole(m)), *POSITIONS, rows=1
)
FAULTS["state_not_reset_between_requests"] = case(
    "mamba", lambda m: (requests(m, reset=[0, 2]), whole(m)), MIXER(1), rows=2, order=0
)


@fault("experts", *POSITIONS, rows=3)
def position_of_one_row_stalls_late(model):
    limits = torch.tensor([[LENGTH], [LENGTH], [20]])
    return stepped(model, positions=lambda steps: steps.minimum(limits)), whole(model)


@fault("llama", ATTENTION(1), rows=2, order=0)
def float8_cache(model):
    class Float8(DynamicLayer):
        def update(self, keys, values, *args, **kwargs):
            return super().update(*(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values)), *args, **kwargs)

    new_cache = lambda: swapped(DynamicCache(config=model.config), 1, Float8())
    return partial(next_tokens, model, new_cache=new_cache), lambda ids: model(ids).logits[:, PROMPT - 1 :]


@fault("experts", ATTENTION(2), order=0)
def int8_values_at_the_scale_of_the_prompt(model):
    class Int8(DynamicLayer):
        def update(self, keys, values, *args, **kwargs):
            if not self.is_initialized:
                self.scale = values.abs().amax((1, 2, 3), keepdim=True) / 127
            return super().update(keys, (values / self.scale).round().clamp(-127, 127) * self.scale, *args, **kwargs)

    return stepped(model, new_cache=lambda: swapped(DynamicCache(config=model.config), 2, Int8())), whole(model)


@fault("llama", ATTENTION(1), rows=2)
def keys_cached_before_rotation(model):
    def forward(self, original, hidden_states, position_embeddings, cache, **kwargs):
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (p(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for p in projections)
        keys, values = cache.update(k, v, self.layer_idx)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        keys = torch.cat([keys[:, :, : -k.shape[2]], k], 2)
        mixed = F.scaled_dot_product_attention(q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None

    return stepped(planted(model, ATTENTION(1), forward)), whole(model)


@fault("window", ATTENTION(2), rows=1)
def window_ignored_when_decoding(model):
    served = with_mask(model, ATTENTION(2), lambda mask, length: mask if length > 1 else None)
    return partial(next_tokens, served), lambda ids: model(ids, logits_to_keep=LENGTH - PROMPT + 1).logits


@fault("window", ATTENTION(1))
def window_one_too_long(model):
    served = with_mask(model, ATTENTION(1), lambda mask, length: mask if length > 1 else mask | mask.roll(-1, -1))
    return stepped(served, new_cache=DynamicCache), whole(model)


@fault("llama", ATTENTION(2), rows=2, order=0)
def static_cache_stale_in_its_last_slots(model):
    class Short(StaticLayer):
        def update(self, keys, values, *args, **kwargs):
            if self.cumulative_length >= LENGTH - 2:  # a write out of range is dropped silently
                self.cumulative_length.add_(1)
                return self.keys, self.values
            return super().update(keys, values, *args, **kwargs)

    return stepped(model, new_cache=lambda: swapped(StaticCache(model.config, LENGTH), 2, Short(LENGTH))), whole(model)


@fault("window", ATTENTION(1), order=0)
def one_cache_slot_shared_by_two_rows(model):
    def overwrite(cache, done):
        if done == 17:
            cache.layers[1].values[3, :, -1] = cache.layers[1].values[2, :, -1]

    return whole(model), stepped(model, between=overwrite)


@fault("experts", "model.layers.1.mlp.gate", rows=1)
def router_not_normalised_for_one_token(model):
    def forward(self, original, hidden_states):
        if len(hidden_states) > 1:
            return original(hidden_states)
        logits = F.linear(hidden_states, self.weight)
        return logits, *logits.float().softmax(-1).topk(self.top_k)

    model = planted(model, "model.layers.1.mlp.gate", forward)
    return stepped(model), whole(model)


@fault("mamba", MIXER(2), rows=1, order=0)
def conv_window_shifted_after_the_prompt(model):
    def shift(cache, done):
        if done == PROMPT:
            window = cache.layers[2].conv_states[0]
            window.copy_(F.pad(window[..., :-1], (1, 0)))

    return stepped(model, between=shift), whole(model)


@fault("mamba", MIXER(1), order=0)
def float8_recurrent_state(model):
    def narrow(cache, done):
        state = cache.layers[1].recurrent_states[0]
        state.copy_(state.to(torch.float8_e5m2))

    return stepped(model, between=narrow), whole(model)


# Faults of chunked prefill

FAULTS["positions_restart_in_each_chunk"] = case(
    "window", lambda m: (stepped(m, CHUNKS, positions=lambda steps: steps - steps[:, :1]), whole(m)), *POSITIONS, rows=2
)


@fault("llama", ATTENTION(2))
def short_last_chunk_sees_its_future(model):
    served = with_mask(model, ATTENTION(2), lambda mask, length: torch.ones_like(mask) if length < 7 else mask)
    return stepped(served, CHUNKS), whole(model)


@fault("mamba", MIXER(0), MIXER(1), MIXER(2), rows=2, order=0)
def scan_starts_from_zero_in_each_chunk(model):
    """Nothing is planted: the scan of transformers 5.27 takes no initial state, in any layer."""
    return stepped(model, CHUNKS), whole(model)


@fault("experts", "model.layers.1.mlp.experts", rows=2)
def expert_capacity_overflows_without_chunks(model):
    def forward(self, original, hidden_states, chosen, weights):
        place = F.one_hot(chosen, self.num_experts).sum(1).cumsum(0).gather(1, chosen)
        return original(hidden_states, chosen, weights * (place <= 24))

    model = planted(model, "model.layers.1.mlp.experts", forward)
    return whole(model), stepped(model, CHUNKS)


# Faults of padding and packing

FAULTS["padding_mask_dropped"] = case(
    "llama", lambda m: (padded(with_mask(m, ATTENTION(1), lambda mask, length: None)), unpadded(m)), ATTENTION(1)
)


@fault("mamba", MIXER(2))
def padding_enters_the_state(model):
    model = with_mask(model, MIXER(2), lambda mask, length: None)
    return padded(model), unpadded(model)


@fault("window", ATTENTION(2))
def packed_documents_see_the_token_before(model):
    def widen(mask, length):
        return mask | torch.ones(length - 1, dtype=torch.bool).diag(-1)

    return packed(with_mask(model, ATTENTION(2), widen)), unpadded(model)


@fault("experts", "", "model", ATTENTION(0))
def mask_of_one_row_admits_a_pad(model):
    def run(ids):
        batch, real = pad(ids)
        mask = real.long()
        mask[2, -LENGTHS[2] - 1] = 1
        return model(input_ids=batch, attention_mask=mask).logits[real]

    return run, unpadded(model)


# Faults of gradient accumulation

FAULTS["mean_of_means"] = case(
    "llama", lambda m: (accumulated(m, 1, lambda part, every: len(part) / len(every)), accumulated(m, 4)), ""
)
FAULTS["division_forgotten"] = case("mamba", lambda m: (summed(m, 2, divide=False), summed(m, 1, divide=False)), "")


@fault("experts", "")
def tokens_counted_before_the_shift(model):
    weight = lambda part, every: (part >= 0).sum() / (every >= 0).sum()
    return accumulated(copy.deepcopy(model), [2, 1, 1], weight), accumulated(model, 4)


@fault("window", "model.layers.1.mlp.down_proj")
def weight_gradient_overwritten(model):
    def forward(self, original, x):
        self.weight.grad = None  # as a fused kernel that writes to the gradient, and does not add to it
        return original(x)

    return accumulated(planted(model, "model.layers.1.mlp.down_proj", forward), 2), accumulated(model, 4)


@fault("llama", "model.layers.2.mlp.up_proj")
def saved_input_overwritten_by_the_next_microbatch(model):
    class Stashed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, stash):
            stash["x"], ctx.stash = x.detach(), stash
            ctx.save_for_backward(weight)
            return F.linear(x, weight)

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.saved_tensors[0], grad.flatten(0, 1).T @ ctx.stash["x"].flatten(0, 1), None

    model = planted(model, "model.layers.2.mlp.up_proj", lambda self, _, x: Stashed.apply(x, self.weight, self.stash))
    model.model.layers[2].mlp.up_proj.stash = {}
    in_halves = lambda ids: sum(model(part, labels=part).loss for part in ids.chunk(2)) / 2
    return in_halves, lambda ids: model(ids, labels=ids).loss


# Sound cases

SOUND["decoding_with_position_ids"] = case(
    "experts", lambda m: (stepped(m, positions=lambda steps: steps), whole(m)), rows=1
)
SOUND["static_cache_with_room_to_spare"] = case(
    "llama", lambda m: (stepped(m, new_cache=lambda: StaticCache(m.config, 32)), whole(m)), rows=2, order=0
)
SOUND["state_reset_between_requests"] = case(
    "mamba", lambda m: (requests(m, reset=[0, 1, 2]), whole(m)), rows=2, order=0
)
SOUND["cached_against_uncached"] = case(
    "window", lambda m: (partial(next_tokens, m), partial(next_tokens, m, cached=False)), rows=2
)
SOUND["chunks_across_the_window"] = case("window", lambda m: (stepped(m, [4, 9, 1, 10]), whole(m)))
SOUND["whole_against_chunks_of_a_copy"] = case(
    "experts", lambda m: (whole(m), stepped(copy.deepcopy(m), CHUNKS)), rows=2
)
SOUND["right_against_left_padding"] = case("window", lambda m: (padded(m, left=False), padded(m)))
SOUND["left_padding"] = case("mamba", lambda m: (padded(m), unpadded(m)))
SOUND["packed_with_position_ids"] = case("llama", lambda m: (packed(m), unpadded(m)))
SOUND["uneven_microbatches_weighted_by_tokens"] = case("llama", lambda m: (accumulated(m, [1, 3]), accumulated(m, 4)))
SOUND["gradients_divided_at_the_end"] = case("mamba", lambda m: (summed(m, 4, divide=True), summed(m, 1, divide=False)))


@sound("mamba", rows=3, order=0)
def generate_against_whole(model):
    def generate(ids):
        forced = lambda row, so_far: [int(ids[row, len(so_far)])]
        options = {"max_length": LENGTH, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids[:, :PROMPT], prefix_allowed_tokens_fn=forced, **options).logits, 1)

    return generate, lambda ids: model(ids).logits[:, PROMPT - 1 : -1]


@sound("llama")
def decoding_a_left_padded_batch(model):
    def run(ids):
        batch, mask = pad(ids)
        positions, cache, logits = (mask.cumsum(1) - 1).clamp(min=0), DynamicCache(), []
        for start, end in [(0, 16)] + [(step, step + 1) for step in range(16, LENGTH)]:
            extra = {"attention_mask": mask[:, :end].long(), "position_ids": positions[:, start:end]}
            logits.append(model(batch[:, start:end], cache=cache, **extra).logits)
        return torch.cat(logits, 1)[mask]

    return run, unpadded(model)


@sound("experts")
def checkpointing_on_against_off(model):
    saving = copy.deepcopy(model.train())
    saving.activation_checkpointing_enable()
    return accumulated(saving, 4), accumulated(model, 4)


@sound("window", rows=6)
def losses_summed_before_one_backward(model):
    in_thirds = lambda ids: sum(model(part, labels=part).loss for part in ids.chunk(3)) / 3
    return lambda ids: model(ids, labels=ids).loss, in_thirds


@sound("llama", rows=2)
def eager_decoding_against_sdpa(model):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    return stepped(eager), whole(model)
