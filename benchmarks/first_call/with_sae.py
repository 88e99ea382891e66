"""OpenAI's autoencoder kernels (github.com/openai/sparse_autoencoder at 4965b941e9eb590b00b253a2c406db1e1b193942)."""

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import randn


def sae_decoder(verify):
    from sparse_autoencoder.kernels import TritonDecoderAutograd

    kernel = lambda indices, values, directions: TritonDecoderAutograd.apply(indices, values, directions.T)
    reference = lambda indices, values, directions: (values[..., None] * directions[indices]).sum(1)
    values, indices = randn(32, 1024, dtype=torch.float32, grad=False).topk(16)
    return verify(kernel, reference, indices, values.requires_grad_(), randn(1024, 256, std=0.06, dtype=torch.float32))


def sae_normalized_mse(verify):
    from sparse_autoencoder.kernels import normalized_mse

    def reference(reconstruction, x):
        return F.mse_loss(reconstruction.float(), x.float()) / x.float().var(0, correction=0).mean()

    examples = randn(128, 768, dtype=torch.float16), randn(128, 768, dtype=torch.float16, grad=False)
    return verify(normalized_mse, reference, *examples)
