"""Faults that Cut Cross-Entropy's history has mended, each with the call that a user would have typed."""

from benchmarks.first_call import references
from benchmarks.first_call.inputs import TOKENS, VOCABULARY, WIDTH, labels, randn
from benchmarks.real_faults.fixes import fixed_in


@fixed_in(
    "ml-cross-entropy",
    "cut_cross_entropy",
    "bad6f7b49c75fdec69471abb71b4cddd0f0c6438",
    "Offsets were computed in 32 bits, and wrapped on embeddings or a classifier that span more than 2**31 elements.",
)
def cce_linear_cross_entropy(verify):
    from cut_cross_entropy import linear_cross_entropy

    def kernel(x, weight, targets):
        return linear_cross_entropy(x, weight, targets)

    def reference(x, weight, targets):
        return references.linear_cross_entropy(x.float(), weight.float(), targets)

    return verify(kernel, reference, randn(TOKENS, WIDTH), randn(VOCABULARY, WIDTH, std=WIDTH**-0.5), labels())
