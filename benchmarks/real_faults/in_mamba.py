"""Faults that Mamba's history has mended, each with the call that a user would have typed."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, randn
from benchmarks.real_faults.fixes import fixed_in

MAMBA = ("mamba", "mamba_ssm")
BATCH, TIME, HEADS, DIM, STATE = 2, 128, 4, 64, 32
CHUNK = 64


def _scan(x, dt, A, B, C, seq_idx=None):
    """Mamba-2's recurrence on [batch, time, heads, dim]. The state is forgotten wherever `seq_idx` changes."""
    batch, time, heads, dim = x.shape
    B, C = (each.float().repeat_interleave(heads // each.shape[2], 2) for each in (B, C))
    decay, inputs = (dt.float() * A).exp(), x.float() * dt.float()[..., None]
    state, outputs = B.new_zeros(batch, heads, dim, B.shape[-1]), []
    for t in range(time):
        if seq_idx is not None and t:
            state = state * (seq_idx[:, t] == seq_idx[:, t - 1])[:, None, None, None]
        state = decay[:, t, :, None, None] * state + inputs[:, t, :, :, None] * B[:, t, :, None, :]
        outputs.append((state * C[:, t, :, None, :]).sum(-1))
    return torch.stack(outputs, 1).to(x.dtype)


def _examples(softplus):
    """x, dt, A, B and C. With `softplus`, dt is what comes before that function."""
    dt = randn(BATCH, TIME, HEADS, grad=False) - 4
    dt = dt if softplus else F.softplus(dt)
    A = -torch.empty(HEADS, device=DEVICE).uniform_(1, 16)
    B, C = randn(BATCH, TIME, 1, STATE), randn(BATCH, TIME, 1, STATE)
    return randn(BATCH, TIME, HEADS, DIM), dt.requires_grad_(), A.requires_grad_(), B, C


@fixed_in(
    *MAMBA,
    "a6a1dae6efbf804c9944a0c2282b437deb4886d8",
    "With sequence indices, the gradient of B took the logarithm of a decay for the decay, on any input longer than a"
    " chunk.",
)
def mamba_packed_scan(verify):
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def kernel(x, dt, A, B, C, seq_idx):
        return mamba_chunk_scan_combined(x, dt, A, B, C, CHUNK, seq_idx=seq_idx)

    seq_idx = (torch.arange(TIME, device=DEVICE) // 50).int().repeat(BATCH, 1)
    return verify(kernel, _scan, *_examples(softplus=False), seq_idx)


@fixed_in(
    *MAMBA,
    "2e16fc3062cdcd4ebef27a9aa4442676e1c7edf4",
    "A step above 20 before the softplus lost its gradient where that was negative, and differences of large "
    "cumulative decays could overflow the exponential.",
)
def mamba_scan_with_softplus(verify):
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def kernel(x, dt, A, B, C):
        return mamba_chunk_scan_combined(x, dt, A, B, C, CHUNK, dt_softplus=True)

    def reference(x, dt, A, B, C):
        return _scan(x, F.softplus(dt.float()), A, B, C)

    return verify(kernel, reference, *_examples(softplus=True))


@fixed_in(
    *MAMBA,
    "bb3a82a7c8318c20c6f014fcfcccfb2b5f5bfe3e",
    "Positions past the end were not masked, so a length that is no multiple of the chunk, with a strong decay, gave "
    "NaN gradients.",
)
def mamba_scan(verify):
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def kernel(x, dt, A, B, C):
        return mamba_chunk_scan_combined(x, dt, A, B, C, CHUNK)

    return verify(kernel, _scan, *_examples(softplus=False))
