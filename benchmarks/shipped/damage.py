"""How far a fault moves a kernel's value and gradients at a training size. The judge has no part in this."""

import math

import jax
import ml_dtypes
import numpy as np

from benchmarks.shipped import inputs


def outputs(kernel, function, device):
    """The value and each gradient on the training inputs, as NumPy arrays."""
    args = inputs.make(kernel.training, kernel, device)

    def cotangent(value):
        drawn = inputs.normal(np.random.default_rng(1), value.shape) if value.shape else np.array(0.25)
        return inputs.place(drawn, kernel.framework, device)

    if kernel.framework == "jax":
        if len(kernel.constant) == len(args):
            return [np.array(function(*args))]
        value, pull_back = jax.vjp(function, *args)
        return [np.array(x) for x in (value, *pull_back(cotangent(value)))]
    import torch

    value = function(*args)
    gradients = torch.autograd.grad(value, [x for x in args if x.requires_grad], cotangent(value))
    return [x.detach().cpu().float().numpy().astype(ml_dtypes.bfloat16) for x in (value, *gradients)]


def free_memory(kernel):
    if kernel.framework == "torch":
        import torch

        torch.cuda.empty_cache()


def _relative(faulty, sound):
    faulty, sound = faulty.astype(np.float64), sound.astype(np.float64)
    if not np.isfinite(sound).all():
        raise ValueError("the unaltered kernel is not finite on the training inputs")
    if not np.isfinite(faulty).all():
        return math.inf
    return float(np.linalg.norm(faulty - sound) / np.linalg.norm(sound))


def damage(faulty, sound):
    """The largest relative L2 difference between two lists of outputs. NaN counts as infinite."""
    return max(_relative(a, b) for a, b in zip(faulty, sound, strict=True))
