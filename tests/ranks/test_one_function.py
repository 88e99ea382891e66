"""`assert_gradients`, `audit` and `locate` take a function with collectives as one function of all ranks' inputs."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn import functional as differentiable
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import checks
from benchmarks.ranks import models
from benchmarks.ranks.models import Enter, EnterWithoutSum, Leave, LeaveWithTwoSums, summed
from checks.frameworks.torch.collectives import Collective


def own(*shape, dtype=torch.float32):
    """Other numbers on each rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1 + dist.get_rank())).to(dtype)


def megatron(enter, leave):
    return lambda x, w, b: leave.apply((enter.apply(x) * w + b).tanh()).sin()


def arguments():
    """The shards of the bias are equal, as they often are at first."""
    return torch.randn(3), own(3), torch.zeros(3)


class Tripled(Leave):
    @staticmethod
    def backward(context, gradient):
        return 3 * gradient


def wrong_gradients(fn, *args):
    with pytest.raises(AssertionError) as caught:
        checks.assert_gradients(fn, *args)
    return str(caught.value)


def test_both_conventions_pass():
    reports = [
        checks.assert_gradients(lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) * x, own(3)),
        checks.assert_gradients(lambda x, w: differentiable.all_reduce(x * w), own(3), torch.randn(3)),
        checks.assert_gradients(megatron(Enter, Leave), *arguments()),
        checks.assert_gradients(Enter.apply, torch.randn(3)),
        checks.assert_gradients(Leave.apply, torch.randn(3).bfloat16()),
    ]
    assert all(report.coverage.gradients for report in reports)
    return list(map(str, reports))


def small(way):
    model, mesh = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2)), models.mesh(dist.get_world_size() // 2)
    if "tensor" in way:
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if "fsdp" in way:
        fully_shard(model, mesh=mesh["data" if "tensor" in way else "tensor"])
    return models.ddp(model) if way == "ddp" else model


@pytest.mark.parametrize(
    "way", ["ddp", "fsdp", "tensor", pytest.param("tensor and fsdp", marks=pytest.mark.four_ranks)]
)
def test_models_of_the_engines_pass_and_train_on(way):
    model, x = small(way), torch.randn(3, 2) if "tensor" in way else own(3, 2)
    before = model(x)
    before.sum().backward()
    gradients, audited = checks.assert_gradients(model, x, laws=way == "fsdp"), checks.audit(model, x)
    assert "0.weight" in str(gradients) and audited.ok and "of aten" not in str(audited), str(audited)
    assert any(result.op.startswith("c10d.") for result in audited.results)
    assert checks.locate(model, x) is None and torch.equal(model(x), before)
    return str(gradients), str(audited)


@pytest.mark.parametrize(
    ("enter", "leave", "words"),
    [
        (EnterWithoutSum, Leave, ("Located in EnterWithoutSum", "is missing", "on rank 1 is not that on rank 0")),
        (Enter, LeaveWithTwoSums, ("Located in LeaveWithTwoSums", "is doubled", "2 times", "on rank")),
    ],
)
def test_a_wrong_reduction_is_named(enter, leave, words):
    said = wrong_gradients(megatron(enter, leave), *arguments())
    assert all(word in said for word in words), said
    audited = checks.audit(megatron(enter, leave), *arguments())
    assert [one.op for one in audited.failures] == [words[0].removeprefix("Located in ")], str(audited)
    return said, str(audited)


def test_an_audit_finds_a_rule_that_is_wrong_in_every_convention():
    (fault,) = checks.audit(Tripled.apply, own(1)).failures
    assert fault.op == "Tripled" and "3 times" in str(fault) and "on rank" in str(fault), str(fault)
    return str(fault)


def test_a_sum_that_the_ranks_use_in_different_ways_needs_a_sum_in_its_backward():
    said = wrong_gradients(lambda x: Leave.apply(x) * x, own(3))
    assert "Located in Leave" in said and "is missing" in said, said
    return said


def test_sound_rules_pass_an_audit():
    report = checks.audit(megatron(Enter, Leave), *arguments())
    assert report.ok and {"Enter", "Leave", "c10d.all_reduce"} <= {one.op for one in report.results}, str(report)
    return str(report)


def passed_round(x):
    """To the next rank."""
    rank, size, y = dist.get_rank(), dist.get_world_size(), torch.empty_like(x)
    for work in [dist.isend(x, (rank + 1) % size), dist.irecv(y, (rank - 1) % size)]:
        work.wait()
    return y


def of_every_kind(x):
    size = dist.get_world_size()
    gathered, exchanged, mine = [torch.empty_like(x) for _ in range(size)], torch.empty_like(x), x[0].clone()
    dist.all_gather(gathered, x)
    dist.all_to_all_single(exchanged, x)
    dist.broadcast(mine, 1)
    dist.all_reduce(largest := x.clone(), dist.ReduceOp.MAX)
    dist.barrier()
    scattered = functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD) + 0
    return gathered, exchanged, mine, largest, scattered, summed(x), passed_round(x)


