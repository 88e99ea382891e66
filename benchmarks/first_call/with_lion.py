"""lion-pytorch's Triton step (github.com/lucidrains/lion-pytorch at 6a74fdc0ba572ab5683dc0270c66c20ecbc02d09)."""

import torch

from benchmarks.first_call.inputs import randn


def lion_step(verify):
    from lion_pytorch.triton import update_fn

    def kernel(weight, gradient, momentum, lr, weight_decay, beta1, beta2):
        update_fn(weight, gradient, momentum, lr, weight_decay, beta1, beta2)
        return weight, momentum

    def reference(weight, gradient, momentum, lr, weight_decay, beta1, beta2):
        direction = (beta1 * momentum + (1 - beta1) * gradient).sign()
        return weight * (1 - lr * weight_decay) - lr * direction, beta2 * momentum + (1 - beta2) * gradient

    tensors = (randn(300, 200, std=std, dtype=torch.float32, grad=False) for std in (0.05, 0.01, 0.003))
    return verify(kernel, reference, *tensors, 1e-4, 0.01, 0.9, 0.99)
