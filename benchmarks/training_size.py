"""`verify` at training sizes on a GPU, in bfloat16, beside a plain forward and backward pass in float64.

python -m benchmarks.training_size default|examples|growth [OP ...]

`default` gives no examples, `examples` gives them at a training size, and `growth` at ten times that. Each op runs in a
fresh process. The kernels are PyTorch's own, which need no compiling. For attention that is the memory-efficient one,
since cuDNN builds a plan for each shape.
"""

import resource
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import checks
import refops
from benchmarks.timing import seconds


def causal_attention(q, k, v):
    with sdpa_kernel(SDPBackend.MATH if q.dtype == torch.float64 else SDPBackend.EFFICIENT_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


SUBJECTS = {  # the kernel, the reference's parameters, and the shapes
    "rms_norm": (lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), {}, [(8192, 4096), (4096,)]),
    "matmul": (lambda a, b: a @ b, {}, [(4096, 4096)] * 2),
    "attention": (causal_attention, {"causal": True}, [(2, 16, 2048, 128)] * 3),
    "cross_entropy": (lambda x, labels: F.cross_entropy(x, labels, reduction="none"), {}, [(4096, 128_256)]),
}


def examples_of(op, times=1):
    """`times` multiplies the first axis of the batch."""
    shapes = SUBJECTS[op][2]
    batched = len(shapes) if op == "attention" else 1
    shapes = [(shape[0] * times, *shape[1:]) if i < batched else shape for i, shape in enumerate(shapes)]
    arrays = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    if op == "cross_entropy":
        arrays.append(torch.randint(shapes[0][1], shapes[0][:1], device="cuda"))
    return arrays


def in_float64(kernel, examples):
    arrays = [x.double().requires_grad_() if x.is_floating_point() else x for x in examples]
    y = kernel(*arrays)
    y.backward(torch.ones_like(y))
    torch.cuda.synchronize()


def timed(op, examples, repeats=1, **options):
    kernel, params, _ = SUBJECTS[op]
    reports = []
    options |= {"params": params, "framework": "torch", "device": "gpu", "dtypes": "bfloat16"}
    time = seconds(lambda: reports.append(checks.verify(kernel, refops.OPS[op], *examples, **options)), repeats)
    return time, reports[-1]


def one_case(op, examples):
    timed(op, examples, cases=["example"])
    return timed(op, examples, repeats=3, cases=["example"])


def memory():
    import jax

    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"{host:.1f} GiB on the host, {jax.devices()[0].memory_stats()['peak_bytes_in_use'] / 2**30:.1f} GiB in JAX"


def warm_up(op):
    """The kernel's libraries are loaded on its first call, which is not refops' time."""
    kernel, _, shapes = SUBJECTS[op]
    arrays = [
        torch.ones([16] * len(shape), device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes
    ]
    y = kernel(*arrays, *[torch.zeros(16, device="cuda", dtype=torch.long)] * (op == "cross_entropy"))
    y.backward(torch.ones_like(y))


def measure(mode, op):
    examples = [] if mode == "default" else examples_of(op, 10 if mode == "growth" else 1)
    warm_up(op)
    if mode != "growth":
        time, report = timed(op, examples)
        print(f"{op}, whole run, cold: {time:.1f} s, {memory()}, {report!r}", flush=True)
        for finding in report.failures:
            print(f"  {finding._title}: {finding.case}: {finding.message}", flush=True)
    if mode == "default":
        return
    time, report = one_case(op, examples)
    print(f"{op}, one case of {tuple(examples[0].shape)}: {time:.2f} s, {memory()}, {report!r}", flush=True)
    if mode == "examples":
        in_float64(SUBJECTS[op][0], examples)
        plain = seconds(lambda: in_float64(SUBJECTS[op][0], examples), 3)
        print(f"  float64 in PyTorch: {1000 * plain:.1f} ms; refops takes {time / plain:.0f} times as long", flush=True)


if __name__ == "__main__":
    mode, *ops = sys.argv[1:]
    if len(ops) == 1:
        measure(mode, *ops)
    else:
        for op in ops or SUBJECTS:
            subprocess.run([sys.executable, "-m", "benchmarks.training_size", mode, op], check=False)