@pytest.mark.four_ranks
def test_collectives_of_every_kind_pass_an_audit_in_a_half_type():
    with torch.no_grad():
        report = checks.audit(lambda x: of_every_kind(x.detach()), own(4, 500, dtype=torch.bfloat16))
    kinds = {one.op.removeprefix("c10d.") for one in report.results if one.verdict == "pass"}
    assert report.ok and kinds >= {"all_gather", "all_to_all", "broadcast", "all_reduce", "reduce_scatter", "recv"}
    return str(report)


def test_an_audit_finds_a_collective_that_gives_one_rank_other_numbers():
    run = Collective.run

    def damaged(call):
        result = run(call)
        call.sent[0][1] *= 1 + 1e-3 * dist.get_rank()
        return result

    with mock.patch.object(Collective, "run", damaged):
        (fault,) = checks.audit(lambda x: summed(x.detach()), own(5)).failures
    assert fault.op == "c10d.all_reduce" and "on rank 1" in str(fault), str(fault)
    return str(fault)


@pytest.mark.parametrize("way", [summed, passed_round])
def test_a_nan_is_followed_to_the_rank_that_made_it(way):
    def function(x):
        rank = dist.get_rank()
        y = (x - 2 * torch.eye(3)[2]).sqrt() if rank == 0 else (x - 2 * torch.eye(3)[1]).log()
        y = way(y.contiguous())[:2]  # the NaN of rank 0 is left out
        return y if rank == 0 else y.nan_to_num()

    origin = checks.locate(function, torch.ones(3))
    assert origin.primitive == "aten.log" and origin.message.startswith("On rank 1"), str(origin)
    return str(origin)


def test_a_nan_in_the_backward_pass_and_one_in_a_shard():
    x = torch.full((3,), 1.0 - dist.get_rank(), requires_grad=True)
    backward = checks.locate(lambda w: (Enter.apply(w) * x.detach()).sqrt(), torch.ones(3, requires_grad=True))
    assert backward.phase == "backward" and backward.message.startswith("On rank 1"), str(backward)
    model = small("fsdp")
    if dist.get_rank() == 1:
        model[2].weight.data.to_local()[0, 0] = torch.nan
    stored = checks.locate(model, own(3, 2))
    assert stored.message.startswith("On rank 1, the parameter 2.weight"), str(stored)
    return str(backward), str(stored)


def test_one_rank_may_look_for_its_own_nan_in_a_model_of_ddp():
    model = small("ddp")
    if dist.get_rank() == 1:
        with mock.patch("checks.frameworks.torch.meeting._IF_LIKELY", 0.05):
            assert checks.locate(model, torch.full((3, 2), torch.nan)).primitive == "input"
    dist.barrier()


def test_what_needs_one_process_is_refused():
    model, x = small("tensor"), torch.randn(3, 2)
    with pytest.raises(ValueError, match="cannot be moved"):
        checks.assert_devices_agree(model, x, devices=("cpu:0", "cpu:1"))
    with pytest.raises(ValueError, match="cannot be run in float64"):
        checks.assert_close(x, summed, x)
    with pytest.raises(ValueError, match="only the first derivative"):
        checks.assert_gradients(model, x, order=2)


def test_an_exception_on_one_rank_hangs_no_other():
    def function(x):
        return differentiable.all_reduce(x[3 * dist.get_rank()])

    for check in (checks.assert_gradients, checks.locate):
        with pytest.raises(RuntimeError, match="On rank 1: IndexError"):
            check(function, own(3))
    report = checks.audit(function, own(3))
    assert "On rank 1: IndexError" in str(report.failures[0])
    return str(report)
