"""What the oracle's estimate of its own error costs on ordinary calls, against a commit whose oracle has none.

    python benchmarks/oracle_cost.py [--against COMMIT] [WORD ...]

Each tree runs in a process of its own, and they take turns. Times are CPU seconds, so other load matters little.
A screen runs in NumPy until that has cost as much as compiling it would, so a call has three times: the first, the
second, and the one that it settles at. With words, only the calls whose names have one of them are run.
"""

import argparse
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).parents[1]
SETTLING, ROUNDS = 1.5, 7  # seconds of calls before the last time is taken, and how often it is


def calls():
    import jax
    import jax.numpy as jnp
    import numpy as np
    import torch
    import torch.nn.functional as F

    import refops

    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype("float32")

    def tensor(*shape):
        return torch.from_numpy(normal(*shape))

    def attention(q, k, v):
        return jax.nn.softmax(q @ k.mT / 8) @ v

    def loss(layers, x):
        for w, b in layers:
            x = x + jax.nn.gelu(jax.nn.standardize(x @ w + b, 0, algorithm="stable"))
        return (x**2).mean()

    def recurrence(w, xs):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]

    def gradient(module):
        return lambda x: torch.autograd.grad(module(x).sin().mean(), list(module.parameters()))

    torch.manual_seed(0)
    encoder = torch.nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True)
    layers = [(normal(256, 256) / 16, normal(256)) for _ in range(4)]
    return {
        "op: tanh, 1 number": (refops.tanh, 0.5),
        "op: tanh, 1M": (refops.tanh, normal(2**20)),
        "op: softmax, 8 x 16": (refops.softmax, normal(8, 16)),
        "op: softmax, 1M": (refops.softmax, normal(1024, 1024)),
        "op: layer_norm, 1M": (refops.layer_norm, normal(1024, 1024)),
        "op: matmul, 512": (refops.matmul, normal(512, 512), normal(512, 512)),
        "op: attention, 4 x 256": (refops.attention, *(normal(1, 4, 256, 64) for _ in "qkv")),
        "JAX: gradient of refops.tanh, 1 number": (jax.grad(refops.tanh), 0.5),
        "JAX: x sin x + exp x, 1 number": (lambda x: x * jnp.sin(x) + jnp.exp(x), 0.5),
        "JAX: x sin x + exp x, 1000": (lambda x: x * jnp.sin(x) + jnp.exp(x), normal(1000)),
        "JAX: x sin x + exp x, 1M": (lambda x: x * jnp.sin(x) + jnp.exp(x), normal(2**20)),
        "JAX: x sin x + exp x, 1M, jitted": (jax.jit(lambda x: x * jnp.sin(x) + jnp.exp(x)), normal(2**20)),
        "JAX: x @ w + b, 8 x 16": (lambda x, w, b: x @ w + b, normal(8, 16), normal(16, 16), normal(16)),
        "JAX: x @ w + b, 1024": (lambda x, w, b: x @ w + b, normal(1024, 1024), normal(1024, 1024), normal(1024)),
        "JAX: sum(x - mean x), 4M": (lambda x: (x - x.mean()).sum(), normal(2**22)),
        "JAX: attention, 8 x 512": (attention, *(normal(8, 512, 64) for _ in "qkv")),
        "JAX: solve, 500": (jnp.linalg.solve, normal(500, 500), normal(500)),
        "JAX: scan of 1000 turns": (jax.jit(recurrence), normal(64, 64) / 8, normal(1000, 8, 64)),
        "JAX: gradient of 4 layers": (jax.grad(loss), layers, normal(256, 256)),
        "JAX: gradient of 4 layers, jitted": (jax.jit(jax.grad(loss)), layers, normal(256, 256)),
        "JAX: x + random normal, 1M": (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), normal(2**20)),
        "JAX: Python's if, 1 number": (lambda x: jnp.sin(x) * x if x > 0 else x, 0.5),
        "PyTorch: x sin x + exp x, 1000": (lambda x: x * x.sin() + x.exp(), tensor(1000)),
        "PyTorch: x sin x + exp x, 1M": (lambda x: x * x.sin() + x.exp(), tensor(2**20)),
        "PyTorch: linear, 8 x 16": (F.linear, tensor(8, 16), tensor(16, 16), tensor(16)),
        "PyTorch: linear, 1024": (F.linear, tensor(1024, 1024), tensor(1024, 1024), tensor(1024)),
        "PyTorch: sum(x - mean x), 4M": (lambda x: (x - x.mean()).sum(), tensor(2**22)),
        "PyTorch: layer_norm, 1M": (lambda x: F.layer_norm(x, (1024,)), tensor(1024, 1024)),
        "PyTorch: attention, 8 x 512": (F.scaled_dot_product_attention, *(tensor(8, 512, 64) for _ in "qkv")),
        "PyTorch: encoder layer, 2 x 4": (encoder, tensor(2, 4, 128)),
        "PyTorch: encoder layer, 8 x 128": (encoder, tensor(8, 128, 128)),
        "PyTorch: its gradient, 8 x 128": (gradient(encoder), tensor(8, 128, 128)),
    }


def serve():
    """Reads the name of a call and some seconds, repeats the call for so long, and prints its mean time."""
    import torch

    import refops

    table = calls()
    refops.oracle(lambda x: x * 3 + 1)(0.5), refops.oracle(torch.cos)(torch.ones(1))  # imports are not counted
    print("\t".join(table), flush=True)
    for line in sys.stdin:
        name, seconds = line.split("\t")
        (function, *arguments), start, count = table[name], time.process_time(), 0
        while not count or time.process_time() - start < float(seconds):
            refops.oracle(function)(*arguments)
            count += 1
        print((time.process_time() - start) / count, flush=True)


def worker(tree):
    environment = os.environ | {"PYTHONPATH": str(tree), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--serve"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def timed(process, name, seconds):
    print(name, seconds, sep="\t", file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main(commit, words):
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit, "refops", "checks"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        with worker(old) as before, worker(ROOT) as now:
            names, _ = (one.stdout.readline().strip().split("\t") for one in (before, now))
            print(
                f"{'':42}{'first call':>22}{'second':>22}{'settled':>22}\n{'':42}" + f"{'before, ms   ratio':>22}" * 3
            )
            ratios = []
            for name in [name for name in names if not words or any(word in name for word in words)]:
                first, second = ([timed(one, name, 0) for one in (before, now)] for _ in range(2))
                timed(now, name, SETTLING)
                rounds = [[timed(one, name, 0.02) for one in (before, now)] for _ in range(ROUNDS)]
                pairs = first, second, list(map(min, zip(*rounds, strict=True)))
                ratios.append([new / old for old, new in pairs])
                print(f"{name:42}" + "".join(f"{old * 1e3:14.2f}{new / old:8.2f}" for old, new in pairs), flush=True)
            for title, summary in (("median", statistics.median), ("worst", max)):
                print(f"{title:42}" + "".join(f"{summary(column):22.2f}" for column in zip(*ratios, strict=True)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--against", default="677d397")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    serve() if options.serve else main(options.against, options.words)
