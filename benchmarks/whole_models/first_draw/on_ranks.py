"""A small transformer on 2 or 4 gloo ranks, sound or with one planted fault, beside the same model whole.

Every rank calls a case's function. As is usual in data parallelism, where each rank has a batch or a loss of its own,
the gradient that is meant is the mean of the ranks' gradients. "float64" works too, to confirm a case.
"""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce as differentiable_all_reduce
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from benchmarks.whole_models.scoring import Case

VOCAB, WIDTH, HEAD, HIDDEN, BATCH, TIME = 96, 64, 8, 160, 8, 12
IGNORED = -100


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused = fused
        if fused:
            self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(x).chunk(3, -1) if self.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in parts)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = nn.LayerNorm(WIDTH), Attention(fused), nn.LayerNorm(WIDTH), Mlp()

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(Block(fused) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def whole(dtype, fused=False):
    """The same weights on every call and every rank."""
    model, generator = Transformer(fused), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 2:
            parameter.data = noise if name == "embed.weight" else noise / parameter.shape[1] ** 0.5
        else:
            parameter.data = 0.1 * noise + name.endswith("weight")
    return model.to(getattr(torch, dtype))


def batch(ragged=False):
    """Tokens and their labels. In a ragged batch the later rows have fewer labels."""
    tokens = torch.randint(VOCAB, (BATCH, TIME + 1), generator=torch.Generator().manual_seed(1))
    ids, labels = tokens[:, :-1].clone(), tokens[:, 1:].clone()
    if ragged:
        labels[torch.arange(TIME) >= TIME - torch.arange(BATCH)[:, None]] = IGNORED
    return ids, labels


def mine(x, dim=0):
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def summed(x, group=None):
    x = x.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def gathered(x):
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts, 1)


def loss_of(model, ids, labels, reduction="mean"):
    logits = model(ids).flatten(0, 1)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED, reduction=reduction)


def plain_step(model):
    def step(ids, labels):
        model.zero_grad()
        loss = loss_of(model, ids, labels)
        loss.backward()
        return loss.detach()

    return step


def region(there, back):
    """One of Megatron's pairs: a collective forward and its conjugate backward."""

    class Region(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return there(x)

        @staticmethod
        def backward(ctx, grad):
            return back(grad)

    return Region.apply


copy_to_ranks = region(torch.clone, summed)
reduce_from_ranks = region(summed, torch.clone)
split_time = region(lambda x: mine(x, 1), gathered)
join_time = region(gathered, lambda grad: mine(grad, 1))
all_gather_time = region(gathered, lambda grad: mine(summed(grad), 1))
reduce_scatter_time = region(lambda x: mine(summed(x), 1), gathered)


class ColumnLinear(nn.Module):
    def __init__(self, linear, enter=copy_to_ranks, sections=1):
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.cat([mine(section) for section in p.detach().chunk(sections)]))
            for p in (linear.weight, linear.bias)
        )
        self.enter = enter

    def forward(self, x):
        return F.linear(self.enter(x), self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, linear, leave=reduce_from_ranks, sum_bias_grad=False):
        super().__init__()
        self.weight, self.bias = nn.Parameter(mine(linear.weight.detach(), 1)), linear.bias
        self.leave, self.sum_bias_grad = leave, sum_bias_grad

    def forward(self, x):
        return self.leave(F.linear(x, self.weight)) + (copy_to_ranks(self.bias) if self.sum_bias_grad else self.bias)


class EarlyBiasRowLinear(RowLinear):
    def forward(self, x):
        return self.leave(F.linear(x, self.weight, self.bias))


class SequenceNorm(nn.Module):
    def __init__(self, norm, sum_weight_grad=True):
        super().__init__()
        self.weight, self.bias, self.sum_weight_grad = norm.weight, norm.bias, sum_weight_grad

    def forward(self, x):
        weight = copy_to_ranks(self.weight) if self.sum_weight_grad else self.weight
        return F.layer_norm(x, (WIDTH,), weight, copy_to_ranks(self.bias))


