"""VMamba's four scan orders (github.com/MzeroMiko/VMamba at 2ed52ead062a51a64521ed3871d52914bf532876)."""

import torch

from benchmarks.first_call.inputs import randn


def vmamba_cross_scan(verify):
    from classification.models.csm_triton import cross_scan_fn

    def reference(x):
        by_rows, by_columns = x.flatten(2), x.mT.flatten(2)
        return torch.stack([by_rows, by_columns, by_rows.flip(-1), by_columns.flip(-1)], 1)

    return verify(cross_scan_fn, reference, randn(2, 16, 28, 28, dtype=torch.float16))
