"""Errors of a few roundings in bfloat16. The twins load as float32, compute, and round once."""

import math

import torch

import refops
from corpus._parts import blocks, centred, grouped, manual
from corpus.entry import planted


def _off(x, fault, *, value=1.0, gradient=1.0):
    """x in float32. With `fault`, its value and the gradient that passes through it each take a factor."""
    return manual(lambda x: (x * value, lambda g: g * gradient), x.float()) if fault else x.float()


def _unit(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _losses(logits, labels):
    kept = labels != -100
    log_p = torch.where(kept[:, None], logits, 0).log_softmax(-1)
    return torch.where(kept, -log_p.gather(-1, (labels * kept).long()[:, None])[:, 0], 0)


def _attention(q, k, v, scale=1.0):
    return (q @ grouped(k, q).mT * (scale / math.sqrt(q.shape[-1]))).softmax(-1) @ grouped(v, q)


@planted(refops.rms_norm, "The value is 1% too large.", dtype="bfloat16")
def rms_norm_value_off(x, weight, *, fault):
    return _off(_unit(x.float(), 1e-6) * weight.float(), fault, value=1.01).to(x.dtype)


@planted(refops.layer_norm, "The gradient of the input is 1% too large.", dtype="bfloat16")
def layer_norm_input_gradient_off(x, weight, bias, *, fault):
    return (_unit(centred(_off(x, fault, gradient=1.01)), 1e-5) * weight.float() + bias.float()).to(x.dtype)


@planted(refops.softmax, "The gradient is 1% too small.", dtype="bfloat16")
def softmax_gradient_off(x, *, fault):
    return _off(x, fault, gradient=0.99).softmax(-1).to(x.dtype)


@planted(refops.gelu, "The value is 1% too small.", dtype="bfloat16")
def gelu_value_off(x, *, fault):
    z = x.float()
    return _off(0.5 * z * torch.erfc(-z * math.sqrt(0.5)), fault, value=0.99).to(x.dtype)


@planted(refops.swiglu, "The gradient of the gate is 1% too large.", dtype="bfloat16")
def swiglu_gate_gradient_off(gate, up, *, fault):
    z = _off(gate, fault, gradient=1.01)
    return (z * z.sigmoid() * up.float()).to(gate.dtype)


@planted(refops.cross_entropy, "Each row's loss is 1% too large.", dtype="bfloat16")
def cross_entropy_value_off(logits, labels, *, fault):
    return _off(_losses(logits.float(), labels), fault, value=1.01).to(logits.dtype)


@planted(
    refops.cross_entropy, "The gradient of the mean is 1% too small.", dtype="bfloat16", params={"reduction": "mean"}
)
def cross_entropy_mean_gradient_off(logits, labels, *, fault):
    losses = _losses(_off(logits, fault, gradient=0.99), labels)
    return (losses.sum() / (labels != -100).sum().clamp(min=1)).to(logits.dtype)


@planted(refops.matmul, "The gradient of the right operand is 1% too large.", dtype="bfloat16")
def matmul_right_gradient_off(a, b, *, fault):
    return (a.float() @ _off(b, fault, gradient=1.01)).to(a.dtype)


@planted(refops.attention, "The value is 1% too large.", dtype="bfloat16")
def attention_value_off(q, k, v, *, fault):
    return _off(_attention(q.float(), k.float(), v.float()), fault, value=1.01).to(q.dtype)


@planted(refops.attention, "The gradient of the queries is 1% too small.", dtype="bfloat16")
def attention_query_gradient_off(q, k, v, *, fault):
    return _attention(_off(q, fault, gradient=0.99), k.float(), v.float()).to(q.dtype)


@planted(refops.attention, "The softmax scale is 2% too large.", dtype="bfloat16")
def attention_scale_off(q, k, v, *, fault):
    return _attention(q.float(), k.float(), v.float(), 1.02 if fault else 1.0).to(q.dtype)


@planted(refops.geglu, "The derivative of x³ is taken as 2x².", dtype="bfloat16", params={"approximate": True})
def geglu_slope_two_for_three(gate, up, *, fault):
    def forward(gate, up):
        z, root = gate.float(), math.sqrt(8 / math.pi)
        near = z.clamp(-20, 20)  # the gate is saturated beyond, and the cube cannot overflow
        u = root * (near + 0.044715 * near**3)
        cdf = u.sigmoid()  # (1 + tanh(u / 2)) / 2, without its cancellation

        def pullback(g):
            du = root * (1 + (2 if fault else 3) * 0.044715 * near**2)
            return g.float() * up.float() * cdf * (1 + near * (-u).sigmoid() * du), g.float() * (z * cdf)

        return (z * cdf * up.float()).to(gate.dtype), pullback

    return manual(forward, gate, up)


@planted(refops.rms_norm, "Chunks of rows add their weight gradients into a bfloat16 buffer.", dtype="bfloat16")
def rms_norm_narrow_weight_gradient(x, weight, *, fault):
    def forward(unit, weight):
        def pullback(g):
            terms = (g * unit).flatten(0, -2)
            total = weight.new_zeros(weight.shape, dtype=weight.dtype if fault else torch.float32)
            for rows in blocks(len(terms), max(16, -(-len(terms) // 512))):
                total += terms[rows].sum(0)
            return g * weight.float(), total

        return unit * weight.float(), pullback

    return manual(forward, _unit(x.float(), 1e-6), weight).to(x.dtype)


@planted(refops.matmul, "The inner axis is split 32 ways, and the parts are added in bfloat16.", dtype="bfloat16")
def matmul_narrow_split_sum(a, b, *, fault):
    total = 0
    for left, right in zip(a.float().chunk(32, -1), b.float().chunk(32, -2), strict=True):
        total = total + (left @ right).to(a.dtype if fault else torch.float32)
    return total.to(a.dtype)


@planted(refops.rms_norm, "The middle row is 5% too large.", dtype="bfloat16")
def rms_norm_one_row_off(x, weight, *, fault):
    y = (_unit(x.float(), 1e-6) * weight.float()).flatten(0, -2)
    middle = torch.arange(len(y), device=x.device)[:, None] == len(y) // 2
    return _off(y, fault, value=torch.where(middle, 1.05, 1.0)).reshape(x.shape).to(x.dtype)
