"""Examples, autograd functions, custom operators and comparisons for the PyTorch rules."""

import torch

from corpus.rules.rule import agree, numbers


def tensors(*shapes, frozen=()):
    """Examples of these shapes, which require gradients unless `frozen`. A Python float is passed as it is."""

    def examples(device):
        place = "cuda" if device == "gpu" else "cpu"
        make = lambda i, shape: torch.tensor(numbers(shape, i), device=place, requires_grad=i not in frozen)
        return tuple(s if isinstance(s, float) else make(i, s) for i, s in enumerate(shapes))

    return examples


def like(x, seed=50):
    return torch.tensor(numbers(tuple(x.shape), seed), dtype=x.dtype, device=x.device)


def leaves(result):
    return [result] if torch.is_tensor(result) else [x for part in result for x in leaves(part)]


def same(actual, expected):
    return agree(*([x.numpy(force=True) for x in leaves(side)] for side in (actual, expected)))


def loss(function):
    """A sum of the function's results with fixed random weights."""
    return lambda *args: sum((y * like(y)).sum() for y in leaves(function(*args)))


def gradients(function, args, wanted=None):
    """The gradients of `loss(function)` in the wanted arguments, or in all, when no others require one."""
    wanted = range(len(args)) if wanted is None else wanted
    args = [x.detach().clone().requires_grad_(i in wanted) if torch.is_tensor(x) else x for i, x in enumerate(args)]
    return torch.autograd.grad(loss(function)(*args), [args[i] for i in wanted], materialize_grads=True)


def custom(forward, backward, jvp=None, vmap=None):
    """The `apply` of an autograd.Function that saves its inputs for `backward(g, *args)` and `jvp(ts, *args)`."""

    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    methods = {"forward": forward, "setup_context": setup_context}
    methods["backward"] = lambda ctx, g: backward(g, *ctx.saved_tensors)
    if jvp:
        methods["jvp"] = lambda ctx, *tangents: jvp(tangents, *ctx.saved_tensors)
    if vmap:
        methods["vmap"] = vmap
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("Custom", (torch.autograd.Function,), members | {"generate_vmap_rule": not vmap}).apply


def operator_name(name, fault):
    return f"rule_corpus::{name}_{int(fault)}"


def operator(name, fault, kernel, backward, fake=torch.empty_like):
    """A custom operator of one tensor, whose gradient is `backward(g, result)`."""
    op = torch.library.custom_op(operator_name(name, fault), kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(lambda x: fake(x))
    op.register_autograd(
        lambda ctx, g: backward(g, *ctx.saved_tensors),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
    )
    return op


def calling(op, before=lambda x: x):
    """A function that calls a custom operator, and names it in the attribute `operator` for opcheck."""

    def function(x):
        return op(before(x))

    function.operator = op
    return function
