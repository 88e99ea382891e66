"""Shows each fault that refops finds in an unaltered kernel without refops: numbers against plain float64 PyTorch.

python -m benchmarks.shipped.confirm
"""

import functools
import itertools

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


def raises(label, kernel, *arrays):
    """In the forward or the backward pass."""
    try:
        y = kernel(*(x.requires_grad_(x.is_floating_point()) for x in arrays))
        y.backward(torch.ones_like(y))
        torch.cuda.synchronize()
        outcome = "no error"
    except Exception as error:
        outcome = f"{type(error).__name__}: {str(error).strip().splitlines()[0][:70]}"
    print(f"{label:<62}{outcome}", flush=True)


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


def norms():
    def plain(x, weight, bias):
        return F.group_norm(x, wrappers.GROUPS, weight, bias)

    arrays, cotangent = (normal(1, 512, 512), normal(512), normal(512)), normal(1, 512, 512)
    for name, kernel in (("PyTorch", plain), ("Liger", wrappers.liger_group_norm())):
        gradient(f"{name} group norm, the bias's gradient", kernel, plain, arrays, [cotangent], wanted=(0, 1, 2))
    weight = normal(64)
    _, tangent = torch.func.jvp(lambda x: F.rms_norm(x, (64,), weight), (normal(8, 64),), (normal(8, 64),))
    print(f"{'PyTorch RMS norm, forward mode':<62}{tangent.dtype}")


def empty_batches():
    labels = torch.zeros(0, dtype=torch.long, device="cuda")
    raises("Liger cross-entropy, empty", wrappers.liger_cross_entropy("none"), normal(0, 64), labels)
    raises("Liger linear loss, empty", wrappers.liger_linear_cross_entropy(), normal(0, 32), normal(100, 32), labels)
    for name in ("liger_swiglu", "liger_geglu"):
        raises(f"{name}, an empty vector", getattr(wrappers, name)(), normal(0), normal(0))
    raises("fla RMS norm, empty", wrappers.fla_rms_norm(), normal(0, 64), normal(64))
    raises("fla layer norm, empty", wrappers.fla_layer_norm(), normal(0, 64), normal(64), normal(64))
    raises("cuDNN attention, empty", wrappers.torch_attention("cudnn", False), *(normal(0, 2, 16, 16) for _ in "qkv"))


def pallas(q, k, v):
    y = jax.jit(wrappers.pallas_mha_heads_first())(*(jax.dlpack.from_dlpack(x.detach()) for x in (q, k, v)))
    return torch.from_dlpack(y.block_until_ready())


def attention():
    plain, kernel = F.scaled_dot_product_attention, wrappers.torch_attention("cudnn", False)
    arrays, dense, swapped = [normal(2, 4, 64, 64) for _ in range(3)], normal(2, 4, 64, 64), normal(4, 2, 64, 64)
    gradient("cuDNN attention, backward 1", kernel, plain, arrays, [dense])
    gradient("cuDNN attention, backward 2 in another layout", kernel, plain, arrays, [dense, swapped.transpose(0, 1)])
    for length in (16, 8):
        value(f"Pallas mha, length {length}", pallas, plain, *(normal(2, 2, length, 16) for _ in "qkv"))
    grouped = normal(2, 4, 16, 16), normal(2, 2, 16, 16), normal(2, 2, 16, 16)
    value("Pallas mha, grouped heads", pallas, functools.partial(plain, enable_gqa=True), *grouped)
    raises("Pallas mha, length 33", pallas, *(normal(2, 2, 33, 16) for _ in "qkv"))
    for backend, shape in itertools.product(("flash", "efficient", "cudnn"), ((65_539, 1, 2, 16), (1, 65_539, 2, 16))):
        raises(
            f"{backend} attention, {shape}", wrappers.torch_attention(backend, False), *(normal(*shape) for _ in "qkv")
        )
    shifted = [normal(2 * 2 * 16 * 16 + 1)[1:].view(2, 2, 16, 16) for _ in range(3)]
    value("cuDNN attention, a view at offset 1", kernel, plain, *shifted)
    raises(
        "flash attention, a view at offset 1", wrappers.torch_attention("flash", False), *shifted
    )  # kills the context


if __name__ == "__main__":
    torch.manual_seed(0)
    wrappers.keep_first_config()
    liger()
    norms()
    empty_batches()
    attention()
