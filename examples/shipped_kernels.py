"""Four kernels from libraries, each held to plain PyTorch under the contract that it needs.

python -m examples.shipped_kernels    # needs a GPU, liger-kernel and fla-core
"""

import torch
import torch.nn.functional as F

import checks

DEVICE = "cuda"
ADAMW = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
STEP = 10.0  # the number of the optimiser's step


def _randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)


def verify_rms_norm():
    """To save memory, Liger's backward pass stores the input's gradient in the cotangent."""
    from liger_kernel.transformers.functional import liger_rms_norm

    def reference(x, weight, eps):
        return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)

    return checks.verify(liger_rms_norm, reference, _randn(4, 64, 256), _randn(256), 1e-6, writes=["cotangent"])


def verify_cross_entropy():
    """Liger's forward pass already computes the gradient, and stores it in the logits."""
    from liger_kernel.transformers.functional import liger_cross_entropy

    def reference(logits, labels):
        return F.cross_entropy(logits.float(), labels).to(logits.dtype)

    logits, labels = _randn(64, 1000), torch.randint(1000, (64,), device=DEVICE)
    return checks.verify(liger_cross_entropy, reference, logits, labels, writes=["logits"])


def verify_gla():
    """The gate is the logarithm of a decay, so never positive. Each shape is compiled anew, so few are tried."""
    from fla.ops.gla import chunk_gla

    def reference(q, k, v, g):
        state, outputs = 0.0, []
        for query, key, value, gate in zip(*(x.float().unbind(1) for x in (q, k, v, g)), strict=True):
            state = gate.exp()[..., None] * state + key[..., None] * value[..., None, :]
            outputs.append((query[..., None] * state).sum(-2))
        return (torch.stack(outputs, 1) * q.shape[-1] ** -0.5).to(v.dtype)

    q, k, v, gate = (_randn(2, 64, 4, 32) for _ in range(4))
    g = (F.logsigmoid(gate.detach()) / 16).requires_grad_()
    return checks.verify(
        lambda q, k, v, g: chunk_gla(q, k, v, g)[0],
        reference,
        checks.arg(q, "B T H K"),
        checks.arg(k, "B T H K"),
        checks.arg(v, "B T H V"),
        checks.arg(g, "B T H K", high=0),
        sizes={"T": range(16, 257), "K": (32, 64, 128), "V": (32, 64, 128)},
        effort="quick",
    )


def verify_adamw():
    """With and without weight decay. What the reference updates in place is compared, and needs no `writes`."""

    def kernel(p, g, m, v, weight_decay, **settings):
        step = torch.tensor(STEP, device=p.device)
        torch._fused_adamw_(
            [p], [g], [m], [v], [], [step], weight_decay=weight_decay, amsgrad=False, maximize=False, **settings
        )

    def reference(p, g, m, v, weight_decay, *, lr, beta1, beta2, eps):
        m.lerp_(g, 1 - beta1)
        v.lerp_(g * g, 1 - beta2)
        update = m / (1 - beta1**STEP) / ((v / (1 - beta2**STEP)).sqrt() + eps)
        p.sub_(lr * (update + weight_decay * p))

    p, g, m, v = (torch.randn(64, 256, device=DEVICE) for _ in range(4))
    squares = checks.arg(v.square(), low=0)
    return checks.verify(kernel, reference, p, g, m, squares, checks.one_of(0.0, 0.1), kwargs=ADAMW)


if __name__ == "__main__":
    for verify in (verify_rms_norm, verify_cross_entropy, verify_gla, verify_adamw):
        print(verify())
