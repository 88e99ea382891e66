"""What `verify`, a gate and `assert_close` take at training size on a GPU, in bfloat16.

python -m benchmarks.in_the_loop runs|crowd [SUBJECT ...] [--release FOLDER] [--at-once N]

`runs` times a cold `verify` in a fresh process, and then a gate's second kernel. Both are also split into their stages.
Then it times `gate.check` beside PyTorch's `assert_close`, and refops' own on the norm.
`crowd` times a small `verify` alone, and as one of N.

The references are plain PyTorch functions, and refops' ops. FOLDER holds another release of refops, whose figures are
put beside these. Imports and the kernel's first call are left out. Without a GPU, the sizes are small.
"""

import argparse
import concurrent.futures
import importlib
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import checks
import refops

ON_A_GPU = torch.cuda.is_available()
REPEATS = 15


def rms_norm(x, w):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6) * w.float()).to(x.dtype)


def matmul(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def cross_entropy(x, labels):
    return (x.float().logsumexp(-1) - x.float().gather(-1, labels[:, None])[:, 0]).to(x.dtype)


def attention(q, k, v):
    scores = q.float() @ k.float().mT / q.shape[-1] ** 0.5
    is_past = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    return (scores.masked_fill(~is_past, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def fused_attention(q, k, v):
    """cuDNN's would build a plan for each shape."""
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION if q.is_cuda else SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


SUBJECTS = {  # the kernel, its plain reference, the op's parameters, the shapes at training size, and small ones
    "rms_norm": (
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        rms_norm,
        {},
        [(8192, 4096), (4096,)],
        [(64, 256), (256,)],
    ),
    "matmul": (lambda a, b: a @ b, matmul, {}, [(4096, 4096)] * 2, [(64, 64)] * 2),
    "cross_entropy": (
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        cross_entropy,
        {},
        [(4096, 128_256)],
        [(32, 512)],
    ),
    "attention": (fused_attention, attention, {"causal": True}, [(2, 16, 2048, 128)] * 3, [(2, 4, 64, 32)] * 3),
}


def finished(function):
    """Its seconds, with all that it has started on the GPU, and its result."""
    start = time.perf_counter()
    result = function()
    if ON_A_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def warm_seconds(function, repeats=REPEATS):
    function()
    return statistics.median(finished(function)[0] for _ in range(repeats))


class Subject:
    def __init__(self, name, against, is_small=False):
        self.kernel, plain, params, large, small = SUBJECTS[name]
        self.reference, self.params = (refops.OPS[name], params) if against == "op" else (plain, {})
        shapes, device = small if is_small or not ON_A_GPU else large, "cuda" if ON_A_GPU else "cpu"
        torch.manual_seed(0)
        self.examples = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
        if name == "cross_entropy":
            self.examples.append(torch.randint(shapes[0][1], shapes[0][:1], device=device))
        self.plain = plain(*self.examples)
        result = self.kernel(*(x.clone().requires_grad_(x.is_floating_point()) for x in self.examples))
        result.backward(torch.ones_like(result))
        self.result = result.detach()
        importlib.import_module("torch._dynamo")  # PyTorch imports these when they are first needed
        with torch.autograd.forward_ad.dual_level():
            torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1))

    def verify(self, **options):
        options |= {"params": self.params}
        seconds, report = finished(lambda: checks.verify(self.kernel, self.reference, *self.examples, **options))
        return {"verify": seconds, "report": repr(report), "in": [finding.case for finding in report.failures]}

    def gate(self, parts):
        """Each kernel is another function, so nothing can be known of it from the one before."""
        with checks.prepare(self.reference, *self.examples, params=self.params) as gate:
            gate(lambda *arrays: self.kernel(*arrays))
            with parts.watching():
                seconds, _ = finished(lambda: gate(lambda *arrays: self.kernel(*arrays)))
            found = {"gate": seconds, "of which": f"({parts})", "GiB kept": gate.kept}
            found["gate.check"] = own = warm_seconds(lambda: gate.check(self.result))
        peer = warm_seconds(lambda: torch.testing.assert_close(self.result, self.plain, atol=1, rtol=1e-2))
        return found | {"torch.testing.assert_close": peer, "ratio": own / peer}

    def assert_close(self):
        return warm_seconds(
            lambda: checks.assert_close(self.result, self.reference, *self.examples, params=self.params), 3
        )


def measure(work, name, against):
    """In a process of its own. It says when it is ready, and then waits for its turn."""
    subject = Subject(name, against, is_small=work == "crowd")
    torch.cuda.empty_cache()
    print(flush=True)
    input()
    if work == "crowd":
        return subject.verify(skip=["giant"])
    if hasattr(checks, "prepare"):
        from benchmarks.parts import Parts  # the folder of a release has no benchmarks

        cold = Parts()
        with cold.watching():
            found = subject.verify()
        found |= {"of that": f"({cold})"} | subject.gate(Parts())
    else:
        found = subject.verify()
    return found | ({"assert_close": subject.assert_close()} if name == "rms_norm" else {})


def ready_processes(folder, work, pairs):
    """This file, with the refops in `folder`, and with no variable that limits threads. They import side by side."""
    variables = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    options = {"env": variables | {"PYTHONPATH": str(folder)}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, __file__, work, "--measure", *pair], **options) for pair in pairs]
    for process in processes:
        process.stdout.readline()
    return processes


def figures_of(process):
    return json.loads(process.communicate(b"\n")[0].splitlines()[-1])


def crowded(folder, pair, count):
    first, *others = ready_processes(folder, "crowd", [pair] * (1 + count))
    alone = figures_of(first)["verify"]
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        each = [found["verify"] for found in pool.map(figures_of, others)]
    return {"alone": alone, f"one of {count}": statistics.median(each)}


def show(label, pair, found):
    figures = ", ".join(f"{what} {x:.3g}" if isinstance(x, float) else f"{what} {x}" for what, x in found.items() if x)
    print(f"{label}, {pair[0]}, {pair[1]} reference: {figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("work", choices=["runs", "crowd"])
    parser.add_argument("subjects", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--release", type=pathlib.Path)
    parser.add_argument("--at-once", type=int, default=os.cpu_count())
    parser.add_argument("--against", nargs="+", choices=["plain", "op"], default=["plain", "op"])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        print(json.dumps(measure(given.work, *given.measure)))
        return
    pairs = [(name, against) for against in given.against for name in given.subjects]
    folders = {"this": pathlib.Path(__file__).parents[1], **({"release": given.release} if given.release else {})}
    for label, folder in folders.items():
        if given.work == "runs":
            for pair, process in zip(pairs, ready_processes(folder, "runs", pairs), strict=True):
                show(label, pair, figures_of(process))
        else:
            for pair in pairs:
                show(label, pair, crowded(folder, pair, given.at_once))


if __name__ == "__main__":
    main()
