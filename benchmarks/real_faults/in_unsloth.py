"""Faults that Unsloth's history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call import references
from benchmarks.first_call.inputs import DEVICE, HIDDEN, TOKENS, VOCABULARY, labels, randn
from benchmarks.real_faults.fixes import fixed_in

PARTS = tuple(f"kernels/{module}.py" for module in ("cross_entropy_loss", "rope_embedding", "swiglu"))
UTILITIES = """
import torch, triton
from triton.language.extra.libdevice import tanh as triton_tanh

MAX_FUSED_SIZE = 2**16
torch_gpu_device, torch_device_stream = torch.cuda.device, torch.cuda.current_stream

def calculate_settings(width):
    block = triton.next_power_of_2(width)
    if block > MAX_FUSED_SIZE:
        raise RuntimeError(f"Rows of {width} elements are too wide.")
    return block, 4 << sum(block >= step for step in (2**11, 2**13, 2**15))
"""
STAND_INS = {
    "kernels/utils.py": UTILITIES,  # the library's needs bitsandbytes
    "device_type.py": "DEVICE_COUNT = 1",
    "../unsloth_zoo/loss_utils.py": "patch_loss_functions = post_patch_loss_function = None",
}
fixed = partial(fixed_in, "unsloth", "unsloth", parts=PARTS, stand_ins=STAND_INS)


@fixed(
    "dabf2a901bf11864f730e386d6eab27a48809494",
    "Tensors that are not contiguous were rotated in place and not in a copy, which shows on an expanded cotangent.",
)
def unsloth_rope(verify):
    from unsloth.kernels.rope_embedding import fast_rope_embedding

    def reference(q, k, cos, sin, positions):
        return references.rope(q, k, cos[positions], sin[positions])

    positions = torch.arange(TOKENS, dtype=torch.int32, device=DEVICE)
    angles = (positions[:, None] * 10000 ** (-torch.arange(0, 64, 2, device=DEVICE) / 64)).repeat(1, 2)
    q, k, cos, sin = randn(2, 8, TOKENS, 64), randn(2, 2, TOKENS, 64), angles.cos().bfloat16(), angles.sin().bfloat16()
    return verify(fast_rope_embedding, reference, q, k, cos, sin, positions.repeat(2, 1))


@fixed(
    "8a14fe3f1e7c92085c35f7292fa946d74543eb35",
    "The label's logit changed its dtype in a branch, so the kernel did not compile for logits narrower than float32.",
)
def unsloth_capped_cross_entropy(verify):
    from unsloth.kernels.cross_entropy_loss import Fast_CrossEntropyLoss

    cap = 30.0

    def kernel(logits, targets):
        return Fast_CrossEntropyLoss.apply(logits, targets, cap, 0)

    def reference(logits, targets):
        return references.token_cross_entropy(cap * (logits.float() / cap).tanh(), targets)

    return verify(kernel, reference, randn(TOKENS, VOCABULARY), labels())


@fixed(
    "e8e0f6aa5829517cdf3e5f011a8ae3a05eb4d5c3",
    "Offsets were computed in 32 bits, and wrapped on inputs of more than 2**31 elements.",
)
def unsloth_swiglu(verify):
    from unsloth.kernels.swiglu import swiglu_fg_kernel

    return verify(swiglu_fg_kernel, references.swiglu, randn(*HIDDEN, grad=False), randn(*HIDDEN, grad=False))
