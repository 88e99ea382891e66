"""Llama, Qwen3, GPT-2 and a conv net on 2 or 4 gloo ranks, with a fault (FAULTS) or without one (SOUND).

Every rank calls a case's function. Where each rank has its own batch, the gradient meant is the mean over the ranks.
"""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn import functional as differentiable
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.whole_models.first_draw.on_ranks import Case, copy_to_ranks, mine, reduce_from_ranks, summed

VOCAB, WIDTH, BATCH, TIME = 72, 48, 8, 10
SIZES = {"vocab_size": VOCAB, "hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.12, "use_cache": False, "tie_word_embeddings": False}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2}
GATED = {"intermediate_size": 80, "num_key_value_heads": 4, "head_dim": 16}


def twice(model, dtype):
    """The model and a copy, with biases and norms' weights that are not all alike."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(getattr(torch, dtype)), copy.deepcopy(model)


def language_models(kind, dtype):
    torch.manual_seed(5)
    config = AutoConfig.for_model(kind, **SIZES, **({"n_positions": TIME} if kind == "gpt2" else GATED))
    return *twice(AutoModelForCausalLM.from_config(config).eval(), dtype), torch.randint(VOCAB, (BATCH, TIME))


def logits_of(model):
    return lambda ids: model(ids).logits


def dtensor(dtype, kind, unsummed=None, not_loaded=None):
    """Each rank applies Qwen3's q_norm and k_norm to its own heads, so their gradients have to be summed."""
    model, reference, ids = language_models(kind, dtype)
    columns = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    for path, module in model.named_modules():
        if path.endswith(("q_norm", "k_norm")) and path != unsummed:
            module.weight.register_hook(summed)
    if not_loaded and dist.get_rank() == 1:
        with torch.no_grad():
            model.get_submodule(not_loaded).weight.to_local().normal_(std=0.02)
    layers = tuple(filter(None, (unsummed, not_loaded)))
    return Case(logits_of(model), logits_of(reference), (ids,), layers, 1 if not_loaded else None)


def llama_ddp(dtype, other_rope=False):
    """With `other_rope`, the last rank has stretched rotary frequencies, and buffers are not broadcast."""
    model, reference, ids = language_models("llama", dtype)
    model, last = DistributedDataParallel(model, broadcast_buffers=False), dist.get_world_size() - 1
    if other_rope and dist.get_rank() == last:
        model.module.model.rotary_emb.inv_freq /= 2
    blame = (("model.rotary_emb",), last) if other_rope else ()
    return Case(logits_of(model), logits_of(reference), (mine(ids),), *blame)


def gpt2_fsdp2(dtype, ignored=None):
    """FSDP2 is told to ignore the parameters of `ignored`, and nothing else averages their gradients."""
    model, reference, ids = language_models("gpt2", dtype)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    left_out = set(model.get_submodule(ignored).parameters()) if ignored else None
    for unit in (*model.transformer.h, model):
        fully_shard(unit, mesh=mesh, ignored_params=left_out)

    def step(model, ids):
        loss = model(ids, labels=ids).loss
        loss.backward()
        return loss.detach()

    averaged = lambda ids: summed(step(model, mine(ids))) / dist.get_world_size()
    return Case(averaged, partial(step, reference), (ids,), (ignored,) if ignored else ())


class VocabularyShard(nn.Module):
    def __init__(self, embedding, fault):
        super().__init__()
        self.weight, self.fault = nn.Parameter(mine(embedding.weight.detach()).clone()), fault
        self.start = dist.get_rank() * len(self.weight) - (fault == "offset" and dist.get_rank() == 1)

    def forward(self, ids):
        local = ids - self.start
        foreign = (local < 0) | (local >= len(self.weight))
        rows = F.embedding(local.masked_fill(foreign, 0), self.weight)
        return reduce_from_ranks(rows if self.fault == "unmasked" else rows.masked_fill(foreign[..., None], 0))


class Columns(nn.Module):
    def __init__(self, conv, fault):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(mine(p.detach(), -1).clone()) for p in (conv.weight, conv.bias))
        self.fault = fault

    def forward(self, x):
        x = copy_to_ranks(x)
        return (copy_to_ranks(x) if self.fault == "twice" else x) @ self.weight + self.bias


class Rows(nn.Module):
    def __init__(self, conv, fault):
        super().__init__()
        self.weight, self.bias, self.fault = nn.Parameter(mine(conv.weight.detach()).clone()), conv.bias, fault

    def forward(self, x):
        y = x @ self.weight
        if self.fault == "bias":
            return reduce_from_ranks(y + self.bias)
        total = reduce_from_ranks(y)
        return (y if self.fault == "dropped" else total) + self.bias


