"""Subjects from PyTorch's ModuleInfo database: each module, as a function of its parameters and inputs.

Modules are in training mode, without dropout. One sample of each is chosen by the rule in with_torch.py.
"""

import functools

import torch
from torch.testing._internal.common_modules import module_db

from benchmarks.outside_rules.subject import Missing, Subject
from benchmarks.outside_rules.torch_calls import TorchCall, representative


def call_of(info, sample, device):
    made, given = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).to(device, torch.float32)
    for inner in module.modules():
        if isinstance(inner, torch.nn.Dropout):
            inner.p = 0.0
        elif isinstance(inner, torch.nn.MultiheadAttention | torch.nn.RNNBase):
            inner.dropout = 0.0
    if info.is_lazy:
        module(*given.args, **given.kwargs)  # which makes its parameters

    def fn(parameters, *args, **kwargs):
        buffers = {name: x.clone() for name, x in module.named_buffers()}  # a call may update running statistics
        return torch.func.functional_call(module, (parameters, buffers), args, kwargs)

    parameters = {name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in module.named_parameters()}
    return TorchCall(fn, (parameters, *given.args), dict(given.kwargs))


def build(info, device="cpu"):
    device = "cuda" if device == "gpu" else device
    if torch.float32 not in info.dtypes:
        raise Missing("It has no samples in float32.")
    torch.manual_seed(0)
    samples = info.module_inputs_func(info, device=device, dtype=torch.float32, requires_grad=True, training=True)
    return representative([call_of(info, sample, device) for sample in samples if sample.forward_input is not None])


LEFT_OUT = {"nn.KLDivLoss"}  # none of its samples will do: the value is not finite
MODULES = {info.name.removeprefix("nn."): info for info in module_db if info.name not in LEFT_OUT}
SUBJECTS = [
    Subject(f"torch.modules.{name}", functools.partial(build, MODULES[name]), part=2) for name in sorted(MODULES)
]
