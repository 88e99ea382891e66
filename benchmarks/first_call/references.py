"""Plain PyTorch references. Most compute in float32 and round once at the end."""

import torch
import torch.nn.functional as F
from torch import nn

IGNORED = -100  # the label of a token that has no loss


def _unit_rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _standardised(x, eps):
    return _unit_rms(x - x.mean(-1, keepdim=True), eps)


def rms_norm(x, weight, eps):
    return (_unit_rms(x.float(), eps) * weight.float()).to(x.dtype)


def rms_norm_with_bias(x, weight, bias, eps=1e-5):
    return (_unit_rms(x.float(), eps) * weight.float() + bias.float()).to(x.dtype)


def add_rms_norm(x, residual, weight, eps):
    total = x + residual
    return rms_norm(total, weight, eps), total


def gated_rms_norm(x, gate, weight, eps):
    return (_unit_rms(x.float(), eps) * weight.float() * F.silu(gate.float())).to(x.dtype)


def layer_norm(x, weight, bias, eps):
    return (_standardised(x.float(), eps) * weight.float() + bias.float()).to(x.dtype)


def group_norm(x, weight, bias, groups, eps):
    """On [batch, channels, length]."""
    y = _standardised(x.float().unflatten(1, (groups, -1)).flatten(2), eps).reshape(x.shape)
    return (y * weight.float()[:, None] + bias.float()[:, None]).to(x.dtype)


def l2norm(x, eps):
    return (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + eps)).to(x.dtype)


def dyt(x, alpha, gamma, beta):
    return (gamma.float() * torch.tanh(alpha.float() * x.float()) + beta.float()).to(x.dtype)


def swiglu(gate, up):
    return (F.silu(gate.float()) * up.float()).to(gate.dtype)


def geglu(gate, up):
    return (F.gelu(gate.float(), approximate="tanh") * up.float()).to(gate.dtype)


def softmax(x):
    return torch.softmax(x.float(), -1).to(x.dtype)


def sparsemax(x):
    """Each row less the threshold at which its positive part sums to one."""
    sums = x.float().sort(-1, descending=True).values.cumsum(-1)
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    threshold = ((sums - 1) / counts).max(-1, keepdim=True).values
    return torch.relu(x.float() - threshold).to(x.dtype)


def rope(q, k, cos, sin):
    """On [batch, heads, time, dim], with tables of [1, time, dim] whose second half repeats the first."""
    cos, sin = (table.float().chunk(2, -1)[0][:, None] for table in (cos, sin))

    def rotated(x):
        first, second = x.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    return rotated(q), rotated(k)


def _token_losses(logits, labels):
    ignored = labels == IGNORED
    chosen = logits.float().log_softmax(-1).gather(-1, labels.masked_fill(ignored, 0)[..., None])
    return -chosen[..., 0].masked_fill(ignored, 0)


def token_cross_entropy(logits, labels):
    return _token_losses(logits, labels).to(logits.dtype)


def cross_entropy(logits, labels):
    return (_token_losses(logits, labels).sum() / (labels != IGNORED).sum()).to(logits.dtype)


def linear_cross_entropy(x, weight, labels):
    return cross_entropy(x @ weight.T, labels)


def kl_div(log_p, targets):
    """The mean over the rows."""
    terms = torch.xlogy(targets.float(), targets.float()) - targets.float() * log_p.float()
    return terms.sum(-1).mean().to(log_p.dtype)


def gla(q, k, v, g):
    """Gated linear attention on [batch, time, heads, dim]. `g` is the logarithm of each key channel's decay."""
    dtype, (batch, time, heads, dim) = v.dtype, q.shape
    q, k, v, decay = q.float() * dim**-0.5, k.float(), v.float(), g.float().exp()
    state, outputs = q.new_zeros(batch, heads, dim, v.shape[-1]), []
    for t in range(time):
        state = decay[:, t, :, :, None] * state + k[:, t, :, :, None] * v[:, t, :, None, :]
        outputs.append((q[:, t, :, :, None] * state).sum(-2))
    return torch.stack(outputs, 1).to(dtype)


def attention(q, k, v, is_causal=False, slope=0.0):
    """On [batch, heads, time, dim]. A score loses `slope` for each step between its query and its key."""
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    distance = torch.arange(q.shape[-2], device=q.device)[:, None] - torch.arange(k.shape[-2], device=q.device)
    if slope:
        scores = scores - slope * distance.abs()
    if is_causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def attention_time_first(q, k, v):
    """On [batch, time, heads, dim]."""
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def adamw_(p, g, m, v, step, *, lr, beta1, beta2, eps, weight_decay):
    """Step number `step`, in place."""
    m.mul_(beta1).add_((1 - beta1) * g)
    v.mul_(beta2).add_((1 - beta2) * g * g)
    update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps)
    p.mul_(1 - lr * weight_decay).sub_(lr * update)


class RMSNorm(nn.Module):
    def __init__(self, width, eps=1e-6):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x):
        return rms_norm(x, self.weight, self.eps)


class SwiGLUMLP(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Conv2d(nn.Conv2d):
    """A convolution that keeps the image's size, as one product with the image's patches."""

    def forward(self, x):
        patches = F.unfold(x.float(), self.kernel_size, padding=self.padding)
        y = self.weight.float().flatten(1) @ patches + self.bias.float()[:, None]
        return y.unflatten(-1, x.shape[-2:]).to(x.dtype)
