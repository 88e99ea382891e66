"""FlashOptim's Triton kernels (flashoptim==0.1.4)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def state(std=1.0):
    return randn(256, 256, std=std, dtype=torch.float32, grad=False)


def flashoptim_adamw(verify):
    from flashoptim.optimizers import _fused_adam_step

    beta1, beta2, eps, decay, step = 0.9, 0.999, 1e-8, 0.01, 10

    def kernel(weight, gradient, mean, square, lr):
        unused = weight.new_empty(1, dtype=torch.float16)  # the scales of quantised states
        settings = lr, beta1, beta2, eps, lr * decay, True, step
        _fused_adam_step(mean, unused, square, unused, weight, gradient, None, *settings, quantize_optim_states=False)
        return weight, mean, square

    def reference(weight, gradient, mean, square, lr):
        mean, square = mean.lerp(gradient, 1 - beta1), square.lerp(gradient**2, 1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        return weight - lr * (direction + decay * weight), mean, square

    return verify(kernel, reference, state(), state(0.1), state(0.05), state(0.1) ** 2, 1e-3)


def flashoptim_quantize(verify):
    from flashoptim.optimizers import quantize

    def reference(x):
        groups = x.float().reshape(-1, 32)
        scales = groups.abs().amax(1).clamp(min=1e-12)
        codes = (254 * F.softsign(groups / scales[:, None])).round()
        return codes.to(torch.int8).view(x.shape), scales.half()

    return verify(quantize, reference, state(0.05))
