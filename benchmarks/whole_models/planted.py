"""How many planted faults `compare` names by their module, and whether it passes sound copies.

python -m benchmarks.whole_models.planted [distilgpt2 t5-small bert equinox linen]
"""

import copy
import random
import sys
import time
from unittest import mock

import torch
from torch import nn

import checks
from benchmarks.whole_models.models import PRETRAINED, pretrained
from tests.models import jax_transformers

ATTENTION = ("GPT2Attention", "T5Attention", "BertSelfAttention")
ACTIVATIONS = ("NewGELUActivation", "GELUActivation", "ReLU")
NORMS = ("LayerNorm", "T5LayerNorm")


class Steeper(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, g: 1.02 * g)


def other_gelu(module):
    kind = "none" if type(module).__name__ == "NewGELUActivation" else "tanh"
    module.forward = lambda x: nn.functional.gelu(x, approximate=kind)


def silu(module):
    module.forward = nn.functional.silu


def eps(module):
    setattr(module, "eps" if hasattr(module, "eps") else "variance_epsilon", 1e-2)


def in_attention(module, change):
    forward, attend = module.forward, nn.functional.scaled_dot_product_attention

    def faulty(*args, **kwargs):
        with mock.patch.object(nn.functional, attend.__name__, lambda *a, **k: attend(*a, **change(a[0], k))):
            return forward(*args, **kwargs)

    module.forward = faulty


def scale(module):
    in_attention(module, lambda q, given: given | {"scale": 1.1 * (given["scale"] or q.shape[-1] ** -0.5)})


def mask(module):
    """Each query may see one key more."""

    def shifted(q, given):
        own = given["attn_mask"]
        if own.dtype == torch.bool:
            return given | {"attn_mask": own | own.roll(1, -1)}
        return given | {"attn_mask": torch.where(own < -1e4, own.roll(1, -1), own)}

    in_attention(module, shifted)


def transposed(module):
    module.weight.data = module.weight.data.T.contiguous()


def backward(module):
    module.register_forward_hook(lambda module, args, y: Steeper.apply(y))


def of_kind(*names):
    return lambda module: type(module).__name__ in names


def is_square(module):
    return of_kind("Linear", "Conv1D")(module) and len(set(module.weight.shape)) == 1


FAULTS = {
    other_gelu: of_kind(*ACTIVATIONS),
    silu: of_kind(*ACTIVATIONS),
    eps: of_kind(*NORMS),
    scale: of_kind(*ATTENTION),
    mask: of_kind(*ATTENTION),
    transposed: is_square,
    backward: of_kind("Linear", "Conv1D", *ACTIVATIONS, *NORMS),
}


def report(label, due, candidate, reference, *args, **options):
    """`due` is the path that should be named, or None for a sound pair."""
    start = time.perf_counter()
    found = checks.compare(candidate, reference, *args, **options)
    is_right = found.ok if due is None else bool(found.origin) and found.origin.module == due
    print(
        f"{'right' if is_right else 'WRONG'}  {label}  {due or ''}  {found!r}  {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    return is_right


def of_torch(name, rng):
    model, batch = pretrained(name)
    yield report(f"{name} bfloat16", None, copy.deepcopy(model).bfloat16(), model, kwargs=batch)
    yield report(f"{name} compiled", None, torch.compile(model), model, kwargs=batch)
    for dtype in (torch.float32, torch.bfloat16):
        for fault, fits in FAULTS.items():
            candidate = copy.deepcopy(model).to(dtype)
            path, module = rng.choice([(path, one) for path, one in candidate.named_modules() if fits(one)])
            fault(module)
            yield report(f"{name} {dtype} {fault.__name__}", path, candidate, model, kwargs=batch)


def of_jax(name, rng):
    make, tokens = getattr(jax_transformers, f"in_{name}"), jax_transformers.TOKENS
    sizes = {"depth": 6, "width": 64}
    yield report(f"{name} bfloat16", None, make(dtype="bfloat16", **sizes), make(**sizes), tokens)
    yield report(f"{name} compiled", None, jax_transformers.jax.jit(make(**sizes)), make(**sizes), tokens)
    for dtype in ("float32", "bfloat16"):
        for fault, part in jax_transformers.FAULTS.items():
            block = rng.randrange(sizes["depth"])
            path = jax_transformers.path_of(name, block, part)
            yield report(f"{name} {dtype} {fault}", path, make(fault, block, dtype, **sizes), make(**sizes), tokens)


def main():
    for name in sys.argv[1:] or [*PRETRAINED, "equinox", "linen"]:
        found = list((of_torch if name in PRETRAINED else of_jax)(name, random.Random(name)))
        print(f"{name}: {sum(found[:2])} of 2 sound pairs pass, {sum(found[2:])} of {len(found) - 2} faults are named")


if __name__ == "__main__":
    main()
