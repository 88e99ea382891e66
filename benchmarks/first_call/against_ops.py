"""Shipped kernels that are held to refops' own ops. The slowest come first."""

import functools

import torch
import torch.nn.functional as F

import checks
import refops
from benchmarks.first_call.inputs import DEVICE, TOKENS, VOCABULARY, WIDTH, labels, randn
from benchmarks.first_call.with_fla import GATE_SCALE, SEQUENCE

WINDOW = 100  # keys behind a query, which end inside a tile
HEAD_SIZES = {"K": 64, "V": 64}  # fla compiles for half a minute at each


def _recurrence(gate_shape):
    batch, time, heads, _ = SEQUENCE
    q, k, v = (randn(batch, time, heads, 64) for _ in range(3))
    g = GATE_SCALE * F.logsigmoid(randn(batch, time, heads, *gate_shape, dtype=torch.float32, grad=False))
    return q, k, v, g, randn(batch, heads, 64, 64, dtype=torch.float32)


def _on_recurrences(verify, kernel, op, *examples):
    sizes = {**HEAD_SIZES, "H": SEQUENCE[2], "B": (0, 1, 2)}
    return verify(kernel, op, *examples, sizes=sizes, skip=["huge", "offset"])


def op_fla_chunk_gated_delta_rule(verify):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def kernel(q, k, v, g, beta, state):
        return chunk_gated_delta_rule(q, k, v, g, beta, initial_state=state, output_final_state=True)

    q, k, v, g, state = _recurrence(())
    k, beta = F.normalize(k.detach(), dim=-1), randn(*g.shape, grad=False).sigmoid()
    return _on_recurrences(verify, kernel, refops.gated_delta_rule, q, k, v, g, beta, state)


def op_fla_chunk_gla(verify):
    from fla.ops.gla import chunk_gla

    kernel = lambda q, k, v, g, state: chunk_gla(q, k, v, g, initial_state=state, output_final_state=True)
    return _on_recurrences(verify, kernel, refops.gated_linear_attention, *_recurrence((64,)))


def op_flex_window(verify):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    compiled = torch.compile(flex_attention, dynamic=False)

    @functools.cache
    def mask(queries, keys):
        return create_block_mask(lambda b, h, i, j: (j <= i) & (j >= i - WINDOW), None, None, queries, keys, DEVICE)

    kernel = lambda q, k, v: compiled(q, k, v, block_mask=mask(q.shape[2], k.shape[2]))
    examples = [randn(2, 2, 256, 64) for _ in range(3)]
    cases = ["random", "small", "large", "zeros", "ties", "nan.last", "one_sign.positive", "tiled", "example"]
    return verify(kernel, refops.attention, *examples, params={"window": (WINDOW, 0)}, cases=cases, effort="quick")


def op_liger_linear_cross_entropy(verify):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    examples = randn(TOKENS, WIDTH), randn(VOCABULARY, WIDTH, std=WIDTH**-0.5), labels()
    kwargs = {"reduction": "mean", "softcap": 30.0}
    return verify(liger_fused_linear_cross_entropy, refops.linear_cross_entropy, *examples, kwargs=kwargs)


def _scaled_mm(verify, by_row, fast, **options):
    a, b = (randn(*shape, grad=False).to(torch.float8_e4m3fn) for shape in ((32, 128), (64, 128)))
    scales = [torch.rand(shape if by_row else (), device=DEVICE) + 0.5 for shape in ((32, 1), (1, 64))]
    dtype = torch.bfloat16 if by_row else torch.float32
    kernel = functools.partial(torch._scaled_mm, out_dtype=dtype, use_fast_accum=fast)
    return verify(kernel, refops.scaled_matmul, a, b.T, *scales, **options)


op_scaled_mm = functools.partial(_scaled_mm, by_row=False, fast=False)
op_scaled_mm_by_row = functools.partial(_scaled_mm, by_row=True, fast=False)
op_scaled_mm_fast = functools.partial(_scaled_mm, by_row=False, fast=True)
op_scaled_mm_fast_by_row = functools.partial(_scaled_mm, by_row=True, fast=True)
op_scaled_mm_fast_declared = functools.partial(_scaled_mm, by_row=False, fast=True, precision="fast_accum")
op_scaled_mm_fast_declared_by_row = functools.partial(_scaled_mm, by_row=True, fast=True, precision="fast_accum")


def op_fused_adam(verify):
    def kernel(p, g, m, v, weight_decay, decoupled):
        settings = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
        step = torch._fused_adamw_ if decoupled else torch._fused_adam_
        step([p], [g], [m], [v], [], [torch.tensor(5.0, device=p.device)], weight_decay=weight_decay, **settings)

    p, g, m, v = (randn(1024, dtype=torch.float32, grad=False) for _ in range(4))
    settings = checks.one_of(0.0, 0.1), checks.one_of(False, True)
    return verify(kernel, refops.adam_step, p, g, m, v.square(), *settings, params={"step": 5}, writes=["p", "m", "v"])
