"""Shows each wrong number that refops finds in an unaltered kernel without refops, against plain float64 PyTorch.

python -m benchmarks.shipped.confirm
"""

import jax
import torch
import torch.nn.functional as F

from benchmarks.shipped import wrappers


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def wide(arrays):
    return [x.double() if x.is_floating_point() else x for x in arrays]


def show(label, actual, truth):
    print(f"{label:<62}relative error {((actual.double() - truth).norm() / truth.norm()).item():.2g}", flush=True)


def value(label, kernel, plain, *arrays):
    show(label, kernel(*arrays), plain(*wide(arrays)))


def gradient(label, kernel, plain, arrays, cotangents, wanted=(0,)):
    """Of the last of the `wanted` arguments, in the last of the backward passes."""
    found = []
    for function, given, gs in ((kernel, arrays, cotangents), (plain, wide(arrays), wide(cotangents))):
        leaves = [x.detach().requires_grad_(i in wanted) for i, x in enumerate(given)]
        y, x = function(*leaves), leaves[wanted[-1]]
        passes = [torch.autograd.grad(y, x, g, retain_graph=True, materialize_grads=True)[0] for g in gs]
        found.append(passes[-1])
    show(label, *found)


def liger():
    def losses(x, labels):
        return F.cross_entropy(x, labels, reduction="none")

    def linear_loss(x, w, labels):
        return F.cross_entropy(x @ w.T, labels)

    logits, labels = normal(2, 76_801), torch.tensor([70_000, 76_000], device="cuda")
    for count in (0, 65_536):
        logits[:, :count] = -torch.inf
        value(f"Liger softmax, {count} masked", wrappers.liger_softmax(), lambda x: x.softmax(-1), logits)
        value(f"Liger cross-entropy, {count} masked", wrappers.liger_cross_entropy("none"), losses, logits, labels)
    arrays = normal(64, 8).T, torch.arange(8, device="cuda")
    gradient("Liger cross-entropy, transposed", wrappers.liger_cross_entropy("none"), losses, arrays, [normal(8)])
    fused, layer = wrappers.liger_linear_cross_entropy(), (normal(8, 32), normal(100, 32), arrays[1])
    gradient("Liger linear loss, frozen input", fused, linear_loss, layer, [normal()], wanted=(1,))
    for passes in (1, 2):
        gates, cotangents = (normal(8, 64), normal(8, 64)), [normal(8, 64)] * passes
        for name, gate in (("swiglu", F.silu), ("geglu", lambda x: F.gelu(x, approximate="tanh"))):
            kernel = getattr(wrappers, f"liger_{name}")()
            gradient(f"Liger {name}, backward {passes}", kernel, lambda a, b, f=gate: f(a) * b, gates, cotangents)
        gradient(f"Liger linear loss, backward {passes}", fused, linear_loss, layer, [normal()] * passes, (0, 1))


def attention():
    plain, kernel = F.scaled_dot_product_attention, wrappers.torch_attention("cudnn", False)
    arrays, dense, swapped = [normal(2, 4, 64, 64) for _ in range(3)], normal(2, 4, 64, 64), normal(4, 2, 64, 64)
    gradient("cuDNN attention, backward 1", kernel, plain, arrays, [dense])
    gradient("cuDNN attention, backward 2 in another layout", kernel, plain, arrays, [dense, swapped.transpose(0, 1)])
    for length in (16, 8):
        short = [normal(2, 2, length, 16) for _ in range(3)]
        y = jax.jit(wrappers.pallas_mha_heads_first())(*map(jax.dlpack.from_dlpack, short))
        show(f"Pallas mha, length {length}", torch.from_dlpack(y.block_until_ready()), plain(*wide(short)))
    shifted = [normal(2 * 2 * 16 * 16 + 1)[1:].view(2, 2, 16, 16) for _ in range(3)]
    value("cuDNN attention, a view at offset 1", kernel, plain, *shifted)


if __name__ == "__main__":
    torch.manual_seed(0)
    wrappers.keep_first_config()
    liger()
    attention()
