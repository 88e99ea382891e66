"""Shows each fault that refops finds in an unaltered kernel without refops: numbers against plain float64 PyTorch.

python -m benchmarks.shipped.confirm [PART ...]

The parts are the keys of `PARTS`; the default is all. Beside the shipped kernels, they cover the libraries' own ops
whose faults need a GPU.
"""

import functools
import itertools
import sys

import jax
import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.shipped import wrappers


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def wide(arrays):
    return [x.double() if x.is_floating_point() else x for x in arrays]


def say(label, text):
    print(f"{label:<62}{text}", flush=True)


def show(label, actual, truth):
    say(label, f"relative error {((actual.double() - truth).norm() / truth.norm()).item():.2g}")


def outcome(label, call):
    try:
        say(label, call())
    except Exception as error:
        say(label, f"{type(error).__name__}: {' '.join(str(error).split())[:70]}")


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

    def both_passes():
        y = kernel(*(x.requires_grad_(x.is_floating_point()) for x in arrays))
        y.backward(torch.ones_like(y))
        torch.cuda.synchronize()
        return "no error"

    outcome(label, both_passes)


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
    shifted = [arrays[0].float() + 1000, arrays[1].float(), arrays[2].float()]
    for name, kernel in (("PyTorch", plain), ("Liger", wrappers.liger_group_norm())):
        value(f"{name} group norm, float32 at a mean of 1,000", kernel, plain, *shifted)
    weight = normal(64)
    _, tangent = torch.func.jvp(lambda x: F.rms_norm(x, (64,), weight), (normal(8, 64),), (normal(8, 64),))
    say("PyTorch RMS norm, forward mode", tangent.dtype)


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


def sparsemax():
    from liger_kernel.transformers.functional import liger_sparsemax

    outcome("Liger sparsemax of [1, nan, 2, 0]", lambda: liger_sparsemax(torch.tensor([[1, torch.nan, 2, 0]]).cuda()))


def flex():
    from torch.nn.attention.flex_attention import flex_attention

    arrays = [normal(65_539, 1, 16, 16) for _ in "qkv"]
    raises("flex_attention, a batch of 65,539", torch.compile(flex_attention), *arrays)


def torch_ops():
    for count, dtype in itertools.product((2**15, 2**20, 2**21, 2**24), (torch.bfloat16, torch.float16, torch.float32)):
        first, second = (F.dropout(torch.ones(count // 8, 8, device="cuda", dtype=dtype), 0.5) for _ in range(2))
        agreement = (first[:, 4:] == second[:, :4]).double().mean().item()
        say(f"dropout of {count:,} in {dtype}", f"shifted masks agree in {agreement:.3f}")
    for device in ("cpu", "cuda"):
        ones = torch.ones(4096, device=device, dtype=torch.bfloat16)
        say(f"scatter_add of 4,096 ones, {device}", ones.new_zeros(1).scatter_add(0, (0 * ones).long(), ones).item())
        say(f"cumsum of 4,096 ones down a column, {device}", torch.stack([ones, ones], 1).cumsum(0)[-1, 0].item())
        value(f"cumsum along rows of 64, {device}", *[lambda x: x.cumsum(-1)] * 2, normal(512, 64).to(device))
        large = torch.tensor(3e38 + 2e38j, device=device)
        say(f"sqrt and log of 3e38 + 2e38j, {device}", f"{large.sqrt().item():.3g}, {large.log().item():.3g}")
        outcome(f"fft of an empty batch, {device}", lambda device=device: torch.fft.fft(torch.ones(0, 64).to(device)))
        q, mask = normal(2, 2, 16, 16).to(device), torch.zeros(2, 2, 16, 16, dtype=torch.bool, device=device)
        say(f"attention, all masked, {device}", F.scaled_dot_product_attention(q, q, q, mask).abs().max().item())
        say(f"attention, empty, {device}", type(F.scaled_dot_product_attention(*[q[:0]] * 3, mask[:0])))


def jax_ops():
    for device in (jax.devices("cpu")[0], jax.devices()[0]):
        with jax.default_device(device):
            for shape in ((8, 64), (2, 1024), (16, 4099)):
                x = np.ones(shape, np.float32)
                x[:, -1] = np.nan
                say(f"JAX top_k, NaN last in {shape}, {device.platform}", jax.lax.top_k(x, 3)[0][0])
            constant_rows = np.random.default_rng(0).uniform(-1, 1, (64, 8, 1)).astype(np.float32).repeat(4, -1)
            q = np.asarray(jax.numpy.linalg.qr(constant_rows)[0], np.float64)
            say(f"JAX qr at rank 1, {device.platform}", f"QᵀQ is {abs(q.swapaxes(1, 2) @ q - np.eye(4)).max():.2g} off")


def cupy_ops():
    import cupy
    from cupyx.scipy import special

    def number(x):
        return cupy.asarray(x, "float32")

    say("CuPy sinc and angle of NaN", f"{cupy.sinc(number(np.nan))}, {cupy.angle(number(np.nan))}")
    say("CuPy xlog1py(0, NaN)", special.xlog1py(number(0), number(np.nan)))
    say("CuPy gammaln(-inf)", special.gammaln(number(-np.inf)))
    for name, x, y in (("CuPy", number(-20), number(-0.1)), ("NumPy", np.float32(-20), np.float32(-0.1))):
        say(f"{name} -20 // -0.1 and -20 % -0.1", f"{x // y}, {x % y}")
    outcome("CuPy rfft of a view at offset 1", lambda: cupy.fft.rfft(cupy.ones(65, "float32")[1:])[0])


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


PARTS = {
    part.__name__: part
    for part in (liger, norms, empty_batches, sparsemax, torch_ops, jax_ops, cupy_ops, flex, attention)  # in this order
}


def main(names):
    if unknown := set(names) - set(PARTS):
        sys.exit(f"No such part: {', '.join(sorted(unknown))}. Choose from {', '.join(PARTS)}.")
    torch.manual_seed(0)
    for name, part in PARTS.items():
        if name in names or not names:
            try:
                part()
            except ModuleNotFoundError as error:
                say(name, f"NOT RUN: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
