"""A fault that Axolotl's history has mended, with the call that a user would have typed."""

import torch

from benchmarks.first_call import references
from benchmarks.first_call.inputs import DEVICE, TOKENS, randn
from benchmarks.real_faults.fixes import fixed_in

# What the kernel takes from Liger-Kernel.
UTILITIES = """
import torch, triton
import triton.language as tl

compare_version = lambda *_: True
torch_to_triton_dtype = {getattr(torch, name): getattr(tl, name) for name in ("float32", "float16", "bfloat16")}

def calculate_settings(width):
    block = triton.next_power_of_2(width)
    if block > 2**16:
        raise RuntimeError(f"Rows of {width} elements are too wide.")
    return block, 4 << sum(block >= step for step in (2**11, 2**13, 2**15))

def ensure_contiguous(method):
    return lambda *args: method(*(x.contiguous() if torch.is_tensor(x) else x for x in args))
"""
STAND_INS = {"../liger_kernel/ops/utils.py": UTILITIES, "../liger_kernel/utils.py": "is_npu_available = lambda: False"}


@fixed_in(
    "axolotl",
    "src/axolotl",
    "7420fd4de6aa80196bddc0520039178354d1304b",
    "Tables that cover only a part of a head, or that the whole batch shares, failed to be reshaped.",
    parts=("kernels/gemma4_fused_rope.py",),
    stand_ins=STAND_INS,
)
def axolotl_norm_with_partial_rope(verify):
    from axolotl.kernels.gemma4_fused_rope import fused_rms_norm_rope

    def kernel(x, weight, cos, sin):
        return fused_rms_norm_rope(x, weight, cos, sin, 1e-6)

    def reference(x, weight, cos, sin):
        y = references.rms_norm(x.float(), weight, 1e-6)
        turned, kept = y[..., : cos.shape[-1]], y[..., cos.shape[-1] :]
        first, second = turned.chunk(2, -1)
        turned = turned * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
        return torch.cat([turned, kept], -1).to(x.dtype)

    frequencies = 10000 ** (-torch.arange(0, 32, 2, device=DEVICE) / 32)
    angles = (torch.arange(TOKENS, device=DEVICE)[:, None] * frequencies).repeat(2, 1, 2)
    return verify(
        kernel, reference, randn(2, TOKENS, 4, 64), randn(64), angles.cos().bfloat16(), angles.sin().bfloat16()
    )
