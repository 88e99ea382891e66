"""Faults that show under `checkpoint`, and custom operators that break what they declare to a compiler."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import CheckpointError, checkpoint

from corpus.rules.in_torch._parts import calling, gradients, operator, operator_name, same, tensors
from corpus.rules.rule import planter, without_raising

planted = planter("staging", "torch")


def _under_checkpoint(function, args):
    staged = lambda *args: checkpoint(function, *args, use_reentrant=False)
    return same(gradients(staged, args), gradients(function, args))


def _fake_is_as_real(function, args):
    layout = lambda y: (y.shape, y.dtype, y.stride())
    x = args[0].detach()
    real = function(x)
    with FakeTensorMode() as mode:
        return layout(function(mode.from_tensor(x))) == layout(real)


def _input_is_kept(function, args):
    x = args[0].detach().clone()
    function.operator(x)
    return torch.equal(x, args[0])


def _result_is_fresh(function, args):
    x = args[0].detach()
    return function.operator(x).untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@planted(
    "The scale travels as an attribute of a saved tensor, and the tensor that checkpoint recomputes lacks it.",
    tensors((3, 5)),
    _under_checkpoint,
)
def attribute_on_saved_tensor(fault):
    class ScaledSine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            (x if fault else ctx).scale = 1.5
            ctx.save_for_backward(x)
            return 1.5 * x.sin()

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * x.cos() * getattr(x if fault else ctx, "scale", 1.0)

    return lambda x: ScaledSine.apply(x + 1)


@planted(
    "The backward reads ctx.saved_tensors twice, which checkpoint allows only once.",
    tensors((3, 5), (3, 5)),
    without_raising(_under_checkpoint, CheckpointError),
)
def saved_tensors_read_twice(fault):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gate):
            ctx.save_for_backward(x, gate)
            return x * gate.sin()

        @staticmethod
        def backward(ctx, g):
            x, gate = (ctx.saved_tensors[0], ctx.saved_tensors[1]) if fault else ctx.saved_tensors
            return g * gate.sin(), g * x * gate.cos()

    return Gate.apply


@planted(
    "A saved buffer is filled after the Function returns, and checkpoint stops recomputing before that.",
    tensors((3, 5)),
    _under_checkpoint,
)
def saved_buffer_filled_late(fault):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, slope):
            ctx.save_for_backward(slope)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0], None

    def function(x):
        slope = torch.zeros_like(x) if fault else x.detach().cos()
        y = Sine.apply(x, slope)
        if fault:
            slope.data.copy_(x.detach().cos())
        return y

    return function


@planted("The operator shifts its input in place, and declares no mutation.", tensors((3, 5)), _input_is_kept)
def mutation_not_declared(fault):
    def kernel(x):
        largest = x.amax(-1, True)
        e = (x.sub_(largest) if fault else x - largest).exp()
        return e / e.sum(-1, True)

    op = operator("softmax", fault, kernel, lambda g, y: y * (g - (g * y).sum(-1, True)))
    return calling(op, lambda x: x * 0.5)


@planted(
    "The operator returns a view of an input that is contiguous already, and declares no alias.",
    tensors((3, 5)),
    _result_is_fresh,
)
def alias_not_declared(fault):
    name = operator_name("pack", fault)
    copy = lambda x: x.clone(memory_format=torch.contiguous_format)
    torch.library.define(name, "(Tensor x) -> Tensor")
    torch.library.impl(name, "default", lambda x: (x.contiguous() if fault else copy(x)).view(-1))
    torch.library.register_fake(name, lambda x: x.new_empty(x.numel()))
    torch.library.register_autograd(
        name,
        lambda ctx, g: g.reshape(ctx.shape),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[0].shape),
    )
    return calling(getattr(torch.ops.rule_corpus, name.split("::")[1]).default, torch.sin)


@planted("The fake keeps a dimension that the operator drops.", tensors((3, 5)), _fake_is_as_real)
def fake_shape_wrong(fault):
    fake = lambda x: x.new_empty((*x.shape[:-1], 1) if fault else x.shape[:-1])
    backward = lambda g, y: g[..., None].expand(*g.shape, 5)
    return calling(operator("sum_of_five", fault, lambda x: x.sum(-1), backward, fake), torch.sin)


@planted("The fake has the input's dtype, though the operator widens it.", tensors((3, 5)), _fake_is_as_real)
def fake_dtype_wrong(fault):
    fake = lambda x: torch.empty_like(x, dtype=x.dtype if fault else torch.float64)
    return calling(operator("wide_exp", fault, lambda x: x.double().exp(), lambda g, y: g * y, fake))


@planted("The fake is row-major, though the operator's result is column-major.", tensors((3, 5)), _fake_is_as_real)
def fake_strides_wrong(fault):
    fake = lambda x: x.new_empty(x.shape) if fault else x.new_empty(x.mT.shape).mT
    return calling(operator("column_exp", fault, lambda x: x.mT.contiguous().exp().mT, lambda g, y: g * y, fake))
