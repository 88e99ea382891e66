"""What `compare` grants a sound model, each beside the nearest fault that must still fail."""

import copy

import numpy as np
import pytest

import checks
from tests.helpers import normal
from tests.quality.both import InTorch


@pytest.mark.parametrize("rows", [64, 4096])
def test_the_librarys_own_half_sums_are_a_note_and_hide_no_fault(torch, steeper, rows):
    torch.manual_seed(0)
    model, tokens = torch.nn.Embedding(2, 1024), torch.zeros(rows, dtype=torch.long)
    half = copy.deepcopy(model).bfloat16()
    found = checks.compare(half, model, tokens)
    assert found.ok and "in bfloat16" in found.layers[0].message
    half.forward = lambda tokens: torch.nn.functional.embedding(tokens, steeper(half.weight, 1.05))
    assert not checks.compare(half, model, tokens).ok


@pytest.mark.parametrize("rows", [16, 4096])
def test_a_reference_that_cannot_be_seen_into_hides_no_fault(torch, rows):
    def in_numpy(x):
        y = torch.empty_like(x)
        np.cumsum(x.numpy(), 1, out=y.numpy())
        return y

    x = torch.randn(rows, 512, generator=torch.Generator().manual_seed(0))
    assert checks.compare(lambda x: x.cumsum(1), in_numpy, x, order=0).ok
    assert not checks.compare(lambda x: x.cumsum(1) * 1.000005, in_numpy, x, order=0).ok


@pytest.mark.parametrize("size", [256, 2**20])
def test_a_reference_that_is_itself_inexact_hides_no_fault(torch, size):
    x = torch.rand(size, generator=torch.Generator().manual_seed(0))
    cancelling = lambda x: (x + 1000) - 1000
    assert checks.compare(lambda x: x.clone(), cancelling, x).ok
    assert not checks.compare(lambda x: x + 0.01, cancelling, x).ok


@pytest.mark.parametrize("rows", [64, 4096])
def test_partial_sums_in_a_half_type_get_the_verdict_that_verify_gives(torch, rows):
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(context, x, bias, factor):
            context.factor = factor
            return x + bias

        @staticmethod
        def backward(context, g):
            total = g
            while len(total) > 1:
                total = total[0::2] + total[1::2]
            return g, context.factor * total[0], None

    x, bias = torch.zeros(rows, 256).bfloat16(), torch.zeros(256).bfloat16()
    tree = lambda x, bias: Shift.apply(x, bias, 1)
    assert checks.compare(tree, torch.add, x, bias).ok == checks.verify(tree, torch.add, x, bias, cases=["example"]).ok
    assert not checks.compare(lambda x, bias: Shift.apply(x, bias, 1.012), torch.add, x, bias).ok


@pytest.mark.parametrize("rows", [16, 2048])
def test_gradients_that_underflow_in_float16_are_rounding_and_hide_no_fault(torch, steeper, rows):
    x = torch.randn(rows, 128, generator=torch.Generator().manual_seed(0))
    faint = lambda x: (x * 256).mul(2.0**-12).tanh().mul(2.0**-7)
    assert checks.compare(lambda x: faint(x.half()), faint, x).ok
    assert not checks.compare(lambda x: faint(steeper(x.half(), 1.1)), faint, x).ok


@pytest.mark.parametrize("rows", [16, 2048])
def test_parameters_that_are_subnormal_in_float16_are_rounding_and_hide_no_fault(torch, rows):
    torch.manual_seed(0)
    model, x = torch.nn.PReLU(32, init=1e-6), -100 - torch.rand(rows, 32)
    half = copy.deepcopy(model).half()  # it holds 1.013e-6
    assert checks.compare(half, model, x).ok
    half.weight.data *= 1.06  # the next number that it can hold
    assert not checks.compare(half, model, x).ok


