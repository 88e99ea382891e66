"""JAX and PyTorch behind the few names that a test needs to write one function for both."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest


class InJax:
    name, xp = "jax", jnp

    def array(self, x, dtype):
        return jnp.asarray(x, dtype)

    def cast(self, x, dtype):
        return x.astype(dtype)

    def softmax(self, x):
        return jax.nn.softmax(x)

    def added_in_a_loop(self, rows):
        return jax.lax.scan(lambda total, row: (total + row, None), jnp.zeros_like(rows[0]), rows)[0]

    def with_rule(self, forward, backward):
        """`backward` gets the arguments and then the cotangent, and gives a tuple."""
        function = jax.custom_vjp(lambda *xs: forward(*xs))
        function.defvjp(lambda *xs: (forward(*xs), xs), lambda xs, g: backward(*xs, g))
        return function


class InTorch:
    name = "torch"

    @property
    def xp(self):
        return pytest.importorskip("torch")

    def array(self, x, dtype):
        return self.cast(self.xp.tensor(np.asarray(x)), dtype)

    def cast(self, x, dtype):
        return x.to(getattr(self.xp, dtype) if isinstance(dtype, str) else dtype)

    def softmax(self, x):
        return x.softmax(-1)

    def added_in_a_loop(self, rows):
        return sum(rows.unbind())

    def with_rule(self, forward, backward):
        class Rule(self.xp.autograd.Function):
            @staticmethod
            def forward(context, *xs):
                context.save_for_backward(*xs)
                return forward(*xs)

            @staticmethod
            def backward(context, g):
                return backward(*context.saved_tensors, g)

        return lambda *xs: Rule.apply(*xs)


in_both = pytest.mark.parametrize("own", [InJax(), InTorch()], ids=lambda own: own.name)


def is_ok(entry_point, *args, **options):
    try:
        return entry_point(*args, **options).ok
    except AssertionError:
        return False
