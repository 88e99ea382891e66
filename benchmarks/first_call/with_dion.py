"""Dion's Triton kernels for Muon (github.com/microsoft/dion at 0a059a4542e5aa74b40dcd1dce363836c7afcd48)."""

import torch

from benchmarks.first_call.inputs import randn

COEFFICIENTS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def dion_gram_matrix(verify):
    from dion.newton_schulz_triton import ns_line_1

    return verify(ns_line_1, lambda x: x @ x.mT, randn(4, 256, 512, dtype=torch.float32, grad=False))


def dion_newton_schulz(verify):
    from dion.newton_schulz_triton import newton_schulz_triton

    def reference(gradient):
        x = gradient / (torch.linalg.matrix_norm(gradient) + 1e-7)
        for linear, cubic, quintic in COEFFICIENTS:
            gram = x @ x.T
            x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
        return x

    return verify(newton_schulz_triton, reference, randn(256, 1024, grad=False))
