"""Which layer stands for which."""

import collections
import copy

import pytest

import checks


def sequence(torch, **layers):
    return torch.nn.Sequential(collections.OrderedDict(layers))


def test_other_names_and_a_wrapper(torch, mlp):
    up, act, down, norm = mlp(torch.nn.SiLU)
    found = checks.compare(sequence(torch, body=sequence(torch, up=up, act=act, down=down, norm=norm)), mlp(), mlp.x)
    assert found.origin.module == "body.act" and found.unaligned == ["body"]


def test_layers_of_one_shape_are_told_apart_by_their_weights(torch, mlp):
    class Product(torch.nn.Module):
        def __init__(self, order, **layers):
            super().__init__()
            self.parts, self.order = torch.nn.ModuleDict(layers), order

        def forward(self, x):
            found = {name: layer(x) for name, layer in self.parts.items()}
            return found[self.order[0]] @ found[self.order[1]].T

    query, key = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)
    found = checks.compare(Product("qk", k=key, q=query), Product("ab", a=query, b=key), mlp.x)
    assert found.ok and not found.unaligned and "Not compared" not in str(found)


def test_names_align_the_rest(torch, mlp):
    nn = torch.nn
    reference, candidate = sequence(torch, same=nn.Identity(), act=nn.GELU()), sequence(torch, gate=nn.GELU("tanh"))
    found = checks.compare(candidate, reference, mlp.x)
    assert found.origin.module == "" and "gate" in found.unaligned and "Not aligned" in str(found)
    for names in ({"gate": "act"}, {"act": "gate"}):
        assert checks.compare(candidate, reference, mlp.x, names=names).origin.module == "gate"


def test_a_number_can_be_named_too(torch, mlp):
    candidate = mlp()
    candidate[2].bias = None
    assert checks.compare(candidate, mlp(), mlp.x).origin.module == ""
    assert checks.compare(candidate, mlp(), mlp.x, names={"2": "2"}).origin.module == "2"


def test_a_folded_batch_norm_is_no_bug_and_hides_none(torch):
    nn = torch.nn
    torch.manual_seed(0)
    reference, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)),
        torch.randn(4, 3, 8, 8),
    )
    reference(9 * x + 1)
    folded = copy.deepcopy(reference.eval())
    folded[0], folded[1] = nn.utils.fuse_conv_bn_eval(folded[0], folded[1]), nn.Identity()
    found = checks.compare(folded, reference, x)
    assert found.ok and "the differences cancel" in str(found) and "the candidate's 0.weight" in str(found)
    folded[0].bias.data[3] += 1e-3
    assert not checks.compare(folded, reference, x).ok


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("scale", [1, 1.02])
def test_a_batch_norm_that_changes_little_is_folded_too(torch, mlp, scale):
    from torch.fx.experimental.optimization import fuse

    nn, x = torch.nn, mlp.x.reshape(2, 3, 8, 8)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 1)).eval()
    nn.init.constant_(model[1].weight, scale)
    folded = fuse(model)
    assert checks.compare(folded, model, x).ok and checks.compare(model, folded, x).ok
    folded.get_submodule("0").weight.data *= 1.001
    assert not checks.compare(folded, model, x).ok


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_norm_that_was_removed(torch, mlp):
    for weight_norm in (torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm):
        normed = mlp()
        weight_norm(normed[0])
        found = checks.compare(mlp(), normed, mlp.x)
        assert found.ok and "the gradients of the candidate's 0.weight" in str(found)


def test_a_tie_that_one_side_lacks_is_named_as_the_cause(torch):
    tied = sequence(torch, table=torch.nn.Embedding(9, 8), head=torch.nn.Linear(8, 9, False))
    tied.head.weight.data = tied.table.weight.data.clone()
    untied, tied.head.weight = copy.deepcopy(tied), tied.table.weight
    assert "only the reference ties it to head.weight" in checks.compare(untied, tied, torch.arange(5)).origin.message
    assert "does not tie it to head.weight" in checks.compare(tied, untied, torch.arange(5)).origin.message


def test_one_array_passed_twice_against_two_equal_ones(torch, mlp, steeper):
    torch.manual_seed(0)
    attention = torch.nn.MultiheadAttention(16, 2)
    once, thrice = lambda x: attention(x, x, x)[0], lambda x: attention(x + 0, x + 0, x + 0)[0]
    assert checks.compare(once, thrice, mlp.x.requires_grad_()).ok and checks.compare(thrice, once, mlp.x).ok
    assert not checks.compare(lambda x: attention(steeper(x, 1.02), x + 0, x + 0)[0], once, mlp.x).ok


