"""Faults that show only when some gradients are not wanted, or some results are not used."""

import torch

from corpus.rules.in_torch._parts import gradients, like, same, tensors
from corpus.rules.rule import planter, without_raising

planted = planter("wanted", "torch")


def _only(*wanted):
    """The proof that these gradients are the same whether or not the others are wanted too."""

    def proof(function, args):
        every = gradients(function, args)
        return same(gradients(function, args, wanted), [every[i] for i in wanted])

    return proof


def _result_alone(used):
    """The proof that leaving the other results out is the same as giving them cotangents of zeros."""

    def proof(function, args):
        results = function(*args)
        padded = torch.autograd.grad(results, args, [like(y) * (i == used) for i, y in enumerate(results)])
        return same(gradients(lambda *args: function(*args)[used], args), padded)

    return proof


def _float_as_tensor(function, args):
    x, number = args
    return same(gradients(function, args, [0]), gradients(function, (x, torch.tensor(number)), [0]))


def _affine(gradients_of):
    """x @ w + bias, whose backward is `gradients_of(needs_input_grad, g, x, w)`."""

    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w, bias):
            ctx.save_for_backward(x, w)
            return x @ w + bias

        @staticmethod
        def backward(ctx, g):
            return gradients_of(ctx.needs_input_grad, g, *ctx.saved_tensors)

    return Affine.apply


@planted("The bias's gradient is guarded by the weight's flag.", tensors((3, 5), (5, 4), (4,)), _only(2))
def flag_of_the_neighbour(fault):
    def backward(needs, g, x, w):
        d_bias = g.sum(0) if needs[1 if fault else 2] else None
        return g @ w.T if needs[0] else None, x.T @ g if needs[1] else None, d_bias

    return _affine(backward)


@planted(
    "A fused path for a frozen weight between a live input and a live bias averages the bias's gradient.",
    tensors((3, 5), (5, 4), (4,), frozen=[1]),
    _only(0, 2),
)
def frozen_weight_path(fault):
    def backward(needs, g, x, w):
        if needs == (True, False, True):
            return g @ w.T, None, g.mean(0) if fault else g.sum(0)
        return g @ w.T, x.T @ g, g.sum(0)

    return _affine(backward)


@planted(
    "The activation's slope is applied in the input's branch, and the weight's branch relies on that.",
    tensors((3, 5), (5, 4)),
    _only(1),
)
def shared_step_in_one_branch(fault):
    class DenseTanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            y = (x @ w).tanh()
            ctx.save_for_backward(x, w, y)
            return y

        @staticmethod
        def backward(ctx, g):
            (x, w, y), needs = ctx.saved_tensors, ctx.needs_input_grad
            if needs[0] or not fault:
                g = g * (1 - y * y)
            return g @ w.T if needs[0] else None, x.T @ g if needs[1] else None

    return DenseTanh.apply


def _add_and_activate(gradient_of):
    """The activation of x + residual, and that sum. An unused result's cotangent is None."""

    class AddTanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, residual):
            ctx.set_materialize_grads(False)
            y = (x + residual).tanh()
            ctx.save_for_backward(y)
            return y, x + residual

        @staticmethod
        def backward(ctx, g, g_sum):
            if g is None and g_sum is None:
                return None, None
            return (gradient_of(g, g_sum, 1 - ctx.saved_tensors[0].square()),) * 2

    return AddTanh.apply


@planted(
    "The backward returns no gradient when the first result is unused, though the second is used.",
    tensors((3, 5), (3, 5)),
    _result_alone(1),
)
def unused_result_ends_backward(fault):
    def backward(g, g_sum, slope):
        if g is None:
            return None if fault else g_sum
        return g * slope if g_sum is None else g * slope + g_sum

    return _add_and_activate(backward)


@planted(
    "The backward adds the second result's cotangent without asking whether it is None.",
    tensors((3, 5), (3, 5)),
    without_raising(_result_alone(0), TypeError),
)
def missing_cotangent_added(fault):
    def backward(g, g_sum, slope):
        if g is None:
            return g_sum
        return g * slope if g_sum is None and not fault else g * slope + g_sum

    return _add_and_activate(backward)


@planted(
    "The scale is saved only when it is a tensor, and the backward takes a Python float to be 1.",
    tensors((3, 5), 0.6),
    _float_as_tensor,
)
def float_scale_not_saved(fault):
    class ScaledSine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x, scale if torch.is_tensor(scale) else None)
            ctx.number = 1.0 if fault or torch.is_tensor(scale) else scale
            return x.sin() * scale

        @staticmethod
        def backward(ctx, g):
            x, scale = ctx.saved_tensors
            d_scale = (g * x.sin()).sum_to_size(scale.shape) if ctx.needs_input_grad[1] else None
            return g * x.cos() * (ctx.number if scale is None else scale), d_scale

    return ScaledSine.apply
