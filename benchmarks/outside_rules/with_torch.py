"""Subjects from PyTorch's OpInfo database: each op that has autograd and float32, on one of its own samples.

A sample is eligible if none of its tensors is empty, and one that requires a gradient has several elements. Of those,
the middle one is taken, or the next after it whose value and gradient are finite. Large ones come last.

torch_ops.txt lists the ops of PyTorch 2.13, only so that an op is in the same half with any version of PyTorch.
"""

import functools
import zlib
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from benchmarks.outside_rules.subject import Call, Missing, Subject, require_finite, weights

LARGE = 4096  # elements in all tensors of a sample
PLACES = {name: place for place, name in enumerate(Path(__file__).with_name("torch_ops.txt").read_text().split())}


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


def call_of(op, sample):
    def fn(*args, **kwargs):
        return sample.output_process_fn_grad(op.gradcheck_wrapper(op.get_op(), *args, **kwargs))

    return TorchCall(fn, (sample.input, *sample.args), dict(sample.kwargs))


def is_eligible(call):
    inputs = tensors((call.args, call.kwargs))
    return all(x.numel() for x in inputs) and any(x.requires_grad and x.numel() > 1 for x in inputs)


def is_large(call):
    return sum(x.numel() for x in tensors((call.args, call.kwargs))) > LARGE


def build(op, device="cpu"):
    device = "cuda" if device == "gpu" else device
    if torch.float32 not in op.supported_backward_dtypes(device):
        raise Missing(f"It has no backward pass in float32 on {device}.")
    torch.manual_seed(0)
    calls = [call_of(op, sample) for sample in op.sample_inputs(device, torch.float32, requires_grad=True)]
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


def half_of(name):
    return PLACES.get(name, zlib.crc32(name.encode())) % 2


OPS = {op.full_name: op for op in op_db if op.supports_autograd and torch.float32 in op.supported_dtypes("cpu")}
SUBJECTS = [Subject(f"torch.{name}", functools.partial(build, OPS[name]), half_of(name)) for name in sorted(OPS)]
