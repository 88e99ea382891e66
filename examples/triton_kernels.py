"""Two Triton kernels, each as it is often written and as it should be.

refops --subject examples/triton_kernels.py:relu_dropping_nan --op relu --device gpu
refops --subject examples/triton_kernels.py:softmax_ignoring_strides --op softmax --device gpu
"""

import torch
import triton
import triton.language as tl


@triton.jit
def _relu(x_ptr, y_ptr, n, KEEP_NAN: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, offsets < n)
    # By default tl.maximum is fmax, which returns the operand that is not NaN.
    y = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) if KEEP_NAN else tl.maximum(x, 0.0)
    tl.store(y_ptr + offsets, y, offsets < n)


def _launch_relu(x, keep_nan):
    x = x.contiguous()
    y = torch.empty_like(x)
    _relu[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), keep_nan, 1024)
    return y


def relu_dropping_nan(x):
    return _launch_relu(x, keep_nan=False)


def relu(x):
    return _launch_relu(x, keep_nan=True)


@triton.jit
def _softmax_forward(x_ptr, y_ptr, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(x_ptr + offsets, columns < width, other=-float("inf")).to(tl.float32)
    powers = tl.exp(x - tl.max(x, 0))
    tl.store(y_ptr + offsets, powers / tl.sum(powers, 0), columns < width)


@triton.jit
def _softmax_backward(y_ptr, g_ptr, dx_ptr, width, g_row_stride, g_column_stride, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    y = tl.load(y_ptr + row * width + columns, columns < width, other=0).to(tl.float32)
    g = tl.load(g_ptr + row * g_row_stride + columns * g_column_stride, columns < width, other=0).to(tl.float32)
    tl.store(dx_ptr + row * width + columns, y * (g - tl.sum(y * g, 0)), columns < width)


LONGEST_ROW = 2**14


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, heed_strides):
        if x.shape[1] > LONGEST_ROW:  # refops reports this as a gap in its coverage, and not as a fault
            raise ValueError(f"A row must fit into one block of {LONGEST_ROW}.")
        x = x.contiguous()
        y = torch.empty_like(x)
        _softmax_forward[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
        ctx.save_for_backward(y)
        ctx.heed_strides = heed_strides
        return y

    @staticmethod
    def backward(ctx, g):
        (y,) = ctx.saved_tensors
        dx = torch.empty_like(y)
        # A transpose later in the model hands this function a cotangent that is not contiguous.
        strides = g.stride() if ctx.heed_strides else y.stride()
        _softmax_backward[(len(y),)](y, g, dx, y.shape[1], *strides, triton.next_power_of_2(y.shape[1]), num_warps=8)
        return dx, None


def softmax_ignoring_strides(x):
    return _Softmax.apply(x, False)


def softmax(x):
    return _Softmax.apply(x, True)
