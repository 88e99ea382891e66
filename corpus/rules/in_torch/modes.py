"""Faults that make forward and reverse mode differ, at the first order or the second."""

import torch
from torch.func import grad, jacfwd, jacrev

from corpus.rules.in_torch._parts import custom, gradients, like, loss, same, tensors
from corpus.rules.rule import planter

planted = planter("modes", "torch")


def _forward_is_reverse(function, args):
    return same(jacfwd(loss(function), tuple(range(len(args))))(*args), gradients(function, args))


def _as_reverse_over_reverse(outer, inner):
    """The proof that `outer` over `inner` gives the Hessian that reverse mode gives alone."""
    return lambda function, args: same(outer(inner(loss(function)))(*args), jacrev(grad(loss(function)))(*args))


def _hessian_is_symmetric(function, args):
    blocks = torch.autograd.functional.hessian(loss(function), args)
    return same(blocks[0][1], blocks[1][0].T)


def _hessian_is_slope_of_gradient(function, args):
    x = args[0].detach().double()
    v = like(x, 7)
    (above,), (below,) = (gradients(function, [x + step * v]) for step in (1e-5, -1e-5))
    return same(torch.autograd.functional.vhp(loss(function), x, v)[1], (above - below) / 2e-5)


@planted(
    "The jvp of a quotient has the wrong sign on the denominator's term, while the backward is right.",
    tensors((3, 5), (3, 5)),
    _forward_is_reverse,
)
def jvp_sign_wrong(fault):
    def jvp(tangents, x, s):
        return (tangents[0] + (1 if fault else -1) * x * tangents[1]) / s.exp()

    return custom(lambda x, s: x / s.exp(), lambda g, x, s: (g / s.exp(), -g * x / s.exp()), jvp)


@planted(
    "The jvp of a rotation is copied from the backward, so it turns the tangent the opposite way.",
    tensors((3, 4)),
    _forward_is_reverse,
)
def jvp_copied_from_backward(fault):
    def turn(x, sign):
        a, b = x.chunk(2, -1)
        return torch.cat([0.8 * a - sign * 0.6 * b, 0.8 * b + sign * 0.6 * a], -1)

    return custom(lambda x: turn(x, 1), lambda g, x: turn(g, -1), lambda ts, x: turn(ts[0], -1 if fault else 1))


@planted(
    "The backward of an RMS norm uses the reciprocal root that the forward saved, which has no graph.",
    tensors((3, 5)),
    _hessian_is_slope_of_gradient,
    order=2,
)
def saved_statistic_has_no_graph(fault):
    rstd = lambda x: (x.square().mean(-1, True) + 1e-3).rsqrt()

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, rstd(x))
            return x * rstd(x)

        @staticmethod
        def backward(ctx, g):
            x, saved = ctx.saved_tensors
            r = saved if fault else rstd(x)
            return r * (g - x * r * r * (g * x).mean(-1, True))

    return Norm.apply


@planted(
    "The double backward returns no gradient for the weight, so one mixed block of the Hessian is zero.",
    tensors((5,), (5,)),
    _hessian_is_symmetric,
    order=2,
)
def double_backward_omits_weight(fault):
    def double_backward(h, g, x, w):
        return h * x.cos() * w, -h * g * x.sin() * w, None if fault else h * g * x.cos()

    input_gradient = custom(lambda g, x, w: g * x.cos() * w, double_backward)
    return custom(lambda x, w: x.sin() * w, lambda g, x, w: (input_gradient(g, x, w), g * x.sin()))


def _times_cosine(sign=-1):
    """t * cos(x). PyTorch takes a jvp's own tangent only through a Function, and not through plain arithmetic."""
    return custom(
        lambda t, x: t * x.cos(),
        lambda h, t, x: (h * x.cos(), -h * t * x.sin()),
        lambda ts, t, x: ts[0] * x.cos() + sign * ts[1] * t * x.sin(),
    )


@planted(
    "The backward's own Function has a wrong sign in its jvp, which only forward over reverse uses.",
    tensors((5,)),
    _as_reverse_over_reverse(jacfwd, grad),
    order=2,
)
def jvp_of_backward_wrong(fault):
    pull, push = _times_cosine(1 if fault else -1), _times_cosine()
    return custom(lambda x: x.sin(), pull, lambda ts, x: push(ts[0], x))


@planted(
    "The jvp detaches the saved input, so a derivative of a tangent is lost while those of a gradient are right.",
    tensors((5,)),
    _as_reverse_over_reverse(jacrev, jacfwd),
    order=2,
)
def jvp_detaches_input(fault):
    slope = _times_cosine()
    return custom(lambda x: x.sin(), slope, lambda ts, x: slope(ts[0], x.detach() if fault else x))
