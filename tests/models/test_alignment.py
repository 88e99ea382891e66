"""Which layer stands for which."""

import collections
import copy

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


def test_a_fused_layer_in_a_sequence(torch, mlp):
    class Fused(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.gelu(super().forward(x))

    reference, fused = mlp(), Fused(16, 32)
    fused.load_state_dict(reference[0].state_dict())
    found = checks.compare(torch.nn.Sequential(fused, *mlp()[2:]), reference, mlp.x)
    assert found.ok and "Not compared" not in str(found)