def test_a_fused_layer_in_a_sequence(torch, mlp):
    class Fused(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.gelu(super().forward(x))

    reference, fused = mlp(), Fused(16, 32)
    fused.load_state_dict(reference[0].state_dict())
    found = checks.compare(torch.nn.Sequential(fused, *mlp()[2:]), reference, mlp.x)
    assert found.ok and "Not compared" not in str(found)


@pytest.fixture
def projections(torch):
    """Attention with queries, keys and values from three layers, and the same from one stacked weight."""
    nn, functional = torch.nn, torch.nn.functional
    scale = 24**-0.5  # unscaled scores are so large that bfloat16 rounds the gradients by up to 2%

    class Split(nn.Module):
        def __init__(self, dtype="float32", change=lambda w: w):
            super().__init__()
            torch.manual_seed(0)
            self.v, self.k, self.q = (nn.Linear(16, width) for width in (8, 24, 24))
            for layer in self.children():
                nn.init.zeros_(layer.bias)  # so that their values do not tell them apart
            self.change = change
            self.to(getattr(torch, dtype))

        def forward(self, x):
            v = functional.linear(x, self.change(self.v.weight), self.v.bias)
            return (scale * self.q(x) @ self.k(x).T).softmax(-1) @ v

    class Stacked(nn.Module):
        def __init__(self, dtype="float32", change=lambda w: w):
            super().__init__()
            split, self.change = Split(dtype), change
            self.weight = nn.Parameter(torch.cat([split.q.weight, split.k.weight, split.v.weight]).T.contiguous())
            self.bias = nn.Parameter(self.weight.new_zeros(56))

        def forward(self, x):
            weight = torch.cat([self.weight[:, :48], self.change(self.weight[:, 48:])], 1)
            q, k, v = torch.addmm(self.bias, x, weight).split([24, 24, 8], -1)
            return (scale * q @ k.T).softmax(-1) @ v

    return Split, Stacked


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_stacked", [True, False])
def test_stacked_weights_have_their_gradients_compared(torch, mlp, steeper, projections, dtype, is_stacked):
    ours, theirs = reversed(projections) if is_stacked else projections
    reference = sequence(torch, attention=theirs())
    found = checks.compare(sequence(torch, attention=ours(dtype)), reference, mlp.x, order=2)
    assert found.ok and "Not compared" not in str(found)
    wrong = ours(dtype, lambda w: steeper(w, 1.02))
    origin = checks.compare(sequence(torch, attention=wrong), reference, mlp.x).origin
    assert (origin.module, origin.phase) == ("attention", "backward")
    assert ("attention.weight[:, 48:56]" if is_stacked else "attention.v.weight") in origin.message
    assert "# guilty" in str(origin)


def test_a_part_of_a_stack_that_only_one_side_trains(torch, mlp, projections):
    for ours, theirs in (projections, reversed(projections)):
        assert not checks.compare(ours(change=torch.detach), theirs(), mlp.x).ok
        assert not checks.compare(ours(), theirs(change=torch.detach), mlp.x).ok
        assert checks.compare(ours(change=torch.detach), theirs(change=torch.detach), mlp.x).ok


def test_a_stack_of_equal_weights_is_not_guessed_at(torch, mlp, projections):
    split, stack = (make() for make in projections)
    split.k.weight.data[:], stack.weight.data[:, 24:48] = split.q.weight, split.q.weight.T
    found = checks.compare(stack, split, mlp.x)
    assert found.ok and "the gradients of the candidate's weight, bias" in str(found)


@pytest.mark.parametrize("kind", [list, dict])
def test_arrays_in_a_container_are_a_layers_inputs_too(torch, mlp, kind):
    class Join(torch.nn.Module):
        def forward(self, parts):
            parts[0], parts[1] = parts[1], parts[0].mul_(parts[1].cos())
            return parts[1].sin()

    class Model(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.join, self.factor = Join(), factor

        def forward(self, x):
            first, second = self.factor * x, x.tanh()
            parts = [first, second] if kind is list else {0: first, 1: second}
            y = self.join(parts)
            assert parts[0] is second and parts[1] is first
            return y + first

    assert checks.compare(Model(1), Model(1), mlp.x).ok
    found = checks.compare(Model(1.01), Model(1), mlp.x)
    assert [layer.path for layer in found.layers if layer.verdict == "fail"] == [""]


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_fused_layer_that_leaves_the_old_ones_in_place(torch, mlp, is_fused):
    class Gated(torch.nn.Module):
        def __init__(self, is_fused):
            super().__init__()
            torch.manual_seed(0)
            self.gate, self.up = torch.nn.Linear(16, 8, False), torch.nn.Linear(16, 8, False)
            if is_fused:
                self.both = torch.nn.Linear(16, 16, False)
                self.both.weight.data = torch.cat([self.gate.weight.data, self.up.weight.data])

        def forward(self, x):
            gate, up = self.both(x).chunk(2, -1) if hasattr(self, "both") else (self.gate(x), self.up(x))
            return gate.sigmoid() * up

    assert checks.compare(Gated(is_fused), Gated(not is_fused), mlp.x).ok
    wrong = Gated(is_fused)
    (wrong.both if is_fused else wrong.up).weight.register_hook(lambda g: 1.02 * g)
    message = checks.compare(wrong, Gated(not is_fused), mlp.x).origin.message
    assert ("both.weight" if is_fused else "up.weight") in message and "Likely cause" not in message


def test_a_wrapper_with_adapters_against_its_merged_model(torch, mlp):
    class Adapted(torch.nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down, self.up = base, torch.nn.Linear(16, 2, False), torch.nn.Linear(2, 16, False)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    torch.manual_seed(0)
    blocks = [sequence(torch, linear=torch.nn.Linear(16, 16), act=torch.nn.Tanh()) for _ in range(3)]
    merged = sequence(torch, blocks=torch.nn.Sequential(*blocks))
    adapted = sequence(torch, base_model=copy.deepcopy(merged))
    for block, other in zip(merged.blocks, adapted.base_model.blocks, strict=True):
        other.linear = Adapted(other.linear)
        block.linear.weight.data += other.linear.up.weight.data @ other.linear.down.weight.data
    assert checks.compare(merged, adapted, mlp.x).ok
    merged.blocks[1].linear.weight.data *= 1.02
    assert checks.compare(merged, adapted, mlp.x).origin.module == "blocks.1.linear"
