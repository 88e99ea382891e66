"""assert_close on a large GPU tensor, beside a float64 PyTorch reference with torch.testing.assert_close.

python -m benchmarks.large_result
"""

import jax
import torch

import checks
import refops
from benchmarks.timing import seconds


def main():
    for size in (2**28, 10 * 2**28):
        x = torch.randn(size, device="cuda")
        for name in ("tanh", "exp"):
            y = getattr(x, name)()
            ours = lambda: checks.assert_close(y, refops.OPS[name], x)  # noqa: B023
            peer = lambda: torch.testing.assert_close(y, getattr(x.double(), name)().float())  # noqa: B023
            first, warm = seconds(ours), seconds(ours, 9)
            memory = jax.devices()[0].memory_stats()["peak_bytes_in_use"] / 2**20
            line = f"{name} of {size:,}: refops {1e3 * warm:.1f} ms ({first:.1f} s at first, {memory:.0f} MiB)"
            try:
                print(f"{line}, PyTorch {1e3 * seconds(peer, 5):.1f} ms", flush=True)
            except RuntimeError:
                print(f"{line}, PyTorch ran out of memory", flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
