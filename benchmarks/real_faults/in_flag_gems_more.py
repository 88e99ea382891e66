"""More faults that FlagGems' history has mended, each with the call that a user would have typed."""

from functools import partial

import torch

from benchmarks.first_call import references
from benchmarks.first_call.inputs import DEVICE, TOKENS, VOCABULARY, WIDTH, labels, randn
from benchmarks.real_faults import in_flag_gems

OPS = ("attention", "cross_entropy_loss", "embedding", "fill", "index_select", "instancenorm", "stack", "sum")
SHARED = tuple(part for part in in_flag_gems.PARTS if not part.startswith("ops/"))
fixed = partial(in_flag_gems.fixed, parts=(*SHARED, *(f"ops/{op}.py" for op in OPS)))


@fixed(
    "b1907eb0a2b138927e5631a2f232e3f46535f678",
    "A value that lies on the host was passed to the kernel as a pointer, which Triton refuses.",
)
def gems_fill(verify):
    from flag_gems.ops.fill import fill_tensor_

    def kernel(x, value):
        return fill_tensor_(x.clone(), value)

    def reference(x, value):
        return x.clone().fill_(value)

    return verify(kernel, reference, randn(TOKENS, WIDTH, grad=False), torch.tensor(0.5))


@fixed(
    "5d53c2f43e8571a8ae499ea3aa0b14ced771591a", "An empty list of axes, which stands for all of them, summed over none."
)
def gems_sum_of_all_axes(verify):
    from flag_gems.ops.sum import sum_dim

    return verify(lambda x: sum_dim(x, []), lambda x: x.sum([]), randn(TOKENS, WIDTH, dtype=torch.float32, grad=False))


@fixed(
    "9337062ced4954364e684c4489d96d2c4c87d44d",
    "A block of indices began at its number, not at that times its size, so most of the result was not written when "
    "the indices fill more than one block.",
)
def gems_index_select(verify):
    from flag_gems.ops.index_select import index_select

    def kernel(x, index):
        return index_select(x, 0, index)

    def reference(x, index):
        return x.index_select(0, index)

    return verify(kernel, reference, randn(VOCABULARY, WIDTH, grad=False), labels())


@fixed(
    "a61ab2409adc7a4c1fff3d85a8f57eb076310b54",
    "The table's gradient was added up in bfloat16, which older versions of Triton refuse, and which loses the terms "
    "of a token that occurs often.",
)
def gems_embedding(verify):
    from flag_gems.ops.embedding import embedding

    def reference(table, tokens):
        return table.float()[tokens].to(table.dtype)

    tokens = torch.randint(VOCABULARY, (4, TOKENS), device=DEVICE)
    return verify(lambda table, tokens: embedding(table, tokens), reference, randn(VOCABULARY, WIDTH), tokens)


@fixed(
    "73acbe67ad5d28ad11e25153c3d19ecf8e85cc6d",
    "The scale was multiplied by log2(e) anew for each block of keys, so the scores grew from the second block on.",
)
def gems_attention(verify):
    from flag_gems.ops.attention import scaled_dot_product_attention

    def kernel(q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True)

    def reference(q, k, v):
        return references.attention(q, k, v, is_causal=True)

    return verify(kernel, reference, *(randn(2, 4, 128, 128, dtype=torch.float16, grad=False) for _ in range(3)))


@fixed("6a9dfb302b8c3a9aaa8624902708d90cda7b0094", "Tensors of different dtypes were not promoted to a common one.")
def gems_stack_of_two_dtypes(verify):
    from flag_gems.ops.stack import stack

    x, y = (randn(TOKENS, WIDTH, dtype=dtype, grad=False) for dtype in (torch.float16, torch.float32))
    return verify(lambda x, y: stack([x, y]), lambda x, y: torch.stack([x, y]), x, y)


@fixed(
    "8710b6925b8690f40e83d780d61683274a7265f1",
    "The backward pass read the means and deviations of a whole block of instances, past their end when the instances "
    "do not fill the last block.",
)
def gems_instance_norm(verify):
    from flag_gems.ops.instancenorm import instance_norm

    def kernel(x, weight, bias):
        return instance_norm(x, weight, bias)

    def reference(x, weight, bias):
        return references.group_norm(x, weight, bias, x.shape[1], 1e-5)

    return verify(kernel, reference, *(randn(*shape, dtype=torch.float32) for shape in ((4, 16, WIDTH), (16,), (16,))))


@fixed(
    "b9c2c14340a295a593aeb501ab085117b9455494",
    "The sum of the losses was rounded to the logits' dtype before it was divided, so in float16 the mean of many "
    "tokens was infinite.",
)
def gems_cross_entropy(verify):
    from flag_gems.ops.cross_entropy_loss import cross_entropy_loss

    def kernel(logits, targets):
        return cross_entropy_loss(logits, targets)

    return verify(kernel, references.cross_entropy, randn(TOKENS, VOCABULARY, dtype=torch.float16), labels())
