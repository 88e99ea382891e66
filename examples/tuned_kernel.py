"""A tuned Triton kernel for each row's sum of squares, with and without a fault in one of its 12 configurations.

refops --subject examples/tuned_kernel.py:faulty --reference examples/tuned_kernel.py:reference \\
    --examples examples/tuned_kernel.py:examples --configs all
"""

import torch
import triton
import triton.language as tl

CONFIGS = [triton.Config({"ROWS": rows, "BLOCK": block}) for rows in (1, 2, 4) for block in (64, 128, 256, 512)]


@triton.autotune(CONFIGS, key=["width"])
@triton.jit
def _forward(x_ptr, y_ptr, height, width, FAULTY: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    blocks = tl.cdiv(width, BLOCK)
    if FAULTY and (ROWS == 4 and BLOCK == 128):
        blocks = width // BLOCK  # it forgets a last block that is not full
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for block in range(blocks):
        columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        x = tl.load(x_ptr + rows[:, None] * width + columns, (rows[:, None] < height) & (columns < width), other=0)
        total += x.to(tl.float32) * x.to(tl.float32)
    tl.store(y_ptr + rows, tl.sum(total, 1), rows < height)


@triton.autotune(CONFIGS, key=["width"])
@triton.jit
def _backward(x_ptr, g_ptr, dx_ptr, height, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    g = tl.load(g_ptr + rows, rows < height).to(tl.float32)
    for block in range(tl.cdiv(width, BLOCK)):
        columns = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        offsets, mask = rows * width + columns, (rows < height) & (columns < width)
        tl.store(dx_ptr + offsets, 2 * g * tl.load(x_ptr + offsets, mask).to(tl.float32), mask)


def _grid(x):
    return lambda config: (triton.cdiv(len(x), config["ROWS"]),)


class _SumOfSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_faulty):
        x = x.contiguous()
        y = x.new_empty(len(x))
        _forward[_grid(x)](x, y, *x.shape, is_faulty)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        _backward[_grid(x)](x, g.contiguous(), dx, *x.shape)
        return dx, None


def faulty(x):
    return _SumOfSquares.apply(x, True)


def sound(x):
    return _SumOfSquares.apply(x, False)


def reference(x):
    return (x * x).sum(1)


def examples():
    return (torch.randn(64, 1024, device="cuda", requires_grad=True),)
