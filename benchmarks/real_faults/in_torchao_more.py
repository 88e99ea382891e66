"""Another fault that torchao's history has mended, with the call that a user would have typed."""

import torch

from benchmarks.first_call.inputs import TOKENS, WIDTH, randn
from benchmarks.real_faults.in_torchao import fixed

# The library's class of tensors imports most of the library.
TENSORS = """
from types import SimpleNamespace

GemmInputRole, LinearMMConfig = SimpleNamespace(INPUT="input"), tuple
Float8Tensor = lambda data, scale, **_: SimpleNamespace(_data=data, _scale=scale)
"""


@fixed(
    "47383779c0975fd7ec213bc7b07c34ca5a1e5abb",
    "The mask of the transposed copy had its rows and columns exchanged, so a part of it was not written unless the "
    "matrix is square.",
    parts=("prototype/float8nocompile/kernels/fp8_dynamic_tensorwise.py",),
    stand_ins={"float8/float8_tensor.py": TENSORS},
)
def torchao_fp8_with_transpose(verify):
    from torchao.float8.float8_tensor import LinearMMConfig
    from torchao.prototype.float8nocompile.kernels.fp8_dynamic_tensorwise import hp_to_fp8_row_major_t_and_non_t

    def kernel(x):
        plain, transposed = hp_to_fp8_row_major_t_and_non_t(x, torch.float8_e4m3fn, LinearMMConfig())
        return plain._data, transposed._data, plain._scale

    def reference(x):
        scale = (448 / x.abs().max().double().clamp(min=1e-12)).float()
        codes = (x.float() * scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes, codes.T.contiguous(), scale

    return verify(kernel, reference, randn(TOKENS, WIDTH, grad=False))