def megatron(dtype, at=None, layer=None, fused=False, sequence=False, loss=False):
    """Hand-written tensor parallelism. The module at the path `at` is made by `layer` instead of the right class."""
    model, reference = whole(dtype, fused), whole(dtype, fused)
    column = partial(ColumnLinear, enter=all_gather_time) if sequence else ColumnLinear
    row = partial(RowLinear, leave=reduce_scatter_time, sum_bias_grad=True) if sequence else RowLinear
    plan = dict.fromkeys(("q", "k", "v", "up"), column) | {"qkv": partial(column, sections=3), "out": row, "down": row}
    if sequence:
        plan |= {"norm1": SequenceNorm, "norm2": SequenceNorm}
        model.blocks[0].register_forward_pre_hook(lambda _, args: split_time(args[0]))
        model.blocks[-1].register_forward_hook(lambda _, args, result: join_time(result))
    for path, module in list(model.named_modules()):
        if make := layer if path == at else plan.get(path.rpartition(".")[2]):
            model.set_submodule(path, make(module))
    layers = () if at is None else (at,) if "norm" in at else (at, at.rpartition(".")[0])
    if loss:
        return Case(lambda *data: loss_of(model, *data), lambda *data: loss_of(reference, *data), batch(), layers)
    return Case(model, reference, batch()[:1], layers)


def parallelize(model, mesh, sequence=False):
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("attn.q", "attn.k", "attn.v", "mlp.up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("attn.out", "mlp.down")}
    if sequence:
        plan = {
            path: ColwiseParallel(input_layouts=Shard(1))
            if isinstance(style, ColwiseParallel)
            else RowwiseParallel(output_layouts=Shard(1))
            for path, style in plan.items()
        }
        plan |= {path: SequenceParallel() for path in ("blocks.*.norm1", "blocks.*.norm2", "norm")}
        plan["embed"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
        plan["head"] = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    return parallelize_module(model, mesh, plan)


def dtensor(dtype, sequence=False, wrong_shard=None):
    """With `wrong_shard`, the last rank loads the first rank's rows of that layer's weight."""
    world, reference = dist.get_world_size(), whole(dtype)
    model = parallelize(whole(dtype), init_device_mesh("cpu", (world,)), sequence)
    if wrong_shard is None:
        return Case(model, reference, batch()[:1])
    if dist.get_rank() == world - 1:
        with torch.no_grad():
            first = reference.get_submodule(wrong_shard).weight.chunk(world)[0]
            model.get_submodule(wrong_shard).weight.to_local().copy_(first)
    return Case(model, reference, batch()[:1], (wrong_shard,), world - 1)


def ddp(dtype, reloaded=None):
    """Each rank passes its own batch. With `reloaded`, rank 1 loads an older weight there after DDP's broadcast."""
    model = DistributedDataParallel(whole(dtype))
    if reloaded and dist.get_rank() == 1:
        weight = model.module.get_submodule(reloaded).weight.data
        weight += 0.1 * weight.std() * torch.randn(weight.shape, generator=torch.Generator().manual_seed(2))
    return Case(model, whole(dtype), (mine(batch()[0]),), *(((reloaded,), 1) if reloaded else ()))


def ddp_with_hook(dtype, divide):
    def hook(_, bucket):
        grads = bucket.buffer().div_(dist.get_world_size()) if divide else bucket.buffer()
        return dist.all_reduce(grads, async_op=True).get_future().then(lambda done: done.value()[0])

    model, reference = DistributedDataParallel(whole(dtype)), whole(dtype)
    model.register_comm_hook(None, hook)
    local = tuple(mine(x) for x in batch())
    return Case(lambda *data: loss_of(model, *data), lambda *data: loss_of(reference, *data), local, ("",))


def fsdp2(dtype, undivided=None):
    """Each rank takes its slice and returns its own loss. The unit `undivided` sums its gradients."""
    model, reference = whole(dtype), whole(dtype)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh)
    if undivided:
        model.get_submodule(undivided).set_force_sum_reduction_for_comms(True)
        model.get_submodule(undivided).set_gradient_divide_factor(1.0)

    def local_loss(ids, labels):
        return loss_of(model, mine(ids), mine(labels))

    return Case(local_loss, lambda *data: loss_of(reference, *data), batch(), (undivided,) if undivided else ())


def by_hand(dtype, left_out=None, mean_of_means=False):
    """A training step that sums the gradients itself, on a batch whose ranks have unequal numbers of labels."""
    model = whole(dtype)

    def step(ids, labels):
        model.zero_grad()
        count = (mine(labels) != IGNORED).sum()
        count = count * dist.get_world_size() if mean_of_means else summed(count)
        loss = loss_of(model, mine(ids), mine(labels), "sum") / count
        loss.backward()
        for name, parameter in model.named_parameters():
            if name != left_out:
                dist.all_reduce(parameter.grad)
        return summed(loss)

    layers = (left_out.rpartition(".")[0],) if left_out else ("",) if mean_of_means else ()
    return Case(step, plain_step(whole(dtype)), batch(ragged=True), layers)


def accumulated(dtype):
    model = DistributedDataParallel(whole(dtype))

    def step(ids, labels):
        model.zero_grad()
        total = 0
        for index, data in enumerate(zip(mine(ids).chunk(2), mine(labels).chunk(2), strict=True)):
            with model.no_sync() if index == 0 else nullcontext():
                loss = loss_of(model, *data) / 2
                loss.backward()
            total += loss.detach()
        return summed(total) / dist.get_world_size()

    return Case(step, plain_step(whole(dtype)), batch())


def data_by_tensor(dtype):
    """FSDP2 over DTensor tensor parallelism: 2 x 2 on four ranks, 1 x 2 on two."""
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    model, data = parallelize(whole(dtype), mesh["tensor"]), mesh["data"]
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=data)

    def step(ids, labels):
        model.zero_grad()
        loss = loss_of(model, *(x.chunk(data.size())[data.get_local_rank()] for x in (ids, labels)))
        loss.backward()
        return summed(loss, data.get_group()) / data.size()

    return Case(step, plain_step(whole(dtype)), batch())


