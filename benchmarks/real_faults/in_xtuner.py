"""A fault that XTuner's history has mended, with the call that a user would have typed."""

from benchmarks.first_call.inputs import WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in


@fixed_in(
    "xtuner",
    "xtuner",
    "1c470d12972b43580a35f8f327829c9577445583",
    "The offset of a matrix in its batch was computed in 32 bits, and wrapped on more than 2**31 elements.",
    parts=("v1/optim/newton_schulz_triton.py",),
)
def xtuner_gram_matrices(verify):
    from xtuner.v1.optim.newton_schulz_triton import ns_line_1

    def reference(x):
        return (x.float() @ x.float().mT).to(x.dtype)

    return verify(lambda x: ns_line_1(x), reference, randn(4, 128, WIDTH, grad=False))
