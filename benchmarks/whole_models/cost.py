"""Time and peak memory of each call, beside a plain forward and backward pass. Each runs in a process of its own.

python -m benchmarks.whole_models.cost distilgpt2
python -m benchmarks.whole_models.cost llama        # on a GPU, with liger-kernel
python -m benchmarks.whole_models.cost jax          # on a GPU, with equinox: a billion parameters in bfloat16
python -m benchmarks.whole_models.cost jax-small    # its rehearsal, which keeps its arrays on the device even on a CPU

The name of one call may follow, such as `compare`.
"""

import copy
import resource
import subprocess
import sys
import time

import jax
import torch

import checks
from checks.frameworks.jax import on_device

CALLS = ("plain", "locate", "locate-forward-nan", "locate-backward-nan", "compare", "audit")
JAX_CALLS = ("plain", "compare", "compare-wrong", "compare-jitted", "locate", "locate-forward-nan", "audit")


class Spoils(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, g: g.sqrt())


def with_liger(model):
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    # Liger patches Llama's module for every model in the process, so its rotation is switched on for each call.
    other, before = copy.deepcopy(model), dict(vars(modeling_llama))
    apply_liger_kernel_to_llama(model=other)
    fused = modeling_llama.apply_rotary_pos_emb
    vars(modeling_llama).update(before)
    other.register_forward_pre_hook(lambda *_: setattr(modeling_llama, "apply_rotary_pos_emb", fused))
    other.register_forward_hook(lambda *_: vars(modeling_llama).update(before))
    return other


def prepared(call, name):
    from benchmarks.whole_models.models import llama, pretrained

    model, batch = llama() if name == "llama" else pretrained(name)
    blocks = model.model.layers if name == "llama" else model.transformer.h
    middle = blocks[len(blocks) // 2].mlp
    if call == "plain":
        return lambda: (model.zero_grad(), model(**batch).loss.backward())
    if call == "compare":
        candidate = with_liger(model) if name == "llama" else copy.deepcopy(model).bfloat16()
        return lambda: checks.compare(candidate, model, kwargs=batch)
    if call == "audit":
        return lambda: checks.audit(model, kwargs=batch)
    if call != "locate":
        middle.register_forward_hook(lambda module, args, y: y.sqrt() if "forward" in call else Spoils.apply(y))
    return lambda: getattr(checks.locate(model, kwargs=batch), "module", None)


def measure(call, name):
    run, times = prepared(call, name), []
    for _ in range(2 if call in ("compare", "audit") else 6):
        start = time.perf_counter()
        found = run()
        if name == "llama":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if name == "llama" else resource.getrusage(0).ru_maxrss * 1024
    print(f"{call}: {min(times[1:]):.3f} s ({times[0]:.1f} s at first), {peak / 2**30:.2f} GiB, {found!r}", flush=True)


def prepared_in_jax(call, name):
    """A comparison is with the same weights in float32."""
    from benchmarks.whole_models.jax_llama import SIZES, Llama, tokens_for

    size, fault = SIZES[name], {"compare-wrong": "gelu", "locate-forward-nan": "nan"}.get(call, "")
    model, tokens = Llama(size, fault), tokens_for(size)
    if call == "plain":
        step = jax.jit(jax.value_and_grad(Llama.__call__))
        return lambda: float(jax.block_until_ready(step(model, tokens))[0])
    if call == "audit":
        return lambda: checks.audit(model, tokens)
    if call.startswith("locate"):
        return lambda: getattr(checks.locate(model, tokens), "module", None)
    reference, jitted = jax.tree.map(lambda x: x.astype("float32"), Llama(size)), jax.jit(Llama.__call__)
    candidate = (lambda tokens: jitted(model, tokens)) if call == "compare-jitted" else model
    return lambda: checks.compare(candidate, reference, tokens)


def measure_in_jax(call, name):
    """Once, since compiling is most of what a user waits for."""
    if name == "jax-small":
        on_device.is_worth_a_device = lambda device, elements: True
    run, start = prepared_in_jax(call, name), time.perf_counter()
    found = run()
    seconds, on_the_device = time.perf_counter() - start, jax.devices()[0].memory_stats() or {}
    peak = on_the_device.get("peak_bytes_in_use") or resource.getrusage(0).ru_maxrss * 1024
    print(f"{call}: {seconds:.1f} s, {peak / 2**30:.2f} GiB, {found!r}", flush=True)


def main():
    name = sys.argv[1]
    if len(sys.argv) > 2:
        return (measure_in_jax if name.startswith("jax") else measure)(sys.argv[2], name)
    for call in JAX_CALLS if name.startswith("jax") else CALLS:
        subprocess.run([sys.executable, "-m", __spec__.name, name, call], check=True)


if __name__ == "__main__":
    main()