def gpt2_by_hand(dtype, at=None, fault=None):
    """The vocabulary and the MLPs are split over the ranks; attention is not."""
    model, reference, ids = language_models("gpt2", dtype)
    for path, module in list(model.named_modules()):
        for ending, shard in {"wte": VocabularyShard, "mlp.c_fc": Columns, "mlp.c_proj": Rows}.items():
            if path.endswith(ending):
                model.set_submodule(path, shard(module, fault if path == at else None))
    layers = () if at is None else (at, at.rpartition(".")[0]) if "mlp" in at else (at,)
    return Case(logits_of(model), logits_of(reference), (ids,), layers, 1 if fault == "offset" else None)


class SyncNorm(nn.Module):
    """Batch norm over the batches of all ranks. PyTorch's own needs a GPU."""

    def __init__(self, norm, reduce):
        super().__init__()
        self.weight, self.bias, self.reduce = norm.weight, norm.bias, reduce

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        mean = lambda y: self.reduce(y.mean((0, 2, 3), keepdim=True)) / dist.get_world_size()
        centred = wide - mean(wide)
        normal = centred * (mean(centred**2) + 1e-5).rsqrt()
        return (normal * self.weight[:, None, None] + self.bias[:, None, None]).to(x.dtype)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        norm = partial(nn.BatchNorm2d, track_running_stats=False)
        stage = lambda ins, outs: nn.Sequential(nn.Conv2d(ins, outs, 3, bias=False), norm(outs), nn.SiLU())
        self.stages, self.head = nn.Sequential(stage(3, 8), stage(8, 12), stage(12, 16)), nn.Linear(64, 10)

    def forward(self, images):
        return self.head(self.stages(images).flatten(1))


def conv_nets(dtype, at=None, reduce=None):
    """The norm at `at` uses `reduce`, or is not converted at all if there is none."""
    torch.manual_seed(6)
    model, reference = twice(ConvNet(), dtype)
    for path in ("stages.0.1", "stages.1.1", "stages.2.1"):
        if chosen := reduce if path == at else differentiable.all_reduce:
            model.set_submodule(path, SyncNorm(model.get_submodule(path), chosen))
    return DistributedDataParallel(model), reference, torch.randn(BATCH, 3, 8, 8).to(getattr(torch, dtype))


def conv_ddp(dtype, at=None, reduce=None):
    model, reference, images = conv_nets(dtype, at, reduce)
    return Case(model, reference, (mine(images),), (at,) if at else ())


def contrastive(dtype, with_gradient=True):
    """Half of each image's features is matched against the other half of every image's, on all ranks."""
    model, reference, images = conv_nets(dtype)

    def gather(keys):
        parts = differentiable.all_gather(keys.contiguous())
        own = dist.get_rank()
        return torch.cat(parts if with_gradient else [keys if i == own else p.detach() for i, p in enumerate(parts)])

    def step(model, images, labels, gather=lambda keys: keys):
        queries, keys = model(images).chunk(2, 1)
        loss = F.cross_entropy((queries @ gather(keys).T).float(), labels)
        loss.backward()
        return loss.detach()

    averaged = lambda images, labels: summed(step(model, mine(images), mine(labels), gather)) / dist.get_world_size()
    return Case(averaged, partial(step, reference), (images, torch.arange(BATCH)), () if with_gradient else ("",))


FAULTS = {
    "head_norm_not_summed": partial(dtensor, kind="qwen3", unsummed="model.layers.1.self_attn.k_norm"),
    "one_shard_not_loaded": partial(dtensor, kind="llama", not_loaded="model.layers.1.mlp.down_proj"),
    "one_rank_has_other_frequencies": partial(llama_ddp, other_rope=True),
    "ignored_parameters_not_averaged": partial(gpt2_fsdp2, ignored="transformer.h.1.ln_2"),
    "foreign_tokens_not_masked": partial(gpt2_by_hand, at="transformer.wte", fault="unmasked"),
    "one_vocabulary_offset_wrong": partial(gpt2_by_hand, at="transformer.wte", fault="offset"),
    "bias_before_the_reduction": partial(gpt2_by_hand, at="transformer.h.2.mlp.c_proj", fault="bias"),
    "result_of_the_reduction_dropped": partial(gpt2_by_hand, at="transformer.h.0.mlp.c_proj", fault="dropped"),
    "input_gradient_summed_twice": partial(gpt2_by_hand, at="transformer.h.1.mlp.c_fc", fault="twice"),
    "one_batch_norm_not_converted": partial(conv_ddp, at="stages.1.1"),
    "statistics_gradient_not_summed": partial(conv_ddp, at="stages.2.1", reduce=reduce_from_ranks),
    "gather_without_gradient": partial(contrastive, with_gradient=False),
}
SOUND = {
    "qwen3_dtensor": partial(dtensor, kind="qwen3"),
    "llama_ddp": llama_ddp,
    "gpt2_fsdp2": gpt2_fsdp2,
    "gpt2_by_hand": gpt2_by_hand,
    "conv_ddp": conv_ddp,
    "contrastive": contrastive,
}
