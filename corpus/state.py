"""Faults in what a kernel keeps between calls, and in the memory around its arrays."""

import random

import torch

import refops
from corpus._parts import load, manual
from corpus.entry import planted

_SCHEDULER = random.Random(0)


def _silu(x):
    return x * x.sigmoid()


def _silu_slope(x):
    return x.sigmoid() * (1 + x * (-x).sigmoid())


def _softmax(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def _rstd(x):
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def _rms_input_gradient(scaled, x):
    rstd = _rstd(x)
    unit = x * rstd
    return (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * rstd


class _SavedOnClass(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.holder = _SavedOnClass if fault else None
        (ctx.holder or ctx).slope = _silu_slope(x)
        return _silu(x)

    @staticmethod
    def backward(ctx, g):
        return g * (ctx.holder or ctx).slope, None


@planted(refops.silu, "The slope is saved on the class, so a later forward replaces it before its backward.")
def silu_saved_on_class(x, *, fault):
    return _SavedOnClass.apply(x, fault)


class _SharedOutput(torch.autograd.Function):
    buffer = None

    @staticmethod
    def forward(ctx, x, fault):
        ctx.save_for_backward(x)
        if not fault:
            return _silu(x)
        buffer = _SharedOutput.buffer
        if buffer is None or (buffer.shape, buffer.dtype, buffer.device) != (x.shape, x.dtype, x.device):
            buffer = _SharedOutput.buffer = x.new_empty(x.shape)
        return buffer.data.copy_(_silu(x))  # `data` hides the write from autograd, as a raw pointer does

    @staticmethod
    def backward(ctx, g):
        return g * _silu_slope(*ctx.saved_tensors), None


@planted(refops.silu, "Calls of one shape share an output buffer, so each overwrites the result before it.")
def silu_shared_output(x, *, fault):
    return _SharedOutput.apply(x, fault)


class _CachedByPointer(torch.autograd.Function):
    key = source = result = None

    @staticmethod
    def forward(ctx, x, fault):
        ctx.save_for_backward(x)
        if not fault:
            return _silu(x)
        cache, key = _CachedByPointer, (x.data_ptr(), x.shape, x.stride(), x.dtype)
        if key != cache.key:  # the source is held, so that no other array is given its address
            cache.key, cache.source, cache.result = key, x.detach(), _silu(x)
        return cache.result.clone()

    @staticmethod
    def backward(ctx, g):
        return g * _silu_slope(*ctx.saved_tensors), None


@planted(refops.silu, "The result is cached by data pointer, and goes stale when the input is updated in place.")
def silu_cached_by_pointer(x, *, fault):
    return _CachedByPointer.apply(x, fault)


@planted(refops.softmax, "The backward works in its saved probabilities, which a second backward needs.")
def softmax_backward_spends_saved(x, *, fault):
    def forward(x):
        saved = _softmax(x)

        def pullback(g):
            work = saved if fault else saved.clone()
            return work.mul_(g - (g * work).sum(-1, keepdim=True)).clone()

        return saved.clone(), pullback

    return manual(forward, x)


@planted(refops.softmax, "A second backward reads its cotangent with the strides of the first.")
def softmax_remembers_cotangent_strides(x, *, fault):
    def forward(x):
        y, launch = _softmax(x), {}

        def pullback(g):
            g = load(g, launch.setdefault("strides", g.stride()) if fault else g.stride())
            return y * (g - (g * y).sum(-1, keepdim=True))

        return y.clone(), pullback

    return manual(forward, x)


class _FrozenWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, fault):
        ctx.save_for_backward(x, weight)
        ctx.fault = fault
        return x * _rstd(x) * weight

    @staticmethod
    def backward(ctx, g):
        x, weight = ctx.saved_tensors
        trains = ctx.needs_input_grad[1]
        dx = _rms_input_gradient(g if ctx.fault and not trains else g * weight, x)
        return dx, (g * (x * _rstd(x))).sum_to_size(weight.shape) if trains else None, None


@planted(refops.rms_norm, "The backward takes a frozen weight for an absent one, and leaves it out.")
def rms_norm_frozen_weight_dropped(x, weight, *, fault):
    return _FrozenWeight.apply(x, weight, fault)


@planted(refops.rms_norm, "The weight gradient is added into a buffer that was never cleared.")
def rms_norm_accumulates_into_empty(x, weight, *, fault):
    def forward(x, weight):
        unit = x * _rstd(x)

        def pullback(g):
            d_weight = (torch.empty if fault else torch.zeros)(weight.shape, dtype=x.dtype, device=x.device)
            return _rms_input_gradient(g * weight, x), d_weight.add_((g * unit).sum_to_size(weight.shape))

        return unit * weight, pullback

    return manual(forward, x, weight)


@planted(refops.silu, "The store is masked with <= for <, so it writes one element past the end of the output.")
def silu_writes_past_output(x, *, fault):
    def forward(x):
        y = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(_silu(x))
        end = y.storage_offset() + y.numel()
        # The stray store lands only where the allocation goes on. Elsewhere it is dropped, to spare the heap.
        if fault and y.numel() and end < y.untyped_storage().nbytes() // y.element_size():
            y.data.as_strided((1,), (1,), end).zero_()
        return y, lambda g: g * _silu_slope(x)

    return manual(forward, x)


@planted(refops.silu, "A contiguous view is read from the start of its storage, not from its own offset.")
def silu_ignores_storage_offset(x, *, fault):
    def forward(x):
        x = x.contiguous()
        x = x.as_strided(x.shape, x.stride(), 0) if fault else x
        return _silu(x), lambda g: g * _silu_slope(x)

    return manual(forward, x)


@planted(refops.sum, "On 1 launch in 500, two programs race and one row loses a partial sum.", params={"axis": -1})
def sum_rare_race(x, *, fault):
    def forward(x):
        parts = [part.sum(-1) for part in x.chunk(8, -1)]
        _SCHEDULER.shuffle(parts)  # atomics land in any order, which moves the last bits of the twin too
        if fault and _SCHEDULER.randrange(500) == 0 and x.numel():
            parts[0].view(-1)[_SCHEDULER.randrange(parts[0].numel())] = 0
        return sum(parts), lambda g: g[..., None].expand(x.shape).clone()

    return manual(forward, x)
