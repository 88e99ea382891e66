"""Sound pieces that the kernels share."""

import jax
import torch
import torch.nn.functional as F


class _Manual(torch.autograd.Function):
    @staticmethod
    def forward(ctx, forward, *arrays):
        y, ctx.pullback = forward(*(array.detach() for array in arrays))
        return y.detach()  # a fresh handle, or a pullback that holds y would form a cycle

    @staticmethod
    def backward(ctx, g):
        grads = ctx.pullback(g)
        return None, *(grads if isinstance(grads, tuple) else (grads,))


def manual(forward, *arrays):
    """Run `forward(*arrays) -> (result, pullback)` in PyTorch with that pullback as its backward. First order only.

    Autograd rounds each gradient to the dtype of its input.
    """
    return _Manual.apply(forward, *arrays)


def with_vjp(forward, backward, *arrays):
    """Run `forward(*arrays)` in JAX with `backward(g, *arrays) -> tuple` as its backward."""
    function = jax.custom_vjp(forward)
    function.defvjp(lambda *xs: (forward(*xs), xs), lambda xs, g: backward(g, *xs))
    return function(*arrays)


def blocks(length, size):
    """Slices that cover `length`; the last may be short."""
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def padded(x, size, fill=0.0):
    """A masked load: the last axis filled up to a multiple of `size`."""
    return F.pad(x, (0, -x.shape[-1] % size), value=fill)


def centred(x, axis=-1):
    """x minus its mean, in any framework. The second pass removes the rounding error of the first mean."""
    for _ in range(2):
        x = x - x.sum(axis, keepdims=True) / max(x.shape[axis], 1)
    return x


def masked_product(weights, values, keep):
    """weights @ values, where the weights outside `keep` are zero. A NaN or infinity reaches only rows that keep it."""
    is_finite = values.isfinite()
    if is_finite.all():
        return weights @ values
    is_reached = keep.to(values.dtype) @ (~is_finite).to(values.dtype) > 0
    return weights @ torch.where(is_finite, values, 0) + torch.where(is_reached, (weights @ values).detach(), 0)


def grouped(x, q):
    """Each key or value head, repeated for the consecutive query heads that share it."""
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if x.ndim > 2 and 1 < x.shape[-3] < q.shape[-3] else x


def load(x, strides):
    """What pointer arithmetic with these strides reads. Past the end of the allocation it wraps around."""
    if not x.numel():
        return x
    memory = x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)
    offsets = torch.tensor(x.storage_offset(), device=x.device)
    for size, stride in zip(x.shape, strides, strict=True):
        offsets = offsets[..., None] + stride * torch.arange(size, device=x.device)
    return memory[offsets % len(memory)]
