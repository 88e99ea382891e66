"""One case of `verify` at a training size on a GPU, in bfloat16, beside a plain forward and backward pass in float64.

python -m benchmarks.training_size examples|growth [OP ...]

`growth` takes ten times as many rows. Each op runs in a fresh process.
`in_the_loop` has the subjects, and times whole runs.
"""

import resource
import subprocess
import sys

import jax
import torch
import torch.nn.functional as F

import checks
from benchmarks.in_the_loop import SUBJECTS, Subject, warm_seconds

GROWTH, REPEATS = 10, 3


def in_float64(kernel, examples):
    y = kernel(*(x.double().requires_grad_() if x.is_floating_point() else x for x in examples))
    y.backward(torch.ones_like(y))


def causal_attention(q, k, v):
    """The fused one has no float64."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def measure(mode, op):
    subject, reports = Subject(op, "op"), []
    examples, batched = subject.examples, len(subject.examples) if op in ("attention", "cross_entropy") else 1
    if mode == "growth":
        examples = [torch.cat([x] * GROWTH) if i < batched else x for i, x in enumerate(examples)]

    def one_case():
        reports.append(
            checks.verify(subject.kernel, subject.reference, *examples, params=subject.params, cases="example")
        )

    time = warm_seconds(one_case, REPEATS)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    device = jax.devices()[0].memory_stats() or {}
    memory = f"{host:.1f} GiB on the host, {device.get('peak_bytes_in_use', 0) / 2**30:.1f} GiB in JAX"
    print(f"{op}, one case of {tuple(examples[0].shape)}: {time:.2f} s, {memory}, {reports[-1]!r}", flush=True)
    if mode == "examples":
        plain = warm_seconds(lambda: in_float64(causal_attention if op == "attention" else subject.kernel, examples))
        print(f"  float64 in PyTorch: {1000 * plain:.1f} ms; refops takes {time / plain:.0f} times as long", flush=True)


if __name__ == "__main__":
    mode, *ops = sys.argv[1:]
    if len(ops) == 1:
        measure(mode, *ops)
    else:
        for op in ops or SUBJECTS:
            subprocess.run([sys.executable, "-m", "benchmarks.training_size", mode, op], check=False)
