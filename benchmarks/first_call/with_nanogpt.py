"""modded-nanogpt's kernels (github.com/KellerJordan/modded-nanogpt at f411b3d346aa52d3504324ca93c230fd84c6c07f)."""

import torch

from benchmarks.first_call.inputs import randn


def nanogpt_squared_relu_mlp(verify):
    from modded_nanogpt.triton_kernels import FusedLinearReLUSquareFunction

    reference = lambda x, up, down: torch.relu(x @ up.T).square() @ down
    examples = randn(256, 256), randn(1024, 256, std=256**-0.5), randn(1024, 256, std=1024**-0.5)
    return verify(FusedLinearReLUSquareFunction.apply, reference, *examples)
