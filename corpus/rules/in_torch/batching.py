"""Faults that make `torch.vmap` differ from a loop."""

import torch

from corpus.rules.in_torch._parts import calling, custom, gradients, loss, operator, same, tensors
from corpus.rules.rule import numbers, planter

planted = planter("batching", "torch")


def _loop(function, dims):
    def looped(*args):
        size = next(x.shape[d] for x, d in zip(args, dims, strict=True) if d is not None)
        take = lambda i: [x if d is None else x.select(d, i) for x, d in zip(args, dims, strict=True)]
        return torch.stack([function(*take(i)) for i in range(size)])

    return looped


def _as_a_loop(*dims, size=2, way=lambda over, f: over(f), depth=1):
    """The proof that `way(over, function)` is the same whether `over` is vmap or a loop."""

    def proof(function, args):
        for _ in range(depth):
            shapes = [(*x.shape[:d], size, *x.shape[d:]) for x, d in zip(args, [d or 0 for d in dims], strict=True)]
            args = [x if dims[i] is None else torch.tensor(numbers(shapes[i], 10 + i)) for i, x in enumerate(args)]
        mapped, looped = way(lambda f: torch.vmap(f, dims), function), way(lambda f: _loop(f, dims), function)
        return same(mapped(*args), looped(*args))

    return proof


def _in_front(info, dims, *args):
    pairs = zip(args, dims, strict=True)
    return [x.expand(info.batch_size, *x.shape) if d is None else x.movedim(d, 0) for x, d in pairs]


def _scale_backward(g, x, w):
    return g * w * x.cos(), (g * x.sin()).sum(0)


@planted(
    "The vmap rule moves the batch to the front but reports it where it came in.",
    tensors((4, 4)),
    _as_a_loop(1, size=4),
)
def result_dimension_misreported(fault):
    def vmap(info, dims, x):
        return running(x.movedim(dims[0], 0)), dims[0] if fault else 0

    running = custom(lambda x: x.cumsum(-1), lambda g, x: g.flip(-1).cumsum(-1).flip(-1), vmap=vmap)
    return running


@planted(
    "The operator's vmap rule folds the batch into the rows, though the operator takes a mean over the rows.",
    tensors((3, 5)),
    _as_a_loop(0),
)
def batch_folded_into_statistics(fault):
    op = operator("centre_columns", fault, lambda x: x - x.mean(0), lambda g, y: g - g.mean(0))

    @op.register_vmap
    def vmap(info, dims, x):
        if fault:
            x = x.movedim(dims[0], 0)
            return op(x.flatten(0, 1)).reshape(x.shape), 0
        return op(x.movedim(dims[0], 1)), 1

    return calling(op)


@planted(
    "The operator's vmap rule assumes that the batch is not the last dimension, over which it normalizes.",
    tensors((3, 5)),
    _as_a_loop(2),
)
def batch_assumed_not_last(fault):
    op = operator("log_softmax", fault, lambda x: x - x.logsumexp(-1, True), lambda g, y: g - y.exp() * g.sum(-1, True))
    op.register_vmap(lambda info, dims, x: (op(x), dims[0]) if fault else (op(x.movedim(dims[0], 0)), 0))
    return calling(op)


@planted(
    "The vmap rule adds the dimension for the rows to a batched weight only if the shapes do not broadcast already.",
    tensors((3, 5), (5,)),
    _as_a_loop(0, 0, size=3),
)
def weight_broadcast_along_rows(fault):
    def vmap(info, dims, x, w):
        x, batch = _in_front(info, dims, x, w)
        fits = fault and dims[1] is not None and batch.shape == x.shape[1:]
        return x.sin() * (batch if fits else batch[:, None]), 0

    return custom(lambda x, w: x.sin() * w, _scale_backward, vmap=vmap)


@planted(
    "The vmap rule detaches the weight as the raw kernel's wrapper does, so a gradient of the vmap misses it.",
    tensors((3, 5), (5,)),
    _as_a_loop(0, None, way=lambda over, f: lambda *args: gradients(over(f), args)),
)
def vmap_rule_detaches(fault):
    def vmap(info, dims, x, w):
        x, w = _in_front(info, dims, x, w.detach() if fault else w)
        return x.sin() * w[:, None], 0

    return custom(lambda x, w: x.sin() * w, _scale_backward, vmap=vmap)


@planted(
    "The kernel for the bias's gradient sums over the batch too, so each example gets the gradient of all.",
    tensors((3, 5), (5,)),
    _as_a_loop(0, None, way=lambda over, f: over(torch.func.grad(loss(f), 1))),
)
def per_example_gradients_summed(fault):
    def vmap(info, dims, g):
        g = g.movedim(dims[0], 0)
        return (g.sum((0, 1)), None) if fault else (g.sum(1), 0)

    column_sums = custom(lambda g: g.sum(0), lambda h, g: h.expand_as(g), vmap=vmap)

    def backward(g, x, bias):
        g = g * (x + bias).cos()
        return g, column_sums(g)

    return custom(lambda x, bias: (x + bias).sin(), backward)


@planted(
    "The vmap rule flattens from dimension 1, which under two levels of vmap takes the inner batch into the norm.",
    tensors((5,)),
    _as_a_loop(0, way=lambda over, f: over(over(f)), depth=2),
)
def nested_batches_flattened(fault):
    def vmap(info, dims, x):
        x = x.movedim(dims[0], 0)
        return unit(x.flatten(1)).reshape(x.shape) if fault else unit(x), 0

    def backward(g, x):
        r = (x.square().sum(-1, True) + 1).rsqrt()
        return r * (g - x * r * r * (g * x).sum(-1, True))

    unit = custom(lambda x: x * (x.square().sum(-1, True) + 1).rsqrt(), backward, vmap=vmap)
    return unit
