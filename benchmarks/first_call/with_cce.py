"""The kernel of cut-cross-entropy."""

from benchmarks.first_call import references
from benchmarks.first_call.inputs import TOKENS, VOCABULARY, WIDTH, labels, randn


def cce_linear_cross_entropy(verify):
    from cut_cross_entropy import linear_cross_entropy

    x, weight = randn(TOKENS, WIDTH), randn(VOCABULARY, WIDTH, std=WIDTH**-0.5)
    return verify(linear_cross_entropy, references.linear_cross_entropy, x, weight, labels())
