"""A hand-written derivative that is off by a factor."""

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