@pytest.mark.parametrize(
    ("kind", "rows"), [("LayerNorm", 6000), ("BatchNorm1d", 20_000), ("Embedding", 6000), ("Embedding", 100_000)]
)
def test_a_loop_over_equal_terms_is_rounding_and_hides_no_fault(torch, kind, rows):
    torch.manual_seed(0)
    layer = torch.nn.Embedding(2, 24) if kind == "Embedding" else getattr(torch.nn, kind)(24)
    x, weights = torch.randint(2, (rows,)) if kind == "Embedding" else torch.randn(rows, 24), torch.randn(24)
    pooled = lambda layer: lambda x: (layer(x) * weights).mean()
    exact = pooled(copy.deepcopy(layer).double())
    assert checks.compare(pooled(layer), exact, x).ok and checks.audit(pooled(layer), x).ok
    summed = layer.weight if kind == "Embedding" else layer.bias
    summed.register_hook(lambda g: g * (1 + rows * 5e-8))  # from 0.03% to 0.5%
    assert not checks.compare(pooled(layer), exact, x).ok


def test_the_allowance_for_equal_terms_stops_growing(torch):
    x = torch.full((2_000_000,), 0.3)
    assert checks.compare(torch.sum, lambda x: x.double().sum(), x, order=0).ok
    assert not checks.compare(lambda x: 0.99 * x.sum(), torch.sum, x, order=0).ok


@pytest.mark.parametrize("rows", [8, 512])
def test_the_half_sums_of_a_padding_hide_no_fault(torch, steeper, rows):
    x = torch.randn(rows, 4, 3, 3, generator=torch.Generator().manual_seed(0))
    padded = lambda x: torch.nn.functional.pad(x, (4, 4, 4, 4), "replicate")
    assert checks.compare(lambda x: padded(x.bfloat16()), padded, x).ok
    assert not checks.compare(lambda x: padded(steeper(x.bfloat16(), 1.02)), padded, x).ok


def test_different_terms_get_no_such_allowance(torch):
    torch.manual_seed(0)
    layer, x = torch.nn.LayerNorm(24), torch.randn(20_000, 24)
    exact = copy.deepcopy(layer).double()
    layer.bias.register_hook(lambda g: g * 1.0003)  # equal terms could lose twice as much
    assert not checks.compare(layer, exact, x).ok


def test_a_wrong_eps_shows_in_a_long_batch_norm(torch):
    torch.manual_seed(0)
    layer, x = torch.nn.BatchNorm1d(24), torch.randn(100_000, 24)
    exact, layer.eps = copy.deepcopy(layer).double(), 1e-4
    assert not checks.compare(layer, exact, x, order=0).ok


def test_near_ties_of_a_router_are_rounding_and_hide_no_wrong_choice(torch):
    torch.manual_seed(0)
    x, weights = torch.randn(4096, 32), torch.randn(64, 32) / 10

    def router(dtype, wrong_rows=()):
        def route(x):
            scores, experts = (x.to(dtype) @ weights.to(dtype).T).softmax(-1).topk(4)
            return scores, experts.index_fill(0, torch.tensor(wrong_rows, dtype=torch.int64), 7)

        return route

    assert checks.compare(router(torch.bfloat16), router(torch.float32), x, order=0).ok
    assert not checks.compare(router(torch.bfloat16, [1234]), router(torch.float32), x, order=0).ok


@pytest.mark.parametrize("size", [400, 100_000])
def test_an_argument_that_rounds_over_a_jump_is_no_fault_and_hides_none(torch, size):
    torch.manual_seed(0)
    x = 4 * torch.randn(size)
    assert checks.compare(lambda x: x.bfloat16().floor(), torch.floor, x, order=0).ok
    assert not checks.compare(lambda x: (x + 0.1).bfloat16().floor(), torch.floor, x, order=0).ok


