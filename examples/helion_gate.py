"""Helion's tuner with a gate as its accuracy check, so that no tolerance has to be chosen. It needs a GPU.

python examples/helion_gate.py

With PyTorch 2.11, install helion==1.4.0, since later releases need a newer PyTorch.
"""

import helion
import helion.language as hl
import torch

import checks


def reference(x, weight):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    y = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        wide = x[rows, :].to(torch.float32)
        scale = torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-6)
        y[rows, :] = (wide * scale * weight[:].to(torch.float32)).to(x.dtype)
    return y


def main():
    x, weight = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in [(1024, 1000), (1000,)])
    gate = checks.prepare(reference, x, weight)
    kernel = helion.kernel(
        rms_norm,
        autotune_effort="quick",
        autotune_budget_seconds=20,
        autotune_baseline_accuracy_check_fn=lambda actual, expected: gate.check(actual),
    )
    print(kernel.autotune((x, weight)))  # on the gate's own examples, since the check gets no inputs
    y = kernel(x, weight)
    gate.check(y)

    wrong = (1.005 * y.float()).to(y.dtype)
    torch.testing.assert_close(wrong, y, rtol=1e-2, atol=1e-2)  # Helion's own check would let it through
    try:
        gate.check(wrong)
    except AssertionError as error:
        print(f"A result that is 0.5% too large is rejected:\n{error}")
    else:
        raise SystemExit("The gate has passed a wrong result.")


if __name__ == "__main__":
    main()
