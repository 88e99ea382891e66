"""Faults that FlagGems' history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call import references
from benchmarks.first_call.inputs import DEVICE, HIDDEN, TOKENS, VOCABULARY, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

OPS = ("addmm", "amax", "cat", "layernorm", "masked_fill", "max", "sort", "topk")
RUNTIME = ("__init__", "commom_utils", "configloader", "error")
BACKEND = ("__init__.py", "backend_utils.py", "device.py", "_nvidia")
PARTS = (
    "utils",
    *(f"ops/{op}.py" for op in OPS),
    *(f"runtime/{module}.py" for module in RUNTIME),
    *(f"runtime/backend/{part}" for part in BACKEND),
)
STAND_INS = {
    "__init__.py": 'import os\nos.environ["GEMS_VENDOR"] = "nvidia"',
    # The library's cache of launches reaches into older versions of Triton.
    "utils/libentry.py": "from triton import autotune as libtuner\nlibentry = lambda: lambda kernel: kernel",
}
fixed = partial(fixed_in, "FlagGems", "src/flag_gems", parts=PARTS, stand_ins=STAND_INS)


@fixed(
    "6bc1015856721f2e140e40abdd41b7e5a3180b7d",
    "The form that fills in place launched its kernel with an argument too few, and failed on any input.",
)
def gems_masked_fill(verify):
    from flag_gems.ops.masked_fill import masked_fill_

    def kernel(x, mask):
        return masked_fill_(x.clone(), mask, -1.0)

    def reference(x, mask):
        return x.masked_fill(mask, -1.0)

    return verify(kernel, reference, randn(TOKENS, WIDTH, grad=False), torch.rand(TOKENS, WIDTH, device=DEVICE) < 0.3)


@fixed(
    "761a596152d9f2755f29da65db651edc21c72065",
    "Eight or more whole rows were loaded as one block, which Triton refuses for rows of more than 2**17 elements.",
)
def gems_row_max(verify):
    from flag_gems.ops.max import max_dim

    def kernel(x):
        return tuple(max_dim(x, -1))

    def reference(x):
        return tuple(x.max(-1))

    return verify(kernel, reference, randn(TOKENS, WIDTH, dtype=torch.float32, grad=False))


@fixed(
    "f395f956239c8f1f2241e403cf9f57c9272c32cc",
    "The backward pass read the means and deviations of a whole block of rows, past their end when the rows do not "
    "fill the last block.",
)
def gems_layer_norm(verify):
    from flag_gems.ops.layernorm import layer_norm

    def kernel(x, weight, bias, eps):
        return layer_norm(x, x.shape[-1:], weight, bias, eps)[0]

    return verify(kernel, references.layer_norm, randn(*HIDDEN), randn(WIDTH), randn(WIDTH), 1e-5)


@fixed(
    "0ee4cc46115a4f42b669ab41c8537b597e55f58f",
    "An axis counted from the end was not exempt from the check of sizes, so tensors that differ along it were "
    "refused.",
)
def gems_cat_of_columns(verify):
    from flag_gems.ops.cat import cat

    x, y = (randn(TOKENS, WIDTH, grad=False) for _ in range(2))
    return verify(lambda x, y: cat([x, y], -1), lambda x, y: torch.cat([x, y], -1), x, y)


@fixed(
    "42fb3dc22b2d8c78eaaf3b3bf76962ab5f3bf291",
    "The term that is added was read as one contiguous row, so a matrix gave its first row to every row.",
)
def gems_addmm(verify):
    from flag_gems.ops.addmm import addmm

    def reference(term, a, b):
        return (term.float() + a.float() @ b.float()).to(a.dtype)

    term, a, b = randn(TOKENS, 128, grad=False), randn(TOKENS, WIDTH, grad=False), randn(WIDTH, 128, grad=False)
    return verify(addmm, reference, term, a, b)


@fixed(
    "18347b37a1ae7300893b61b808df64580d71234e",
    "Integers were sorted in 32 bits, which shows on 64-bit values that do not fit them, and on the padding of a row "
    "whose length is no power of two.",
)
def gems_integer_sort(verify):
    from flag_gems.ops.sort import sort

    tokens = torch.randint(VOCABULARY, (TOKENS, WIDTH), device=DEVICE)
    return verify(lambda x: sort(x)[0], lambda x: x.sort().values, tokens)


@fixed(
    "a2ef0179e920ac262bf1edf3ed9e178fff78764e",
    "Integers were padded with minus infinity and compared in float32, which shows on values beyond 2**24.",
)
def gems_integer_amax(verify):
    from flag_gems.ops.amax import amax

    tokens = torch.randint(VOCABULARY, (TOKENS, WIDTH), dtype=torch.int32, device=DEVICE)
    return verify(lambda x: amax(x, [-1]), lambda x: x.amax(-1), tokens)
