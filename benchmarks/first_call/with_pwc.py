"""PWC-Net's CuPy cost volume (github.com/sniklaus/pytorch-pwc at fc2188815595b9fe3db94c7218c6f051eea0b012)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def pwc_correlation(verify):
    from correlation.correlation import FunctionCorrelation

    def reference(first, second):
        height, width = first.shape[2:]
        padded = F.pad(second, (4, 4, 4, 4))
        shifted = (padded[..., y : y + height, x : x + width] for y in range(9) for x in range(9))
        return torch.stack([(first * other).mean(1) for other in shifted], 1)

    return verify(FunctionCorrelation, reference, *(randn(2, 32, 16, 24, dtype=torch.float32) for _ in range(2)))
