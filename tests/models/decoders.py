"""A small PyTorch decoder with a cache of keys and values, and the ways in which people run one."""

import torch
from torch import nn

WORDS, WIDTH, HEADS = 40, 32, 2


def rotated(x, positions):
    angles = positions[:, None, :, None] * 100 ** -torch.linspace(0, 1, x.shape[-1] // 2, device=x.device)
    cos, sin, (a, b) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.stored, self.moved = (lambda x: x), (lambda positions: positions)  # a test plants its faults in these

    def forward(self, x, positions, sees, cache):
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.mix(x).chunk(3, -1))
        positions = self.moved(positions) if cache else positions
        q, k = rotated(2 * q, positions), rotated(k, positions)
        if cache:
            k, v = torch.cat([cache["k"].to(k.dtype), k], 2), torch.cat([cache["v"].to(v.dtype), v], 2)
        if cache is not None:
            cache.update(k=self.stored(k), v=self.stored(v))
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v, sees).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x, positions, sees, cache):
        x = x + self.attention(self.norm(x), positions, sees, cache)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, ids, caches=None, attention_mask=None, documents=None):
        before = caches[0]["k"].shape[2] if caches and caches[0] else 0
        keys = torch.arange(before + ids.shape[1], device=ids.device)
        positions = keys[before:]
        sees = (keys <= positions[:, None])[None, None]
        if attention_mask is not None:
            sees = sees & (attention_mask.bool()[:, None, None] | (keys == positions[:, None]))
        if documents is not None:
            sees = sees & (documents == documents[:, None])
        x = self.words(ids)
        for i, block in enumerate(self.blocks):
            x = block(x, positions[None], sees, caches[i] if caches else None)
        return self.head(x)


def decoder(dtype="float32", depth=2):
    torch.manual_seed(0)
    return Decoder(depth).to(getattr(torch, dtype))


def tokens(batch=2, length=12):
    return torch.randint(1, WORDS, (batch, length), generator=torch.Generator().manual_seed(0))


def in_steps(model, sizes):
    def decode(ids, attention_mask=None):
        caches, logits, end = [{} for _ in model.blocks], [], 0
        for part in ids.split(sizes, 1):
            end += part.shape[1]
            logits.append(model(part, caches, None if attention_mask is None else attention_mask[:, :end]))
        return torch.cat(logits, 1)

    return decode


def loss_of(model, ids, reduction="mean"):
    """Token 0 is no label."""
    logits = model(ids)[:, :-1].float().flatten(0, 1)
    return nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), ignore_index=0, reduction=reduction)


def as_a_server(model, prompt):
    """It runs what all rows begin with once, and each prompt alone. Then it decodes them together, until each ends."""

    def serve(ids):
        shared, logits = [{} for _ in model.blocks], [[] for _ in ids]
        first, own = model(ids[:1, :2], shared), []
        for row, found in zip(ids, logits, strict=True):
            own.append([dict(cache) for cache in shared])
            found += [first[0], model(row[None, 2:prompt], own[-1])[0]]
        caches = [{name: torch.cat([one[name] for one in layer]) for name in "kv"} for layer in zip(*own, strict=True)]
        for end in range(prompt, ids.shape[1]):
            count = min(len(ids), ids.shape[1] - end)
            caches = [{name: x[:count] for name, x in cache.items()} for cache in caches]
            for found, last in zip(logits, model(ids[:count, end : end + 1], caches), strict=False):
                found.append(last)
        return torch.cat([x for found in logits for x in found])

    def alone(ids):
        return torch.cat([model(row[None, : len(row) - i])[0] for i, row in enumerate(ids)])

    return serve, alone


def with_drafts(model):
    """Each call has two tokens that are kept, and one that is rejected and taken out of the cache."""

    def decode(ids):
        caches, logits = [{} for _ in model.blocks], []
        for part in ids.split(2, 1):
            logits.append(model(torch.cat([part, ids[:, :1]], 1), caches)[:, :2])
            for cache in caches:
                cache.update(k=cache["k"][:, :, :-1], v=cache["v"][:, :, :-1])
        return torch.cat(logits, 1)

    return decode, lambda ids: model(ids)
