"""The xLSTM authors' mLSTM kernels (mlstm_kernels==2.0.6)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def log_gates(log_input, forget):
    """The log of the weight with which step s (last axis) is remembered at step t."""
    decay = F.logsigmoid(forget.float()).cumsum(-1)
    steps = torch.arange(forget.shape[-1], device=forget.device)
    gates = decay[..., :, None] - decay[..., None, :] + log_input[..., None, :]
    return gates.masked_fill(steps[:, None] < steps, -torch.inf)


def mlstm(q, k, v, i, f):
    gates = log_gates(i.float(), f)
    peak = gates.amax(-1, keepdim=True).detach()
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5 * (gates - peak).exp()
    normaliser = torch.maximum(scores.sum(-1, keepdim=True).abs(), (-peak).exp()) + 1e-6
    # The library's backward passes hold the normaliser constant by design: a norm layer follows the cell.
    return (scores @ v.float() / normaliser.detach()).to(q.dtype)


def sequences(dtype=torch.bfloat16):
    q, k, v = (randn(2, 4, 256, 64, dtype=dtype) for _ in range(3))
    forget = (3 + randn(2, 4, 256, dtype=dtype, grad=False)).requires_grad_()
    return q, k, v, randn(2, 4, 256, dtype=dtype), forget


def mlstm_chunkwise(verify):
    from mlstm_kernels.torch.chunkwise.triton_limit_chunk import mlstm_chunkwise__limit_chunk

    return verify(mlstm_chunkwise__limit_chunk, mlstm, *sequences())


def mlstm_parallel(verify):
    from mlstm_kernels.torch.parallel.triton_limit_headdim import mlstm_parallel__limit_headdim

    return verify(mlstm_parallel__limit_headdim, mlstm, *sequences(torch.float16))


def mlstm_sigmoid_chunkwise(verify):
    from mlstm_kernels.torch.chunkwise.triton_xl_chunk_siging import mlstm_siging_chunkwise__xl_chunk

    def reference(q, k, v, i, f):
        scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5 * log_gates(F.logsigmoid(i.float()), f).exp()
        return (scores @ v.float()).to(q.dtype)

    kernel = lambda q, k, v, i, f: mlstm_siging_chunkwise__xl_chunk(q, k, v, i, f, normalize=False)
    return verify(kernel, reference, *sequences())


def mlstm_step(verify):
    from mlstm_kernels.torch.recurrent.triton_step import mlstm_recurrent_step__triton

    def reference(q, k, v, i, f, memory, normaliser, peak):
        carried = F.logsigmoid(f) + peak
        peak = torch.maximum(carried, i)
        keep, written = (carried - peak).exp(), (i - peak).exp() * k
        memory = keep[..., None] * memory + written[..., None] * v[..., None, :]
        normaliser = keep * normaliser + written
        q = q * q.shape[-1] ** -0.5
        divisor = torch.maximum((q * normaliser).sum(-1, keepdim=True).abs(), (-peak).exp()) + 1e-6
        return (q[..., None] * memory).sum(-2) / divisor, (memory, normaliser, peak)

    shapes = [(64,), (64,), (128,), (1,), (1,), (64, 128), (64,), (1,)]
    examples = [randn(2, 4, *shape, dtype=torch.float32, grad=False) for shape in shapes]
    return verify(mlstm_recurrent_step__triton, reference, *examples)
