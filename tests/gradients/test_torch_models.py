"""What real PyTorch models hold, take and return."""

import collections
import dataclasses
import functools

import pytest

import checks
from tests.gradients.rules import Scaled, seeded, torch

nn, functional = torch.nn, torch.nn.functional
X, IDS = seeded(4, 3), torch.tensor([[2, 4, 0, 0], [1, 3, 3, 2]])
pytestmark = pytest.mark.filterwarnings("error:.*case given")


@pytest.fixture(autouse=True)
def same_parameters():
    torch.manual_seed(0)


class Gain(nn.Module):
    def __init__(self, factor=1):
        super().__init__()
        self.gain, self.factor = nn.Parameter(seeded(3)), factor

    def forward(self, x):
        return x * Scaled.apply(self.gain, self.factor)


class Trainer:
    def __init__(self, net):
        self.net = net

    def loss(self, x):
        return self.net(x).square().mean()


def bare(net):
    weights = {"gain": net.gain}
    factor = net.factor
    return lambda x: x * Scaled.apply(weights["gain"], factor), X


WAYS = {
    "function": lambda net: (net, X),
    "argument": lambda net: (lambda m, x: m(x), net, X),
    "closure": lambda net: (lambda x: net(x), X),
    "no arguments": lambda net: (lambda: net(X),),
    "partial": lambda net: (functools.partial(lambda x, m: m(x), m=net), X),
    "method": lambda net: (Trainer(net).loss, X),
    "bare": bare,
}


@pytest.mark.parametrize("way", WAYS)
def test_parameters_are_covered_wherever_they_are(way):
    assert any(name.endswith("gain") for name in checks.assert_gradients(*WAYS[way](Gain())).coverage.gradients)
    with pytest.raises(AssertionError, match=r"(?s)grad of \S*gain.*1\.02 times"):
        checks.assert_gradients(*WAYS[way](Gain(1.02)))


def test_what_is_not_covered_is_named():
    frozen, outside = Gain(2).requires_grad_(False), Gain(2)
    earlier = outside(X)
    with pytest.warns(UserWarning, match=r"gradients of a tensor of shape \[3\] were not checked"):
        report = checks.assert_gradients(lambda x: frozen(x) + earlier.sum(), X)
    assert report.coverage.gradients == ("x",) and "not checked: frozen.gain" in str(report)


def test_nothing_of_the_users_changes():
    class Stateful(nn.Sequential):
        def forward(self, x):
            self.seen.append(x)
            self.calls += 1
            self.last = x
            return super().forward(x)

    net, generator = Stateful(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()), torch.Generator()
    net.seen, net.calls, weight = [], torch.zeros(()), net[0].weight
    weight.grad = gradient = torch.ones(3, 3)
    before = [x.clone() for x in (*net.state_dict().values(), torch.get_rng_state(), generator.get_state())]
    assert checks.assert_gradients(lambda x: net(x) * torch.rand(3, generator=generator), X).ok
    assert all(map(torch.equal, before, (*net.state_dict().values(), torch.get_rng_state(), generator.get_state())))
    assert net[0].weight is weight and weight.grad is gradient and net[0].bias.grad is None
    assert not net.seen and net.calls == 0 and not hasattr(net, "last")


def test_running_statistics_outside_a_module_are_put_back():
    mean, variance = torch.zeros(3), torch.ones(3)
    assert checks.assert_gradients(lambda x: functional.batch_norm(x, mean, variance, training=True), X).ok
    assert not mean.any() and variance.eq(1).all()


class Cache:
    def __init__(self, keys):
        self.keys = keys


@pytest.mark.parametrize("keys", [[], [X]])
def test_a_cache_that_is_passed_in_does_not_grow(keys):
    def attend(x, cache):
        cache.keys = [*cache.keys, x]
        return torch.cat(cache.keys).softmax(0)

    cache = Cache(keys)
    assert checks.assert_gradients(attend, X + 1, cache).ok and cache.keys is keys


@dataclasses.dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor
    cache: Cache


class Language(nn.Module):
    def __init__(self, factor=1, words=5):
        super().__init__()
        self.table, self.factor = nn.Embedding(words, 4, padding_idx=0), factor

    def forward(self, *, ids, labels):
        h = self.table(ids).tanh() + 1
        logits = h @ self.table.weight.T
        loss = functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
        return Output(Scaled.apply(loss, self.factor), logits, Cache(h))


BATCH = collections.UserDict(ids=IDS, labels=IDS)