@pytest.mark.parametrize("rows", [512, 4096])
def test_two_models_may_share_a_librarys_narrow_sum(torch, rows):
    x = torch.randn(rows, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    total = lambda x: x.new_zeros(1, 256).index_put((torch.zeros(rows, dtype=torch.long),), x, accumulate=True)
    found = checks.compare(lambda x: total(x.flip(0)), total, x, order=0)
    assert found.ok and "the reference itself is as far" in found.layers[0].message
    assert not checks.compare(lambda x: 1.2 * total(x.flip(0)), total, x, order=0).ok


@pytest.mark.parametrize("rows", [64, 4096])
def test_a_kernel_that_cannot_be_seen_into_may_round_several_times(torch, rows):
    def in_numpy(x):
        y = torch.empty(x.shape)
        y.numpy()[:] = np.tanh(x.float().numpy()) * (1 + 2.5 * 2.0**-7 * normal(rows, 512, seed=1))
        return y.bfloat16()

    x = torch.tensor(normal(rows, 512)).bfloat16()
    found = checks.compare(torch.tanh, in_numpy, x, order=0)
    assert found.ok and "cannot be seen into" in found.layers[0].message
    assert not checks.compare(lambda x: 1.02 * x.tanh(), in_numpy, x, order=0).ok


@pytest.mark.parametrize("rows", [512, 4096])
def test_a_batch_norm_may_add_its_gradients_in_a_half_tree_and_not_in_a_loop(torch, rows):
    torch.manual_seed(0)
    x, norm = torch.randn(rows, 256).bfloat16(), torch.nn.BatchNorm1d(256, track_running_stats=False).bfloat16()
    of_threads = lambda g: g.float().reshape(-1, 512, 256).sum(0).bfloat16()

    def in_a_tree(g):
        nodes = of_threads(g)
        while len(nodes) > 1:
            nodes = nodes[::2] + nodes[1::2]
        return nodes[0]

    def is_sound(total, cancelled):
        shifted = InTorch().with_rule(lambda y, bias: y + bias, lambda y, bias, g: (g, total(g)))
        own = copy.deepcopy(norm)
        own.forward = lambda x: shifted(torch.nn.functional.batch_norm(x, None, None, own.weight, None, True), own.bias)
        centred = lambda y: y - cancelled * y.mean(0)
        return checks.compare(lambda x: centred(own(x)), lambda x: centred(norm(x)), x).ok

    assert is_sound(in_a_tree, cancelled=0.9) and not is_sound(lambda g: sum(of_threads(g)), cancelled=0.9)
    assert is_sound(in_a_tree, cancelled=0) and not is_sound(lambda g: in_a_tree(g) * 1.02, cancelled=0)


@pytest.mark.gpu
def test_a_batch_norm_in_bfloat16_is_sound_on_a_gpu(torch):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.randn(4, 3, 32, 32, device="cuda")
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))
    half = copy.deepcopy(model.cuda()).bfloat16()
    assert checks.compare(half, model, x).ok and checks.audit(half, x.bfloat16()).ok


@pytest.mark.parametrize("rows", [2000, 20000])
def test_a_table_of_angles_has_the_rounding_of_float32_also_in_a_half_model(torch, rows):
    def rotated(x, base=1e4):
        angles = torch.arange(len(x))[:, None] * base ** -torch.linspace(0, 1, x.shape[1])
        return x * angles.cos().to(x.dtype)

    x = torch.from_numpy(normal(rows, 16)).bfloat16()
    assert checks.compare(lambda x: rotated(x.float()).to(x.dtype), rotated, x, order=0).ok
    assert not checks.compare(lambda x: rotated(x, 1.001e4), rotated, x, order=0).ok


@pytest.mark.parametrize("length", [12, 512])
def test_a_path_through_nested_tensors_is_out_of_sight_and_hides_no_fault(torch, length):
    torch.manual_seed(1)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 4).eval()
    half, x = copy.deepcopy(model).bfloat16(), torch.randn(2, length, 32)
    padding = {"src_key_padding_mask": torch.arange(length) > torch.tensor([[length], [5]])}
    assert checks.compare(half, model, x, kwargs=padding, order=0).ok
    half.layers[-1].norm2.weight.data *= 1.02
    assert not checks.compare(half, model, x, kwargs=padding, order=0).ok
