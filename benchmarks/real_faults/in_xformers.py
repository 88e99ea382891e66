"""A fault that xFormers' history has mended, with the call that a user would have typed."""

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in


@fixed_in(
    "xformers",
    "xformers",
    "8c7d37f57a4fbbaae9c2d34d955b0ba36d777b51",
    "Row offsets were computed in 32 bits, and wrapped on inputs of more than 2**31 elements.",
    parts=("ops/rmsnorm.py", "ops/_triton/rmsnorm_kernels.py"),
    stand_ins={"__init__.py": "_is_triton_available = lambda: True"},
)
def xformers_rms_norm(verify):
    from xformers.ops.rmsnorm import rms_norm

    return verify(rms_norm, references.rms_norm, randn(*HIDDEN, grad=False), randn(WIDTH, grad=False), 1e-6)
