"""float32 sweeps on a GPU: time beside a bare fused loop, the table of docs/accuracy.md, and `digits` beside them.

python -m benchmarks.sweep_gpu [time|accuracy|search] [OP ...]
"""

import functools
import statistics
import sys

import jax
import jax.numpy as jnp
import numpy as np

import checks
import refops
from benchmarks.timing import seconds
from checks.frameworks.registry import table
from checks.sweeps.driver import arity_of
from checks.truth.reference import JaxReference
from refops.toolkit import TEXTBOOK, declaration_of

CHUNK = 2**28
USUAL = "exp expm1 log log1p sqrt sin tanh sigmoid softplus silu gelu erf"
SEARCHED = "exp exp2 expm1 log log2 log1p sin tan tanh asin asinh erf erfc erfinv lgamma"


def bare_loop(op):
    """The floor: values only, the subject fused with its float64 formula, one maximum as the result."""

    @jax.jit
    def chunk(start):
        x = jax.lax.bitcast_convert_type(start + jax.lax.iota("uint32", CHUNK), "float32")
        return jnp.nanmax(jnp.abs(op(x) - op(x.astype(float))))

    def run():
        with jax.enable_x64(True), TEXTBOOK(True):
            return max(map(float, [chunk(jnp.uint32(start)) for start in range(0, 2**32, CHUNK)]))

    return run


def time_sweeps(names):
    unary = names or [name for name, op in refops.OPS.items() if arity_of(JaxReference(op)) == 1]
    cold, warm, ratios = {}, {}, {}
    for name in unary:
        op, found = refops.OPS[name], []
        run = lambda: found.append(checks.sweep(op, op, device="gpu"))  # noqa: B023
        cold[name], warm[name] = seconds(run), seconds(run)
        line = (
            f"{name:<12} cold {cold[name]:5.2f} s   warm {warm[name]:5.2f} s   value {found[0].value.max_ulp:8.3g} ULP"
        )
        if name in ("exp", "tanh", "gelu"):
            (floor := bare_loop(op))()
            ratios[name] = warm[name] / seconds(floor)
            line += f"   {ratios[name]:.1f} times the bare loop"
        print(line, *found[0].failures, flush=True)
    slowest = max(warm, key=warm.get)
    print(f"{len(unary)} ops in one process: {sum(cold.values()):.0f} s with compiling")
    print(f"at most {jax.devices()[0].memory_stats()['peak_bytes_in_use'] / 2**30:.1f} GiB on the GPU")
    print(f"after compiling: median {statistics.median(warm.values()):.2f} s, worst {warm[slowest]:.2f} s ({slowest})")


def accuracy_table(names):
    def cell(errors):
        wrong = errors.wrong_nan + errors.wrong_inf
        return f"{errors.max_ulp:.3g}".replace("e+0", "e").replace("e+", "e") + "*" * bool(wrong)

    print("| op | refops value | JAX value | PyTorch value | refops gradient | JAX gradient | PyTorch gradient |")
    print("|---|" + "--:|" * 6)
    for name in names or USUAL.split():
        op = refops.OPS[name]
        kernels = [
            ("jax", op),
            *((f, functools.partial(table(f)[name], **declaration_of(op).defaults)) for f in ("jax", "torch")),
        ]
        sweeps = [checks.sweep(kernel, op, framework=framework, device="gpu") for framework, kernel in kernels]
        if stopped := [sweep.report for sweep in sweeps if sweep.grad is None]:
            sys.exit(str(stopped[0]))
        print(
            f"| {name} | {' | '.join([*(cell(s.value) for s in sweeps), *(cell(s.grad) for s in sweeps)])} |",
            flush=True,
        )


def searches(names):
    """How near `digits` comes to the worst error there is, for JAX's and PyTorch's function of each name."""
    shares = []
    for name in names or SEARCHED.split():
        for framework in ("jax", "torch"):
            op, kernel = refops.OPS[name], table(framework)[name]
            worst = checks.sweep(kernel, op, framework=framework, device="gpu", order=0).value.max_ulp
            found = checks.digits(
                kernel, np.ones(1, "float32"), reference=op, framework=framework, device="gpu", order=0
            )
            shares.append(found.ulp / worst)
            print(
                f"{framework} {name}: sweep {worst:.3g} ULP, search {found.ulp:.3g} (largest {found.largest_ulp:.3g})",
                flush=True,
            )
    print(f"Within a factor of 2: {sum(0.5 <= share <= 2 for share in shares)} of {len(shares)}")


if __name__ == "__main__":
    modes = {"time": time_sweeps, "accuracy": accuracy_table, "search": searches}
    modes[sys.argv[1] if sys.argv[1:] else "time"](sys.argv[2:])
