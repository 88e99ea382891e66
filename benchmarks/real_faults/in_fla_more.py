"""More faults that flash-linear-attention's history has mended, each with the call that a user would have typed."""

from functools import partial

from benchmarks.first_call import references
from benchmarks.first_call.inputs import HIDDEN, WIDTH, randn
from benchmarks.real_faults.fixes import fixed_in

PARTS = ("utils.py", "modules/l2norm.py", "modules/layernorm.py")
fixed = partial(fixed_in, "flash-linear-attention", "fla", parts=PARTS)


@fixed(
    "d726bedc2696f841faef7285ee61a2b1384e5f7f",
    "The backward pass viewed the normalised input in the shape of the output, and failed unless the projection is "
    "square.",
)
def fla_norm_linear(verify):
    from fla.modules.layernorm import layer_norm_linear_fn

    def kernel(x, weight, bias, projection):
        return layer_norm_linear_fn(x, weight, bias, projection, None, eps=1e-5)

    def reference(x, weight, bias, projection):
        return references.layer_norm(x, weight, bias, 1e-5) @ projection.T

    return verify(kernel, reference, randn(*HIDDEN), randn(WIDTH), randn(WIDTH), randn(128, WIDTH, std=WIDTH**-0.5))


@fixed(
    "3d656812d0f441ceace855591bbf51fa72f69e69",
    "The forward pass used a name that was not defined, and failed on any input.",
)
def fla_l2norm(verify):
    from fla.modules.l2norm import l2_norm_fn

    return verify(lambda x, eps: l2_norm_fn(x, eps), references.l2norm, randn(*HIDDEN), 1e-6)
