"""Faults that attorch's history has mended, each with the call that a user would have typed."""

import torch
import torch.nn.functional as F

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

ATTORCH = ("attorch", "attorch")
EPS = 1e-5


def _randn(*shape, grad=True):
    """In the dtype of attorch's layers."""
    return randn(*shape, dtype=torch.float32, grad=grad)


@fixed_in(
    *ATTORCH,
    "0107f0f1c2e8fe00dbd34a933035517acade9c1f",
    "An element whose magnitude is exactly the threshold was kept where it should be zeroed.",
)
def attorch_hardshrink(verify):
    import attorch

    return verify(attorch.Hardshrink().forward, lambda x: F.hardshrink(x), _randn(*HIDDEN))


@fixed_in(
    *ATTORCH,
    "194d60ca638c66b3ef8ba27b2c36da23ee184512",
    "The last block of rows wrote its weight and bias gradients out of bounds and was left out of their sums, when "
    "2048 or more rows narrower than 64 do not divide into blocks.",
)
def attorch_layer_norm(verify):
    from attorch.layer_norm_layer import LayerNormAutoGrad

    def kernel(x, weight, bias, eps):
        return LayerNormAutoGrad.apply(x, weight, bias, eps, True)

    return verify(kernel, references.layer_norm, _randn(*HIDDEN), _randn(WIDTH), _randn(WIDTH), EPS)


@fixed_in(
    *ATTORCH,
    "3199f2db58df7e78255c9802798d665e7bf7fa0f",
    "A sum over each row was broadcast along the wrong axis, so on 2048 or more rows narrower than 64 the input's "
    "gradient was wrong or did not compile.",
)
def attorch_rms_norm(verify):
    from attorch.rms_norm_layer import RMSNormAutoGrad

    return verify(RMSNormAutoGrad.apply, references.rms_norm, _randn(*HIDDEN), _randn(WIDTH), EPS)


@fixed_in(
    *ATTORCH,
    "7a43008bcc11a74da577575b590ac46dfbd6423d",
    "The signed difference chose the piece, so differences below minus delta were squared.",
)
def attorch_huber_loss(verify):
    import attorch

    def reference(x, target):
        return F.huber_loss(x, target)

    # No gradients: this loss had no working backward pass yet.
    return verify(attorch.HuberLoss().forward, reference, _randn(*HIDDEN, grad=False), _randn(*HIDDEN, grad=False))
