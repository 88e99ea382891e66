"""What `verify`, a gate and `assert_close` take at training size on a GPU, in bfloat16.

python -m benchmarks.in_the_loop [--release FOLDER] [--side-by-side N] [--ops | --plain] [SUBJECT ...]

Each figure comes from a fresh process. It leaves out imports, and the first call of the kernel. The references are
plain PyTorch functions, and refops' ops. FOLDER holds another release of refops, whose figures are put beside these.
With --side-by-side, a small `verify` is timed alone and as one of N at once.
Without a GPU, the sizes are small.
"""

import argparse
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
        seconds, report = finished(
            lambda: checks.verify(self.kernel, self.reference, *self.examples, params=self.params, **options)
        )
        return {
            "verify": seconds,
            "report": repr(report),
            "findings": [f"{r.case}: {r.message}" for r in report.failures],
        }

    def assert_close(self):
        call = lambda: checks.assert_close(self.result, self.reference, *self.examples, params=self.params)  # noqa: E731
        return {"assert_close": warm_seconds(call, 3)}

    def gate(self):
        """Each kernel is another function, so nothing can be known of it from the one before."""
        gate = checks.prepare(self.reference, *self.examples, params=self.params)
        found = {"gate.check": warm_seconds(lambda: gate.check(self.result))}
        found["torch"] = warm_seconds(lambda: torch.testing.assert_close(self.result, self.plain, atol=1, rtol=1e-2))
        found["gate(kernel)"] = warm_seconds(lambda: gate(lambda *arrays: self.kernel(*arrays)), 2)
        return found | {"GiB kept": gate.kept}


def measure(name, against, work):
    """In a process of its own."""
    if work == "small":
        return Subject(name, against, is_small=True).verify(skip=["giant"])
    subject = Subject(name, against)
    return subject.verify() | subject.assert_close() | (subject.gate() if hasattr(checks, "prepare") else {})


def start(folder, *arguments):
    """This file, with the refops in `folder`, and with no variable that limits threads."""
    variables = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, __file__, "--measure", *arguments]
    return subprocess.Popen(command, env=variables | {"PYTHONPATH": str(folder)}, stdout=subprocess.PIPE, text=True)


def figures_of(process):
    return json.loads(process.communicate()[0].splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("subjects", nargs="*", default=list(SUBJECTS))
    parser.add_argument("--release", type=pathlib.Path)
    parser.add_argument("--side-by-side", type=int)
    parser.add_argument("--ops", dest="against", action="store_const", const=["op"], default=["plain", "op"])
    parser.add_argument("--plain", dest="against", action="store_const", const=["plain"])
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        print(json.dumps(measure(*given.measure)))
        return
    folders = {"this": pathlib.Path(__file__).parents[1], **({"release": given.release} if given.release else {})}
    for name in given.subjects:
        for against in given.against:
            for label, folder in folders.items():
                if given.side_by_side:
                    alone = figures_of(start(folder, name, against, "small"))["verify"]
                    runs = [start(folder, name, against, "small") for _ in range(given.side_by_side)]
                    found = {
                        "alone": alone,
                        "side by side": statistics.median(figures_of(own)["verify"] for own in runs),
                    }
                else:
                    found = figures_of(start(folder, name, against, "all"))
                shown = ", ".join(
                    f"{what} {x:.3g}" if isinstance(x, float) else f"{x}" for what, x in found.items() if x
                )
                print(f"{name}, {against} reference, {label}: {shown}", flush=True)


if __name__ == "__main__":
    main()
