"""A fault that batch_invariant_ops' history has mended, with the call that a user would have typed."""

from benchmarks.first_call.inputs import TOKENS, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in


@fixed_in(
    "batch_invariant_ops",
    "batch_invariant_ops",
    "224fed6028ae177b15e8a8257edb5e9da460bb44",
    "The product was rounded to float16 whatever its dtype, which loses the range of bfloat16 and the digits of "
    "float32.",
    parts=("batch_invariant_ops.py",),
)
def invariant_matmul(verify):
    from batch_invariant_ops.batch_invariant_ops import matmul_persistent

    def reference(a, b):
        return (a.float() @ b.float()).to(a.dtype)

    a, b = randn(TOKENS, WIDTH, grad=False), randn(WIDTH, 128, grad=False)
    return verify(lambda a, b: matmul_persistent(a, b), reference, a, b)
