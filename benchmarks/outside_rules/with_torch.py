"""Subjects from PyTorch's OpInfo database: each op that has autograd and float32, on one of its own samples.

A sample is eligible if none of its tensors is empty, and one that requires a gradient has several elements. Of those,
the middle one is taken, or the next after it whose value and gradient are finite. Large ones come last.

torch_ops.txt lists the ops of PyTorch 2.13, only so that an op is in the same part with any version of PyTorch.
"""

import functools
import zlib
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

from benchmarks.outside_rules.subject import Missing, Subject
from benchmarks.outside_rules.torch_calls import TorchCall, representative

PLACES = {name: place for place, name in enumerate(Path(__file__).with_name("torch_ops.txt").read_text().split())}


def call_of(op, sample):
    def fn(*args, **kwargs):
        return sample.output_process_fn_grad(op.gradcheck_wrapper(op.get_op(), *args, **kwargs))

    return TorchCall(fn, (sample.input, *sample.args), dict(sample.kwargs))


def build(op, device="cpu"):
    device = "cuda" if device == "gpu" else device
    if torch.float32 not in op.supported_backward_dtypes(device):
        raise Missing(f"It has no backward pass in float32 on {device}.")
    torch.manual_seed(0)
    calls = [call_of(op, sample) for sample in op.sample_inputs(device, torch.float32, requires_grad=True)]
    return representative(calls)


def part_of(name):
    return PLACES.get(name, zlib.crc32(name.encode())) % 2


OPS = {op.full_name: op for op in op_db if op.supports_autograd and torch.float32 in op.supported_dtypes("cpu")}
SUBJECTS = [Subject(f"torch.{name}", functools.partial(build, OPS[name]), part_of(name)) for name in sorted(OPS)]
