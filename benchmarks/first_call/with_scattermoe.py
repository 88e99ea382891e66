"""The experts of scattermoe (github.com/shawntan/scattermoe at 47b5e1502e5a10e82c8e5945d761b877849871e7)."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.first_call.inputs import DEVICE, placed, randn

EXPERTS = 8
TOP_K = 2


def routing(tokens, dtype=torch.bfloat16):
    gates, chosen = torch.randn(tokens, EXPERTS, device=DEVICE).softmax(-1).topk(TOP_K)
    return gates.to(dtype).requires_grad_(), chosen


class Experts(nn.Module):
    def __init__(self, inputs, outputs, bias):
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(EXPERTS, outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(EXPERTS, outputs)) if bias else None

    def forward(self, x, expert):
        return F.linear(x, self.weight[expert], None if self.bias is None else self.bias[expert])


class Mixture(nn.Module):
    def __init__(self, width, hidden, gated=False, bias=False):
        super().__init__()
        self.gated = gated
        self.experts = Experts(width, 2 * hidden if gated else hidden, bias)
        self.output_experts = Experts(hidden, width, bias)

    def activation(self, hidden):
        if not self.gated:
            return F.gelu(hidden)
        value, gate = hidden.chunk(2, -1)
        return value * F.silu(gate)

    def forward(self, x, gates, chosen):
        out = torch.zeros_like(x)
        for expert in range(EXPERTS):
            tokens, slots = torch.where(chosen == expert)
            y = self.output_experts(self.activation(self.experts(x[tokens], expert)), expert)
            out = out.index_add(0, tokens, y * gates[tokens, slots, None])
        return out


def scattermoe_mlp(verify):
    from scattermoe.mlp import MLP

    kernel = MLP(256, 512, EXPERTS, TOP_K, bias=True, activation=nn.GELU())
    return verify(placed(kernel), placed(Mixture(256, 512, bias=True)), randn(512, 256), *routing(512))


def scattermoe_glu_mlp(verify):
    from scattermoe.mlp import GLUMLP

    kernel = GLUMLP(512, 704, EXPERTS, TOP_K)
    return verify(placed(kernel), placed(Mixture(512, 704, gated=True)), randn(256, 512), *routing(256))


def scattermoe_parallel_linear(verify):
    from scattermoe import flatten_sort_count, parallel_linear

    def kernel(x, weight, chosen):
        return parallel_linear(x, weight, chosen.shape[1], *flatten_sort_count(chosen, num_experts=weight.shape[0]))

    def reference(x, weight, chosen):
        every_expert = torch.einsum("ti,eio->teo", x, weight)
        return every_expert[torch.arange(len(x), device=x.device)[:, None], chosen].flatten(0, 1)

    x, weight = randn(300, 256, dtype=torch.float16), randn(EXPERTS, 256, 384, std=0.02, dtype=torch.float16)
    return verify(kernel, reference, x, weight, routing(300)[1])
