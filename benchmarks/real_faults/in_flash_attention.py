"""Faults that the history of flash-attention's Triton ops has mended, each with the call a user would have typed."""

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, TOKENS, VOCABULARY, WIDTH, labels, randn
from benchmarks.real_faults.fixes import fixed_in

FLASH_ATTENTION = ("flash-attention", "flash_attn")


@fixed_in(
    *FLASH_ATTENTION,
    "bdcae547c775f95c4aa890f7d69c49f3c5e51983",
    "Programs left without rows did not write their share of the weight and bias gradients, so uninitialised memory "
    "was summed, on most row counts that are no multiple of the GPU's multiprocessors.",
)
def flash_layer_norm(verify):
    from flash_attn.ops.triton.layer_norm import layer_norm_fn

    def kernel(x, weight, bias, eps):
        return layer_norm_fn(x, weight, bias, eps=eps)

    return verify(kernel, references.layer_norm, randn(*HIDDEN), randn(WIDTH), randn(WIDTH), 1e-6)


@fixed_in(
    *FLASH_ATTENTION,
    "c79de85ffa0d19b80fa468f90c5086e837499d72",
    "Row offsets were computed in 32 bits, and wrapped on logits that span more than 2**31 elements.",
)
def flash_cross_entropy(verify):
    from flash_attn.ops.triton.cross_entropy import cross_entropy_loss

    def kernel(logits, targets):
        return cross_entropy_loss(logits, targets)

    def reference(logits, targets):
        return references.token_cross_entropy(logits.float(), targets)

    return verify(kernel, reference, randn(TOKENS, VOCABULARY), labels())
