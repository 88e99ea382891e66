"""XMA (github.com/open-lm-engine/accelerated-model-architectures at 384ed0a7bd82ced1f40609603dd541cac5416844)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn


def xma_gru(verify):
    from xma.layers import gru

    def reference(x, weight, forget_x, forget_weight, reset_x, reset_weight):
        mix = lambda state, matrix: torch.einsum("bhi,hij->bhj", state, matrix.float())
        state, states = torch.zeros_like(x[:, 0], dtype=torch.float32), []
        for t in range(x.shape[1]):
            forget = torch.sigmoid(forget_x[:, t] + mix(state, forget_weight))
            reset = torch.sigmoid(reset_x[:, t] + mix(state, reset_weight))
            state = forget * state + (1 - forget) * torch.tanh(x[:, t] + mix(reset * state, weight))
            states.append(state)
        return torch.stack(states, 1).to(x.dtype), state.to(x.dtype)

    x, forget_x, reset_x = (randn(4, 32, 4, 64) for _ in range(3))
    weight, forget_weight, reset_weight = (randn(4, 64, 64, std=0.1) for _ in range(3))
    return verify(gru, reference, x, weight, forget_x, forget_weight, reset_x, reset_weight)


def xma_residual_rms_norm(verify):
    from xma.functional import fused_residual_add_rmsnorm

    def reference(x, residual, weight, eps):
        total = x + residual
        return F.rms_norm(total, x.shape[-1:], weight, eps), total

    return verify(fused_residual_add_rmsnorm, reference, randn(128, 1024), randn(128, 1024), randn(1024), 1e-5)


def xma_pack_sequence(verify):
    from xma import KernelBackend
    from xma.functional import pack_sequence

    def kernel(x, starts):
        return pack_sequence([x], starts, int(starts[-1]), "right", kernel_backend=KernelBackend.triton)[0]

    reference = lambda x, starts: torch.cat([x[n, :length] for n, length in enumerate(starts.diff().tolist())])
    starts = torch.tensor([0, 64, 84, 131, 140], dtype=torch.int32, device=DEVICE)
    return verify(kernel, reference, randn(4, 64, 256), starts)


def xma_sgd(verify):
    from xma.optimizers.sgd import sgd

    def kernel(weight, gradient, velocity, lr, weight_decay, momentum):
        settings = {"dampening": 0.0, "nesterov": False, "maximize": False, "step": 2}
        sgd([weight], [gradient], [velocity], lr, weight_decay, momentum, **settings)
        return weight, velocity

    def reference(weight, gradient, velocity, lr, weight_decay, momentum):
        velocity = momentum * velocity + gradient + weight_decay * weight
        return weight - lr * velocity, velocity

    weight, gradient, velocity = (randn(512, 256, dtype=torch.float32, grad=False) for _ in range(3))
    return verify(kernel, reference, weight, gradient, velocity, 0.1, 0.01, 0.9)
