"""Single calls in a fresh process, imports left out: verify, and assert_gradients beside gradcheck.

python -m benchmarks.one_call [FOLDER]

FOLDER holds another release of refops, which is timed too. The time in which JAX compiles is given apart, but
for the laws', which another thread compiles. In `verify`, all of that is for the kernel. A run is also split into its
stages, of which `kernel` includes that.
"""

import concurrent.futures
import contextlib
import multiprocessing
import resource
import sys
import threading

import jax
import numpy as np

from benchmarks.parts import Parts
from benchmarks.timing import seconds

COMPILING = ("jaxpr_to_mlir_module_duration", "backend_compile_duration")


def layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdims=True)
    return centred * ((centred * centred).mean(-1, keepdims=True) + 1e-5) ** -0.5 * w + b


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v


def sines(arrays):
    return sum(x.sin().sum() for x in arrays)


def measure(name, framework, rows, release):
    sys.path[:0] = release
    import checks
    import refops

    compiling = []

    def note(event, duration, **details):
        if event.endswith(COMPILING) and threading.current_thread() is threading.main_thread():
            compiling.append(duration)

    jax.monitoring.register_event_duration_secs_listener(note)
    arrays = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in ((rows, 256), 256, 256)]
    if framework == "torch":
        import torch
        import torch._dynamo  # PyTorch would import it during the call

        with torch.autograd.forward_ad.dual_level():  # and the rules of its forward mode
            torch.autograd.forward_ad.make_dual(torch.ones(1), torch.ones(1))
        arrays = list(map(torch.from_numpy, arrays))
    calls = {
        "verify relu": lambda: checks.assert_matches(jax.nn.relu, refops.relu),
        "verify layer_norm": lambda: checks.assert_matches(layer_norm, refops.layer_norm, framework=framework),
        "verify attention": lambda: checks.assert_matches(attention, refops.attention),
        "assert_gradients": lambda: checks.assert_gradients(layer_norm, *arrays),
        "each row an array": lambda: checks.assert_gradients(sines, list(arrays[0])),
        "gradcheck": lambda: torch.autograd.gradcheck(layer_norm, [x.double().requires_grad_() for x in arrays]),
    }
    parts = Parts()
    with parts.watching() if name.startswith("verify") and not release else contextlib.nullcontext():
        time = seconds(calls[name])
    return time, sum(compiling), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, str(parts)


def main():
    work = [
        ("verify relu", "jax", 0),
        ("verify layer_norm", "jax", 0),
        ("verify layer_norm", "torch", 0),
        ("verify attention", "jax", 0),
    ]
    work += [("assert_gradients", framework, rows) for framework in ("jax", "torch") for rows in (64, 640)]
    work += [("each row an array", "torch", rows) for rows in (100, 1000)]
    work += [("gradcheck", "torch", 16)]  # at 64 rows its Jacobians take 16 times the memory
    for name, framework, rows in work:
        for release in [[], sys.argv[1:]] if sys.argv[1:] and name != "gradcheck" else [[]]:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                time, compiling, memory, parts = pool.submit(measure, name, framework, rows, release).result()
            what = f"{name:<18} {framework:<6} {'release' if release else f'{rows} x 256' if rows else '':<10}"
            times = f"{time - compiling:5.1f} s and {compiling:.1f} s of compiling"
            print(f"{what} {times}  {memory:.2f} GiB  {parts}", flush=True)


if __name__ == "__main__":
    main()
