"""Hand-written derivatives for PyTorch."""

import pytest

torch = pytest.importorskip("torch")


class Scaled(torch.autograd.Function):
    """The identity, with `factor` times its gradient."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, g):
        return g * context.factor, None


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def torch_rule(function, slope):
    """An elementwise function whose backward pass multiplies by `slope(x)`."""

    class Rule(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return function(x)

        @staticmethod
        def backward(ctx, g):
            return g * slope(*ctx.saved_tensors)

    return Rule.apply
