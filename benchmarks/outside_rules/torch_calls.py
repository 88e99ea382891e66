"""Calls of PyTorch functions, and the choice of one among several samples."""

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.outside_rules.subject import Call, Missing, require_finite, weights

LARGE = 4096  # elements in all tensors of a sample


class TorchCall(Call):
    """A PyTorch function with its arguments."""

    def validate(self):
        inputs = [x for x in tensors((self.args, self.kwargs)) if x.requires_grad]
        results = tensors(self.fn(*self.args, **self.kwargs))
        outputs = [dense(y) for y in results if y.requires_grad and y.numel()]
        require_finite([as_numpy(y) for y in outputs], "differentiable value")
        loss = sum((y.real * torch.as_tensor(weights(y.shape), device=y.device)).sum() for y in outputs)
        gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
        require_finite([as_numpy(g) for g in gradients if g is not None], "gradient")


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def dense(x):
    return x if x.layout == torch.strided else x.to_dense()


def as_numpy(x):
    return dense(x.detach()).to(torch.complex128).numpy(force=True)


def is_eligible(call):
    inputs = tensors((call.args, call.kwargs))
    return all(x.numel() for x in inputs) and any(x.requires_grad and x.numel() > 1 for x in inputs)


def is_large(call):
    return sum(x.numel() for x in tensors((call.args, call.kwargs))) > LARGE


def representative(calls):
    """The middle eligible call, or the next after it that is valid. Large ones come last."""
    calls = list(filter(is_eligible, calls))
    middle, reason = len(calls) // 2, "All are empty, scalar or constant."
    for call in sorted(calls[middle:] + calls[:middle], key=is_large):
        try:
            call.validate()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        else:
            return call
    raise Missing(f"None of its samples will do. {reason}")
