"""Faults that a CUDA graph captures without complaint, and then replays with stale numbers."""

import torch

from corpus.rules.in_torch._parts import like, same, tensors
from corpus.rules.rule import planter

planted = planter("capture", "torch", needs_a_gpu=True)


def _replays_new_numbers(function, args):
    """A graph of the result and the gradients, replayed with new numbers, gives what a plain call on those gives."""
    copies = lambda xs: [x.detach().clone().requires_grad_() for x in xs]
    cotangent, buffers, new = like(function(*args)), copies(args), [like(x, 20 + i) for i, x in enumerate(args)]

    def step(xs):
        y = function(*xs)
        return y.detach(), torch.autograd.grad(y, xs, cotangent)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(buffers)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = step(buffers)
    torch.cuda.synchronize()
    with torch.no_grad():
        for buffer, x in zip(buffers, new, strict=True):
            buffer.copy_(x)
    graph.replay()
    torch.cuda.synchronize()
    return same(results, step(copies(new)))


@planted(
    "The transformed weight is cached by address and version, so a capture after a warm-up leaves the transform out.",
    tensors((3, 5), (5,)),
    _replays_new_numbers,
)
def cached_weight_not_captured(fault):
    cache = {}

    def squashed(w):
        if not fault:
            return w.tanh()
        key = (w.data_ptr(), w._version, w.shape, w.stride(), w.dtype)
        if cache.get("key") != key:  # holding the weight keeps its address from being used again
            cache.update(key=key, weight=w.detach(), value=w.tanh())
        return cache["value"]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            t = squashed(w)
            ctx.save_for_backward(x, t)
            return x * t

        @staticmethod
        def backward(ctx, g):
            x, t = ctx.saved_tensors
            return g * t, (g * x).sum(0) * (1 - t * t)

    return Scale.apply


@planted(
    "The norm is read to the host except during a capture, which bakes the last one read into the graph.",
    tensors((3, 5)),
    _replays_new_numbers,
)
def host_number_baked_in(fault):
    last = {"norm": 1.0}

    def norm(x):
        if not fault:
            return x.norm()
        if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            last["norm"] = x.norm().item()
        return last["norm"]

    class Unit(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.norm = norm(x)
            y = x / ctx.norm
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, g):
            (y,) = ctx.saved_tensors
            return (g - y * (g * y).sum()) / ctx.norm

    return Unit.apply


@planted(
    "The backward launches a kernel on the default stream, so it runs during the capture and is not in the graph.",
    tensors((3, 5)),
    _replays_new_numbers,
)
def launch_on_default_stream(fault):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            x = ctx.saved_tensors[0].detach()
            slope = torch.empty_like(x)  # allocated here, so that the other stream sees only a launch
            if fault and x.is_cuda:
                with torch.cuda.stream(torch.cuda.default_stream(x.device)):
                    torch.cos(x, out=slope)
            else:
                torch.cos(x, out=slope)
            return g * slope

    return Sine.apply
