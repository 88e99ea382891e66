"""Faults that bitsandbytes' history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call.inputs import DEVICE, TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

PARTS = tuple(f"backends/triton/kernels_{module}.py" for module in ("4bit", "8bit_quant", "optim"))
fixed = partial(fixed_in, "bitsandbytes", "bitsandbytes", parts=PARTS)


@fixed(
    "a6b68349b59e3709b72d2ee6990b345bbc6a6ca1",
    "Lion's weight decay was added to the gradient, and not taken from the parameter.",
)
def bnb_lion(verify):
    from bitsandbytes.backends.triton.kernels_optim import optimizer_update_32bit_impl

    lr, beta1, beta2, decay = 1e-3, 0.9, 0.99, 0.1

    def kernel(p, g, momentum):
        p, momentum = p.clone(), momentum.clone()
        unused = {"state2": None, "unorm_vec": None} | dict.fromkeys(("max_unorm", "param_norm", "beta3", "alpha"), 0.0)
        settings = {"beta1": beta1, "beta2": beta2, "eps": 1e-8, "weight_decay": decay, "step": 2, "lr": lr}
        optimizer_update_32bit_impl("lion", g, p, momentum, **unused, **settings)
        return p, momentum

    def reference(p, g, momentum):
        direction = (beta1 * momentum + (1 - beta1) * g).sign()
        return p * (1 - lr * decay) - lr * direction, beta2 * momentum + (1 - beta2) * g

    return verify(kernel, reference, *(randn(TOKENS, WIDTH, dtype=torch.float32, grad=False) for _ in range(3)))


@fixed(
    "a2b90e6eae31a958e6b4d85edf2cfb2b91e9ce29",
    "The smallest level of FP4 was written with six digits, too few for float32.",
)
def bnb_fp4_dequantisation(verify):
    from bitsandbytes.backends.triton.kernels_4bit import dequantize_4bit_impl

    size = 64

    def kernel(packed, scales):
        y = scales.new_empty(2 * packed.numel())
        dequantize_4bit_impl(packed, scales, size, "fp4", y.dtype, y)
        return y

    def reference(packed, scales):
        magnitudes = scales.new_tensor([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
        codes = torch.stack([packed >> 4, packed & 15], -1).long().reshape(len(scales), size)
        return (torch.cat([magnitudes, -magnitudes])[codes] * scales[:, None]).flatten()

    packed = torch.randint(256, (TOKENS * WIDTH // 2,), dtype=torch.uint8, device=DEVICE)
    scales = torch.randn(TOKENS * WIDTH // size, size, device=DEVICE).abs().amax(-1)
    return verify(kernel, reference, packed, scales)
