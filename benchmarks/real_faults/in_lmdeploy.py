"""Faults that LMDeploy's history has mended, each with the call that a user would have typed."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.first_call import references
from benchmarks.first_call.inputs import TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

MODULES = ("activation", "blocked_gemm_fp8", "flashattention", "pagedattention", "triton_utils", "utils")
PARTS = tuple(f"pytorch/kernels/cuda/{module}.py" for module in MODULES)
STAND_INS = {"utils.py": "from logging import getLogger as get_logger"}
fixed = partial(fixed_in, "lmdeploy", "lmdeploy", parts=PARTS, stand_ins=STAND_INS)
PAGE = 16  # the tokens in a page of the cache


def _spans(x):
    """Where the sequences of [batch, time, ...] start when they lie end to end, and their lengths."""
    batch, time = x.shape[:2]
    return time * torch.arange(batch, device=x.device), torch.full((batch,), time, device=x.device)


@fixed(
    "4b3109bb5efc8efe2cb8c6c1eb045c084cb455a2",
    "A group's scale had no lower bound, so a group of zeros was divided by zero.",
)
def lmdeploy_fp8_groups(verify):
    from lmdeploy.pytorch.kernels.cuda.blocked_gemm_fp8 import quant_fp8

    def reference(x, size):
        groups = x.float().unflatten(1, (-1, size))
        scales = groups.abs().amax(-1).clamp(min=1e-6) * (1 / 448)
        return (groups / scales[..., None]).clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn), scales

    return verify(quant_fp8, reference, randn(TOKENS, WIDTH, grad=False), 128)


@fixed(
    "1e77ed2e36d808eb9292c7a01497f63f80a0dbe8",
    "The rows lay along the second axis of the grid, so the launch failed for more than 65535 of them.",
)
def lmdeploy_swiglu(verify):
    from lmdeploy.pytorch.kernels.cuda.activation import silu_and_mul

    def reference(gate_up):
        return references.swiglu(*gate_up.unflatten(1, (2, -1)).unbind(1))

    return verify(silu_and_mul, reference, randn(TOKENS, 2 * WIDTH, grad=False))


@fixed(
    "b91ce9a259d3af4bba14c05b968fdf24373545d6",
    "Scores were capped after they had been scaled for a base of two, so the cap was too low, which shows when "
    "scores come near it.",
)
def lmdeploy_capped_attention(verify):
    from lmdeploy.pytorch.kernels.cuda.flashattention import flash_attention_fwd

    cap = 50.0

    def kernel(q, k, v):
        y = q.new_empty(*q.shape[:-1], v.shape[-1])
        packed = (x.flatten(0, 1) for x in (q, k, v, y))
        flash_attention_fwd(*packed, *_spans(q), *_spans(k), q.shape[1], logit_softcapping=cap, kv_layout="shd")
        return y

    def reference(q, k, v):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(k.shape[1] - q.shape[1] + 1)
        shares = (cap * (scores / cap).tanh()).masked_fill(future, -torch.inf).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", shares, v.float()).to(q.dtype)

    return verify(kernel, reference, *(randn(2, 128, 4, 64, dtype=torch.float16, grad=False) for _ in range(3)))


@fixed(
    "354028be3e8827a1276ec810973213ee2087a542",
    "When more query heads share a key head than a block holds, the later blocks read the wrong key head, or past "
    "the last.",
)
def lmdeploy_paged_decoding(verify):
    from lmdeploy.pytorch.kernels.cuda.pagedattention import paged_attention_fwd

    def kernel(q, k, v):
        keys, values = (F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % PAGE)).reshape(-1, PAGE, *x.shape[2:]) for x in (k, v))
        table = torch.arange(len(keys), device=q.device).view(len(q), -1)
        y = q.new_empty(*q.shape[:-1], v.shape[-1])
        paged_attention_fwd(q, keys, values, y, table, *_spans(q[:, None]), _spans(k)[1], 1)
        return y

    def reference(q, k, v):
        """The queries that share a key head are its sequence of queries."""
        grouped = q.unflatten(1, (k.shape[2], -1))
        return references.attention(grouped, k.transpose(1, 2), v.transpose(1, 2)).flatten(1, 2)

    k, v = (randn(2, 128, 2, 64, dtype=torch.float16, grad=False) for _ in range(2))
    return verify(kernel, reference, randn(2, 8, 64, dtype=torch.float16, grad=False), k, v)