def planted(at, layer, options=None, **wrong):
    return partial(megatron, at=at, layer=partial(layer, **wrong), **(options or {}))


FAULTS = {
    "forward_reduction_missing": planted("blocks.1.mlp.down", RowLinear, leave=lambda x: x),
    "forward_reduction_doubled": planted(
        "blocks.2.attn.out", RowLinear, leave=lambda x: reduce_from_ranks(reduce_from_ranks(x))
    ),
    "backward_reduction_missing": planted("blocks.1.mlp.up", ColumnLinear, enter=lambda x: x),
    # PyTorch's differentiable all_reduce sums the gradient too, which every rank already has whole.
    "backward_reduction_doubled": planted(
        "blocks.1.attn.out", RowLinear, {"loss": True}, leave=differentiable_all_reduce
    ),
    "mean_for_a_sum": planted(
        "blocks.2.mlp.down", RowLinear, {"loss": True}, leave=lambda x: reduce_from_ranks(x) / dist.get_world_size()
    ),
    "bias_added_on_each_rank": planted("blocks.1.attn.out", EarlyBiasRowLinear),
    "norm_weight_not_summed": planted("blocks.1.norm2", SequenceNorm, {"sequence": True}, sum_weight_grad=False),
    "fused_qkv_cut_as_one_matrix": planted("blocks.1.attn.qkv", ColumnLinear, {"fused": True}, sections=1),
    "one_wrong_shard": partial(dtensor, wrong_shard="blocks.2.attn.v"),
    "one_stale_replica": partial(ddp, reloaded="blocks.1.mlp.up"),
    "ddp_hook_does_not_divide": partial(ddp_with_hook, divide=False),
    "fsdp2_block_does_not_divide": partial(fsdp2, undivided="blocks.1"),
    "parameter_left_out_of_all_reduce": partial(by_hand, left_out="blocks.2.mlp.up.bias"),
    "mean_of_means": partial(by_hand, mean_of_means=True),
}

SOUND = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    "dtensor": dtensor,
    "dtensor_sequence_parallel": partial(dtensor, sequence=True),
    "megatron": megatron,
    "megatron_fused_qkv": partial(megatron, fused=True, loss=True),
    "megatron_sequence_parallel": partial(megatron, sequence=True),
    "data_parallel_by_hand": by_hand,
    "accumulation_under_no_sync": accumulated,
    "data_by_tensor": data_by_tensor,
}
