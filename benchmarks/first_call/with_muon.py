"""flash-muon's Triton kernel (github.com/nil0x9/flash-muon at 80ac87fb49afc792b84eccb393d051b1ed8eee32)."""

from benchmarks.first_call.inputs import randn


def muon_matmul_transpose(verify):
    from flash_muon import matmul_transpose

    return verify(matmul_transpose, lambda x: x @ x.T, randn(256, 512, grad=False))
