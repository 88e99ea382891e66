"""A small model, and the ways to spread it over ranks. Each way takes the plain model, and leaves that as it is."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        nn.init.normal_(self.norm.weight, 1, 0.1)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def batch(number=0, dtype=torch.float32):
    return torch.randn(3, 8, WIDTH, generator=torch.Generator().manual_seed(number)).to(dtype)


@functools.cache
def mesh(data=1):
    """So many ranks along "data", and the rest along "tensor"."""
    return init_device_mesh("cpu", (data, dist.get_world_size() // data), mesh_dim_names=("data", "tensor"))


def ddp(plain, **options):
    return DistributedDataParallel(copy.deepcopy(plain), **options)


def _fully_sharded(model, **options):
    for part in (*model.blocks, model):
        fully_shard(part, **options)
    return model


def fsdp(plain, **options):
    return _fully_sharded(copy.deepcopy(plain), mesh=mesh()["tensor"], **options)


def tensor_parallel(plain, data=1):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(plain), mesh(data)["tensor"], plan)


def sequence_parallel(plain):
    plan = {
        "first": ColwiseParallel(output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    return parallelize_module(copy.deepcopy(plain), mesh()["tensor"], plan)


def data_and_tensor_parallel(plain):
    return _fully_sharded(tensor_parallel(plain, data=2), mesh=mesh(2)["data"])


# Megatron's layers, written by hand.


def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


class Enter(torch.autograd.Function):
    """Megatron's f."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return summed(gradient)


class Leave(torch.autograd.Function):
    """Megatron's g."""

    @staticmethod
    def forward(context, x):
        return summed(x)

    @staticmethod
    def backward(context, gradient):
        return gradient


class EnterWithoutSum(Enter):
    @staticmethod
    def backward(context, gradient):
        return gradient


class LeaveWithTwoSums(Leave):
    @staticmethod
    def backward(context, gradient):
        return summed(gradient)


def _shard(x, axis, rank):
    return nn.Parameter(x.detach().chunk(dist.get_world_size(), axis)[rank].clone())


class Columns(nn.Module):
    def __init__(self, plain, fault):
        super().__init__()
        rank = 0 if fault == "wrong shard" else dist.get_rank()
        self.weight, self.bias = _shard(plain.weight, 0, rank), _shard(plain.bias, 0, rank)
        self.fault = fault

    def forward(self, x):
        enter = EnterWithoutSum if self.fault == "no backward sum" else Enter
        return nn.functional.linear(enter.apply(x), self.weight, self.bias)


class Rows(nn.Module):
    def __init__(self, plain, fault):
        super().__init__()
        self.weight, self.bias, self.fault = _shard(plain.weight, 1, dist.get_rank()), plain.bias, fault

    def forward(self, x):
        share = nn.functional.linear(x, self.weight)
        if self.fault == "no sum":
            return share + self.bias
        if self.fault == "bias on each rank":
            return Leave.apply(share + self.bias)
        return (LeaveWithTwoSums if self.fault == "two backward sums" else Leave).apply(share) + self.bias


def megatron(plain, fault=None):
    """A fault is planted in the last block."""
    model = copy.deepcopy(plain)
    for block, own in zip(model.blocks, (None, fault), strict=True):
        block.up, block.down = Columns(block.up, own), Rows(block.down, own)
    return model
