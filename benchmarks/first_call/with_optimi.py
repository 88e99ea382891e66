"""optimi's Triton optimisers (torch-optimi==0.3.3)."""

import torch

from benchmarks.first_call.inputs import randn


def state(std=1.0):
    return randn(512, 256, std=std, dtype=torch.float32, grad=False)


def optimi_stable_adamw(verify):
    from optimi import stableadamw

    beta1, beta2, eps, step = 0.9, 0.99, 1e-6, 10

    def kernel(weight, gradient, mean, square, lr, weight_decay):
        tensors = weight, gradient, mean, square, weight.new_tensor(eps**2), weight.new_zeros(1)
        settings = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay, "eps": eps}
        scratch = {"step": torch.tensor(step - 1), "mean_squares": [weight.new_zeros(1, dtype=torch.float32)]}
        stableadamw(*([tensor] for tensor in tensors), **settings, **scratch, triton=True)
        return weight, mean, square

    def reference(weight, gradient, mean, square, lr, weight_decay):
        mean = mean.lerp(gradient, (1 - beta1) / (1 - beta1**step))  # the averages are stored without their bias
        square = square.lerp(gradient**2, (1 - beta2) / (1 - beta2**step))
        lr = lr / (gradient**2 / square.clamp(min=eps**2)).mean().sqrt().clamp(min=1)
        return weight * (1 - lr * weight_decay) - lr * mean / (square.sqrt() + eps), mean, square

    return verify(kernel, reference, state(), state(0.1), state(0.05), state(0.1) ** 2, 1e-3, 0.01)


def optimi_lion(verify):
    from optimi import lion

    def kernel(weight, gradient, mean, lr, weight_decay):
        lion([weight], [gradient], [mean], lr=lr, beta1=0.9, beta2=0.99, weight_decay=weight_decay, triton=True)
        return weight, mean

    def reference(weight, gradient, mean, lr, weight_decay):
        direction = (0.9 * mean + 0.1 * gradient).sign()
        return weight * (1 - lr * weight_decay) - lr * direction, 0.99 * mean + 0.01 * gradient

    return verify(kernel, reference, state(), state(0.1), state(0.05), 1e-3, 0.1)
