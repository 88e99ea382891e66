"""One CUDA kernel, compiled with and without fast math.

refops --subject examples/cuda_kernels.py:fast_pow --op pow --device gpu
"""

import cupy

_SOURCE = """
extern "C" __global__ void power(const float* x, const float* y, float* out, long long n) {
    long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < n) out[i] = powf(x[i], y[i]);
}
"""
# Fast math turns powf into exp2(y * log2(x)), which is NaN for every negative base.
_FAST = cupy.RawKernel(_SOURCE, "power", options=("--use_fast_math",))
_PLAIN = cupy.RawKernel(_SOURCE, "power")


def _launch(kernel, x, y):
    x, y = cupy.ascontiguousarray(x), cupy.ascontiguousarray(y)
    out = cupy.empty_like(x)
    if x.size:
        kernel((-(-x.size // 256),), (256,), (x, y, out, cupy.int64(x.size)))
    return out


def fast_pow(x, y):
    return _launch(_FAST, x, y)


def pow(x, y):
    return _launch(_PLAIN, x, y)
