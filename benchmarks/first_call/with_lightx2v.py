"""LightX2V's modulation (github.com/ModelTC/LightX2V at f8aee98b5462cca8d7288888146ebd95592bf266)."""

from benchmarks.first_call.inputs import randn


def lightx2v_scale_shift(verify):
    from lightx2v.common.ops.norm.triton_ops import fuse_scale_shift_kernel

    reference = lambda x, scale, shift: x * (1 + scale) + shift
    scale, shift = (randn(2, 1, 384, std=0.5, grad=False) for _ in range(2))
    return verify(fuse_scale_shift_kernel, reference, randn(2, 200, 384, grad=False), scale, shift)
