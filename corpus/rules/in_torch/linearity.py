"""Faults that make a rule other than linear in its tangent or cotangent."""

import torch

from corpus.rules.in_torch._parts import custom, like, same, tensors
from corpus.rules.rule import planter

planted = planter("linearity", "torch")


def _scales_by(factor):
    """The proof that a cotangent times `factor` gives the gradients times `factor`."""

    def proof(function, args):
        y = function(*args)
        pull = lambda g: torch.autograd.grad(y, args, g, retain_graph=True)
        return same(pull(like(y) * factor), [g * factor for g in pull(like(y))])

    return proof


def _tangent_changes_sign(function, args):
    push = lambda t: torch.func.jvp(function, args, (t,))[1]
    return same(push(-like(args[0])), -push(like(args[0])))


@planted(
    "The backward of a loss multiplies by its cotangent twice, which a cotangent of 1 hides.",
    tensors((3, 5)),
    _scales_by(3.0),
)
def cotangent_applied_twice(fault):
    def backward(g, x):
        dx = g * x.softmax(-1)
        return g * dx if fault else dx

    return custom(lambda x: x.logsumexp(-1).sum(), backward)


@planted(
    "The backward limits the gradient's norm to 1000, which a scaled loss exceeds.",
    tensors((3, 5)),
    _scales_by(65536.0),
)
def gradient_norm_limited(fault):
    def backward(g, x):
        dx = g * x.cos()
        return dx * (1000 / dx.norm().clamp(min=1000)) if fault else dx

    return custom(lambda x: x.sin(), backward)


@planted(
    "The backward divides the cotangent by its largest element plus 1e-8, and multiplies back without that term.",
    tensors((3, 5), (5, 4)),
    _scales_by(2.0**-30),
)
def rescaling_not_undone(fault):
    def backward(g, x, w):
        largest = g.detach().abs().max()
        unit, scale = g / (largest + 1e-8), largest if fault else largest + 1e-8
        return unit @ w.T * scale, x.T @ unit * scale

    return custom(lambda x, w: x @ w, backward)


@planted(
    "The backward adds a weight decay of 1e-6 to the gradient, whatever the cotangent is.",
    tensors((3, 5), (5, 4)),
    _scales_by(2.0**-20),
)
def decay_added_in_backward(fault):
    return custom(lambda x, w: x @ w, lambda g, x, w: (g @ w.T, x.T @ g + 1e-6 * w if fault else x.T @ g))


@planted(
    "The jvp of a ReLU applies the ReLU to the masked tangent, which is right for positive tangents only.",
    tensors((3, 5)),
    _tangent_changes_sign,
)
def tangent_rectified(fault):
    def jvp(tangents, x):
        masked = tangents[0] * (x > 0)
        return masked.relu() if fault else masked

    return custom(lambda x: x.relu(), lambda g, x: g * (x > 0), jvp)
