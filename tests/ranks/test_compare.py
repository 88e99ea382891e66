"""`compare` of a model on several ranks with its plain twin."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import checks
from benchmarks.ranks import models
from benchmarks.ranks.models import Net, batch


def passes(candidate, reference, *args, layers=11):
    found = checks.compare(candidate, reference, *args)
    assert found.ok and len(found.layers) >= layers and not found.unaligned, str(found)
    assert not any("Not compared" in note or "Only values" in note for note in found.notes), str(found)
    return str(found)


def fails(candidate, reference, x, module, phase, words=""):
    found = checks.compare(candidate, reference, x)
    assert found.origin and (found.origin.module, found.origin.phase) == (module, phase), str(found)
    assert words in found.origin.message, str(found)
    return str(found)


def refused(words, *args, **options):
    with pytest.raises(ValueError, match=words) as caught:
        checks.compare(*args, **options)
    return str(caught.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("way", ["ddp", "fsdp", "tensor_parallel", "sequence_parallel", "megatron"])
def test_a_sound_model_passes(way, dtype):
    plain = Net().to(dtype)
    number = dist.get_rank() if way in ("ddp", "fsdp") else 0
    return passes(getattr(models, way)(plain), plain, batch(number, dtype))


@pytest.mark.four_ranks
def test_data_and_tensor_parallelism_together():
    plain = Net()
    return passes(models.data_and_tensor_parallel(plain), plain, batch(dist.get_rank() // 2))


@pytest.mark.four_ranks
def test_a_wrong_shard_among_four():
    plain = Net().bfloat16()
    model, x = models.megatron(plain), batch(0, torch.bfloat16)
    passes(model, plain, x)
    if dist.get_rank() == 2:
        model.blocks[0].up.weight.data.neg_()
    return fails(model, plain, x, "blocks.0.up", "forward", "rank 2")


@pytest.mark.parametrize(
    ("fault", "module", "phase"),
    [
        ("no sum", "blocks.1.down", "forward"),
        ("bias on each rank", "blocks.1.down", "forward"),
        ("wrong shard", "blocks.1.up", "forward"),
        ("no backward sum", "blocks.1.up", "backward"),
        ("two backward sums", "blocks.1.down", "backward"),
    ],
)
def test_a_fault_in_hand_written_layers_is_named(fault, module, phase):
    plain = Net()
    return fails(models.megatron(plain, fault), plain, batch(), module, phase)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.loss = nn.Linear(16, 4), nn.SoftMarginLoss()

    def forward(self, x):
        return {"loss": self.loss(y := self.linear(x), x[..., :4].sign()), "logits": y}


def test_each_rank_may_return_the_mean_loss_of_its_own_batch():
    plain, x = WithLoss(), batch(dist.get_rank())
    even, uneven = (checks.compare(models.ddp(plain), plain, own) for own in (x, x[: 1 + dist.get_rank()]))
    assert even.ok and uneven.origin, f"{even}\n{uneven}"
    return str(even), str(uneven)


def test_a_hook_of_ddp_that_adds_where_it_should_average():
    def add_up(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    plain = Net()
    model = models.ddp(plain)
    model.register_comm_hook(None, add_up)
    found = checks.compare(model, plain, batch(dist.get_rank()))
    assert "world size" in str(found.origin), str(found)
    return str(found)


def test_a_users_own_hook_is_run():
    plain = nn.Linear(16, 4)
    model = copy.deepcopy(plain)
    model.weight.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad))
    found = checks.compare(model, plain, batch(dist.get_rank()))
    assert not found.ok and "gradient of bias" in found.origin.message, str(found)
    model.bias.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad))
    return passes(model, plain, batch(dist.get_rank()), layers=1)


def test_fsdp_in_mixed_precision_with_checkpoints():
    plain = Net()
    model = copy.deepcopy(plain)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    model = models.fsdp(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return passes(model, plain, batch(dist.get_rank()))


def test_dtensors_as_argument_and_as_result():
    plain, mesh = nn.Sequential(nn.Linear(16, 6), nn.Tanh()), models.mesh()["tensor"]
    style = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    model = parallelize_module(copy.deepcopy(plain), mesh, {"0": style})
    return passes(model, plain, distribute_tensor(batch(), mesh, [Shard(1)]).requires_grad_(), layers=2)


def test_a_training_step_that_accumulates_without_syncing():
    plain = Net()
    model = models.ddp(plain)

    def step(x, syncs=True):
        results = []
        for i, part in enumerate(x.chunk(2)):
            with contextlib.nullcontext() if i and syncs else model.no_sync():
                results.append(model(part))
                (results[-1].square().mean() / 2).backward()
        return torch.cat(results).detach()

    def whole(x):
        (y := plain(x)).square().mean().backward()
        return y.detach()

    x = batch(dist.get_rank())[:2]
    assert not checks.compare(lambda x: step(x, syncs=False), whole, x).ok
    found = checks.compare(step, whole, x)
    assert found.ok, str(found)
    return str(found)


def trained(model):
    """After two steps, all its parameters."""
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(2):
        model(batch(number + dist.get_rank())).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return torch.cat([(x.to_local() if hasattr(x, "to_local") else x).flatten() for x in model.parameters()])


@pytest.mark.parametrize(
    ("way", "options"),
    [("fsdp", {}), ("ddp", {"gradient_as_bucket_view": True}), ("ddp", {"static_graph": True})],
    ids=str,
)
def test_a_model_trains_on_as_if_nothing_had_happened(way, options):
    plain, x = Net(), batch(dist.get_rank())
    model, twin = (getattr(models, way)(plain, **options) for _ in range(2))
    said = passes(model, plain, x)
    for one in (model, twin):
        one(x).sum().backward()
    passes(model, plain, x)
    assert torch.equal(trained(model), trained(twin))
    return said


def raise_on_rank_1(*given):
    if dist.get_rank() == 1:
        raise KeyError("only here")


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("way", ["ddp", "fsdp", "megatron"])
def test_an_exception_on_one_rank_is_raised_on_all(way, phase):
    plain, x = Net(), batch()
    model, twin = (getattr(models, way)(plain) for _ in range(2))
    layer = getattr(model, "module", model).blocks[0].norm
    with (layer.register_forward_hook if phase == "forward" else layer.register_full_backward_hook)(raise_on_rank_1):
        said = refused("On rank 1: KeyError: 'only here'", model, plain, x)
    assert torch.equal(trained(model), trained(twin))
    assert checks.compare(getattr(models, way)(plain), plain, x, order=0).ok
    return said


@pytest.mark.parametrize("other", ["none", "another size", "a message"])
def test_a_collective_that_only_one_rank_calls(other):
    def candidate(x):
        x = models.summed(x) / 2
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(3))
        elif other == "another size":
            dist.all_reduce(torch.ones(4))
        elif other == "a message":
            dist.recv(torch.ones(3), 0, tag=31)
        return x

    return refused(
        r"rank 0 came to all_reduce of 3 float32 at .*test_compare.py:\d+, but rank 1", candidate, abs, batch()
    )


def test_bad_requests_are_refused_on_all_ranks():
    plain, x, rank = Net(), batch(), dist.get_rank()
    model = models.ddp(plain)
    return (
        refused("On rank 1: `order` must be", model, plain, x, order=1 + 4 * rank),
        refused("On rank 1: The candidate must be a function", None if rank else model, plain, x),
        refused("Second derivatives", model, plain, x, order=2),
        refused("The reference is sharded", model, models.megatron(plain), x),
        refused("The reference is sharded", model, model, x),
        refused("argument 0 differs between the ranks", model, plain, x[:, : 4 + rank]),
    )


def test_a_model_whose_only_collective_is_missing():
    plain = nn.Linear(16, 4, bias=False)

    def share(x):
        own = slice(8 * dist.get_rank(), 8 * dist.get_rank() + 8)
        return x[..., own] @ plain.weight[:, own].T

    return fails(share, plain, batch(), "", "forward", "share")


def test_one_rank_may_compare_plain_models_by_itself():
    plain = nn.Linear(16, 4)
    if dist.get_rank() == 0:
        with mock.patch("checks.frameworks.torch.meeting._IF_IN_DOUBT", 0.05):
            assert checks.compare(copy.deepcopy(plain), plain, batch()).ok
            assert not checks.compare(nn.Linear(16, 4), plain, batch()).ok
        with mock.patch("checks.frameworks.torch.meeting.patience", lambda: 0.05):
            refused("needs every rank", models.summed, abs, batch())
    dist.barrier()
    return passes(models.ddp(plain), plain, batch(), layers=1)
