"""How many planted faults `compare` names by their module, and whether it passes sound copies.

python -m benchmarks.whole_models.planted [distilgpt2 t5-small bert equinox linen]
"""

import collections
import copy
import functools
import random
import sys
import time
from unittest import mock

import jax
import torch
from torch import nn

import checks
from benchmarks.whole_models.models import PRETRAINED, pretrained
from tests.models import jax_transformers as zoo

ATTENTION = ("GPT2Attention", "T5Attention", "BertSelfAttention")
ACTIVATIONS = ("NewGELUActivation", "GELUActivation", "ReLU")
NORMS = ("LayerNorm", "T5LayerNorm")
DEPTH = 6  # of the JAX models
# The relative change of a layer's result that each dtype can show: one step of bfloat16, and eight of float32.
LEAST_SHOWN = {"float32": 2**-20, "bfloat16": 2**-7}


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


def compared(label, candidate, reference, *args, **options):
    start = time.perf_counter()
    found = checks.compare(candidate, reference, *args, **options)
    print(f"{label}: {found!r}, {time.perf_counter() - start:.0f} s", flush=True)
    return found


def of_torch(name, rng):
    """Each pair: what it is, the path that should be named, and the comparison."""
    model, batch = pretrained(name)
    yield "bfloat16", None, compared("bfloat16", copy.deepcopy(model).bfloat16(), model, kwargs=batch)
    yield "compiled", None, compared("compiled", torch.compile(model), model, kwargs=batch)
    for fault, fits in FAULTS.items():
        path = rng.choice([path for path, module in model.named_modules() if fits(module)])
        for dtype in LEAST_SHOWN:
            candidate = copy.deepcopy(model).to(getattr(torch, dtype))
            fault(candidate.get_submodule(path))
            yield dtype, path, compared(f"{dtype} {fault.__name__} in {path}", candidate, model, kwargs=batch)


def of_jax(name, rng):
    make, tokens = functools.partial(getattr(zoo, f"in_{name}"), depth=DEPTH, width=64), zoo.TOKENS
    yield "bfloat16", None, compared("bfloat16", make(dtype="bfloat16"), make(), tokens)
    yield "compiled", None, compared("compiled", jax.jit(make()), make(), tokens)
    for fault, part in zoo.FAULTS.items():
        block = rng.randrange(DEPTH)
        path = zoo.path_of(name, block, part)
        for dtype in LEAST_SHOWN:
            yield dtype, path, compared(f"{dtype} {fault} in {path}", make(fault, block, dtype), make(), tokens)


def main():
    counts = collections.defaultdict(list)
    for name in sys.argv[1:] or [*PRETRAINED, "equinox", "linen"]:
        print(name)
        for dtype, path, found in (of_torch if name in PRETRAINED else of_jax)(name, random.Random(name)):
            if path is None:
                counts["sound pairs pass"].append(found.ok)
                continue
            if dtype == "float32":  # its size, as float32 measures it
                size = next(layer.error for layer in found.layers if layer.path == path)
            is_named = bool(found.origin) and found.origin.module == path
            group = "larger" if size > LEAST_SHOWN[dtype] else "smaller"
            counts[f"faults are named in {dtype} that are {group} than {LEAST_SHOWN[dtype]:.2g}"].append(is_named)
            if not is_named:
                print(f"  missed, at a size of {size:.2g}")
    for what, found in sorted(counts.items()):
        print(f"{sum(found)} of {len(found)} {what}")


if __name__ == "__main__":
    main()
