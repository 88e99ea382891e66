"""Dropout kernels that draw their own mask."""

import torch

import refops
from corpus._parts import manual
from corpus.entry import planted

_RATE = {"p": 0.1}


def _mask(shape, device, seed):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.rand(shape, generator=generator, device=device) >= 0.1


def _seed():
    return int(torch.randint(2**31, ()))


def _dropped(x, keep):
    return torch.where(keep, x.float() * (1 / 0.9), 0).to(x.dtype)


@planted(refops.dropout, "The seed is a constant, so every call draws the same mask.", params=_RATE)
def dropout_seed_never_advances(x, *, fault):
    return _dropped(x, _mask(x.shape, x.device, 42 if fault else _seed()))


@planted(
    refops.dropout,
    "The random counter lacks the offset of its tile, so every tile of 1024 elements has the same mask.",
    dtype="bfloat16",
    params=_RATE,
)
def dropout_same_mask_in_each_tile(x, *, fault):
    counters = torch.arange(x.numel(), device=x.device).view(x.shape)
    return _dropped(x, _mask(x.numel(), x.device, _seed())[counters % 1024 if fault else counters])


@planted(refops.dropout, "The backward draws its mask again from a seed that has moved on.", params=_RATE)
def dropout_backward_other_mask(x, *, fault):
    def forward(x):
        seed = _seed()
        y = _dropped(x, _mask(x.shape, x.device, seed))
        return y, lambda g: _dropped(g, _mask(x.shape, x.device, seed + 1 if fault else seed))

    return manual(forward, x)


@planted(refops.dropout, "Four random bits decide each element, so 12.5% are dropped, not 10%.", params=_RATE)
def dropout_coarse_threshold(x, *, fault):
    levels = 2**4 if fault else 2**24
    return _dropped(x, torch.randint(levels, x.shape, device=x.device) >= 0.1 * levels)