def test_a_language_model_as_it_is_called():
    with pytest.warns(UserWarning, match="table.weight gives its padding row, 0, no gradient"):
        report = checks.assert_gradients(Language(), kwargs=BATCH)
        assert checks.assert_gradients(lambda m, batch: m(**batch).loss, Language(), BATCH).ok
    assert [note.kind for note in report.notes] == ["convention"] and "inside the result's Cache" in str(report)


def test_a_wrong_loss_is_not_drowned_by_its_logits():
    with pytest.raises(AssertionError, match="Located in Scaled"):
        checks.assert_gradients(Language(1.0005, words=2000), kwargs=BATCH)


def test_a_row_without_a_gradient_fails_unless_it_is_the_padding():
    table = nn.Embedding(5, 4, padding_idx=0)
    lookup = lambda w: functional.embedding(IDS, torch.cat([w[:3], w[3:4].detach(), w[4:]]), padding_idx=0)
    with pytest.raises(AssertionError, match=r"w\[3, \d\]"):
        checks.assert_gradients(lookup, table.weight)


def test_a_cast_is_checked_in_float64_and_hides_no_small_error():
    loss = lambda factor: lambda x: Scaled.apply(x.float(), factor).logsumexp(-1) + torch.zeros(4).add_(x[:, 0])
    assert not checks.assert_gradients(loss(1), X, order=2).notes
    with pytest.raises(AssertionError, match="disagrees"):
        checks.assert_gradients(loss(1.0002), X)


def test_a_kernel_that_reads_its_cast_as_float32_is_not_widened():
    class Raw(torch.autograd.Function):
        forward = staticmethod(lambda c, x: 2 * x.float().view(torch.float32).flatten()[: x.numel()].view(x.shape))
        backward = staticmethod(lambda c, g: 2 * g)

    with pytest.warns(UserWarning, match="not run wholly in float64"):
        assert checks.assert_gradients(Raw.apply, X).ok


def test_floats_inside_an_argument_that_is_no_pytree():
    with pytest.raises(AssertionError, match="grad of batch.pixels"):
        checks.assert_gradients(lambda batch: Scaled.apply(batch["pixels"], 2), collections.UserDict(pixels=X))


@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("make", "argument", "name"),
    [
        (lambda: nn.utils.weight_norm(nn.Linear(3, 2)), X, "weight_g"),
        (lambda: nn.Embedding(5, 2, sparse=True), IDS, "weight"),
        (lambda: torch.compile(nn.Linear(3, 2), backend="eager", fullgraph=True), X, "weight"),
        (lambda: torch.jit.script(nn.Linear(3, 2)), X, "weight"),
    ],
)
def test_modules_of_other_kinds(make, argument, name):
    assert name in checks.assert_gradients(make(), argument).coverage.gradients


def test_a_training_step_gets_a_clear_error():
    net = Gain()
    optimiser = torch.optim.Adam(net.parameters())

    def step(x):
        net(x).sum().backward()
        optimiser.step()

    with pytest.raises(ValueError, match="runs a backward pass itself.*returns the loss"):
        checks.assert_gradients(step, X)
    assert torch.equal(net.gain, seeded(3)) and not optimiser.state


@pytest.mark.parametrize("skip", ["1.gain", ["1"], "1.g*"])
def test_skip_leaves_out_only_what_it_names(skip):
    report = checks.assert_gradients(nn.Sequential(Gain(), Gain(2)), X, skip=skip)
    assert report.coverage.gradients == ("input", "0.gain") and "Left out by `skip`: 1.gain." in str(report)
    with pytest.raises(AssertionError, match="grad of 0.gain"):
        checks.assert_gradients(nn.Sequential(Gain(2), Gain(2)), X, skip=skip)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"skip": "gian"}, "Did you mean 'gain'"),
        ({"skip": "*"}, "nothing would be checked"),
        ({"skip": [1]}, "takes names or patterns"),
        ({"kwargs": [1]}, "must be a mapping"),
    ],
)
def test_wrong_options(options, said):
    with pytest.raises(ValueError, match=said):
        checks.assert_gradients(Gain(), X, **options)


def test_a_rule_inside_a_reentrant_checkpoint_is_located():
    from torch.utils.checkpoint import checkpoint

    wrong = lambda x: checkpoint(lambda x: Scaled.apply(x, 1.02).sin(), x, use_reentrant=True)
    with pytest.raises(AssertionError, match="Located in Scaled"):
        checks.assert_gradients(wrong, seeded(6))
