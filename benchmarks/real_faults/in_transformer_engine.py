"""Faults that Transformer Engine's history has mended, each with the call that a user would have typed."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.first_call.inputs import DEVICE, TOKENS, VOCABULARY, WIDTH, randn
from benchmarks.first_call.references import IGNORED
from benchmarks.real_faults.fixes import fixed_in

PARTS = (
    "common/triton/cross_entropy.py",
    "pytorch/cross_entropy.py",
    "pytorch/triton/cross_entropy.py",
    "pytorch/triton/permutation.py",
)
fixed = partial(fixed_in, "TransformerEngine", "transformer_engine", parts=PARTS)


def _logits_and_labels():
    return randn(2, TOKENS, VOCABULARY), torch.randint(VOCABULARY, (2, TOKENS), device=DEVICE)


def _token_losses(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none").view(labels.shape)


def _mean_loss(logits, labels):
    return _token_losses(logits, labels).sum() / (labels != IGNORED).sum().clamp(min=1)


@fixed(
    "01bbe3eea2768bc15b99ba0752ff60b1317b6b85",
    "The probabilities were rounded to the logits' dtype before one was taken from the label's, so its gradient was "
    "lost in bfloat16 when the prediction is confident and right.",
)
def engine_loss_of_copied_logits(verify):
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    def kernel(logits, labels):
        return parallel_cross_entropy(logits.clone(), labels)  # it used to overwrite them, by design

    return verify(kernel, _token_losses, *_logits_and_labels())


@fixed(
    "e6d97ffc7369515fe319d2b700f6b583e0519735",
    "Logits were copied only if their last axis was strided, so those with batch and time transposed were read in "
    "the wrong order and out of bounds.",
)
def engine_cross_entropy(verify):
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    return verify(parallel_cross_entropy, _token_losses, *_logits_and_labels())


@fixed(
    "36f2dfd28a5a1965e59fc6fecd17d1167f25d4e1",
    "Ignored tokens counted in the mean, which shows when a label is the ignored index.",
)
def engine_reduced_cross_entropy(verify):
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    def kernel(logits, labels):
        return parallel_cross_entropy(logits, labels, 0.0, True, None, IGNORED).squeeze()

    return verify(kernel, _mean_loss, *_logits_and_labels())


@fixed(
    "e9a5fa4e368464f3b310b90ab7f670f35319344b",
    "Without reduction, every token's gradient was scaled by the first token's cotangent, which shows when the "
    "cotangents differ.",
)
def engine_token_losses(verify):
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    return verify(lambda logits, labels: parallel_cross_entropy(logits, labels), _token_losses, *_logits_and_labels())


@fixed(
    "8ce49c01d5a364d926f3c36801e04f5d4490a942",
    "Without reduction, the gradient was still divided by the number of tokens, on any input.",
)
def engine_summed_token_losses(verify):
    from transformer_engine.pytorch.cross_entropy import parallel_cross_entropy

    def kernel(logits, labels):
        return parallel_cross_entropy(logits, labels).sum()

    def reference(logits, labels):
        return _token_losses(logits, labels).sum()

    return verify(kernel, reference, *_logits_and_labels())


@fixed(
    "e30c36a30883c49b820096a0bb856c7ea71bebd5",
    "Row offsets were computed in 32 bits, and wrapped on inputs of more than 2**31 elements.",
)
def engine_chunk_sort(verify):
    from transformer_engine.pytorch.triton.permutation import make_chunk_sort_map, sort_chunks_by_map

    order = [2, 0, 3, 1]

    def kernel(x):
        sizes = torch.tensor([len(chunk) for chunk in x.tensor_split(len(order))], dtype=torch.int32, device=x.device)
        rows = make_chunk_sort_map(sizes, sizes.new_tensor(order), len(x), len(order))
        return sort_chunks_by_map(x, rows, None, *x.shape, True)[0]

    def reference(x):
        chunks = x.tensor_split(len(order))
        return torch.cat([chunks[i] for i in order])

    return verify(kernel, reference, randn(TOKENS, WIDTH, grad=False))
