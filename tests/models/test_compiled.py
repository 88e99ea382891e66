"""A compiled candidate is judged as it runs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import checks
from tests.helpers import half


def test_a_sound_one_passes_and_stays_compiled(torch, mlp):
    runs = []

    def backend(graph, examples):
        return lambda *tensors: (runs.append(1), [y * 3 / 3 for y in graph(*tensors)])[1]

    model = mlp()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    found = checks.compare(compiled, model, mlp.x)
    assert found.ok and runs and [layer.path for layer in found.layers if layer.compiled] == ["0", "1", "2", "3", ""]
    runs.clear()
    compiled(mlp.x)
    assert runs and not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


@pytest.mark.parametrize("how", ["module", "function", "in place"])
def test_a_fault_of_compiled_code_is_narrowed_to_its_layer(torch, mlp, how):
    class Odd(torch.nn.Module):
        def forward(self, x):
            return x.tanh() * (1.01 if torch.compiler.is_compiling() else 1)

    reference, model = (torch.nn.Sequential(torch.nn.Tanh(), mlp(Odd)) for _ in range(2))
    if how == "in place":
        model[1].compile(backend="eager")
    else:
        model = torch.compile(model if how == "module" else lambda x, model=model: model(x), backend="eager")
    origin = checks.compare(model, reference, mlp.x).origin
    assert (origin.primitive, origin.module) == ("fusion", "1.1")


def test_a_fault_that_needs_two_layers_fused_is_their_callers(torch, mlp):
    def backend(graph, examples):
        is_fused = sum("linear" in str(node.target) for node in graph.graph.nodes) > 1
        return lambda *tensors: [y * (1.01 if is_fused else 1) for y in graph(*tensors)]

    model = torch.nn.Sequential(torch.nn.Tanh(), mlp())
    origin = checks.compare(torch.compile(model, backend=backend), model, mlp.x).origin
    assert origin.module == "1" and "only when this is compiled" in origin.message


@pytest.fixture
def deep(torch, steeper):
    """Eight blocks in bfloat16. When it is compiled, the sixth is off by `value` or by `slope`."""

    class Block(torch.nn.Module):
        value = slope = 1.0

        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

        def forward(self, x):
            y = self.up(x)
            if not torch.compiler.is_compiling():
                return x + self.down(y * y.sigmoid())
            wide = steeper(y.float(), self.slope) if self.slope != 1 else y.float()  # as a fused kernel would
            return x + self.down((wide * wide.sigmoid() * self.value).to(y.dtype))

    def make(**faults):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(Block() for _ in range(8))).bfloat16()
        vars(model[5]).update(faults)
        return model

    make.x = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    return make


@pytest.mark.parametrize(("fault", "phase"), [("value", "forward"), ("slope", "backward")])
def test_a_small_fault_in_one_layer_of_many_is_named(torch, deep, fault, phase):
    model = torch.compile(deep(**{fault: 1.01}), backend="eager", fullgraph=True)
    origin = checks.compare(model, deep(), deep.x).origin
    assert (origin.primitive, origin.module, origin.phase) == ("fusion", "5", phase)


def test_taps_get_into_code_that_was_compiled_before(torch, deep):
    model = torch.compile(deep()[4:6], backend="aot_eager")
    before = model(deep.x.requires_grad_())
    found = checks.compare(model, deep()[4:6], deep.x)
    assert found.ok and sum(layer.compiled for layer in found.layers) == 7
    assert torch.equal(model(deep.x), before) and not torch.is_deterministic_algorithms_warn_only_enabled()


@pytest.mark.parametrize("value", [1.0, 1.01])
def test_compiled_layers_inside_checkpoints(torch, deep, value):
    from torch.utils.checkpoint import checkpoint_sequential

    model, reference = deep(value=value)[4:6], deep()[4:6]
    for block in model:
        block.compile(backend="aot_eager")
    found = checks.compare(lambda x: checkpoint_sequential(model, 2, x, use_reentrant=False), reference, deep.x)
    assert found.ok if value == 1 else found.origin.module == "5"


def test_a_layer_that_writes_to_its_argument_keeps_it(torch):
    class Model(torch.nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            self[1](y)
            return y * 3 / 3 if torch.compiler.is_compiling() else y

    torch.manual_seed(0)
    model = Model(torch.nn.Linear(16, 16), torch.nn.ReLU(inplace=True))
    found = checks.compare(torch.compile(model, backend="eager"), model, torch.randn(24, 16))
    assert found.ok and [layer.path for layer in found.layers if layer.compiled] == ["0", "1", ""]


def test_a_compiler_that_refuses_taps_is_judged_whole_and_a_note_says_so(torch, mlp):
    def backend(graph, examples):
        if "refops" in graph.code:
            raise NotImplementedError("no custom ops")
        return lambda *tensors: [y * 3 / 3 for y in graph(*tensors)]

    model = mlp()
    found = checks.compare(torch.compile(model, backend=backend), model, mlp.x)
    assert found.ok and [layer.path for layer in found.layers if layer.compiled] == [""]
    assert any("judged only whole" in note for note in found.notes)


@pytest.mark.parametrize("factor", [1 + 2**-23, 1.01])
def test_a_model_that_is_called_for_each_token(torch, factor):
    from tests.models.decoders import decoder, in_steps, tokens

    model = decoder(depth=1)
    model.blocks[0].attention.stored = lambda x: x * factor if torch.compiler.is_compiling() else x
    decode = in_steps(torch.compile(model, backend="eager", fullgraph=True, dynamic=True), 2)
    found = checks.compare(decode, model, tokens(2, 8), order=0)
    assert "blocks.0.mlp.1" in [layer.path for layer in found.layers if layer.compiled]
    if factor == 1.01:
        assert (found.origin.primitive, found.origin.module) == ("fusion", "blocks.0.attention")
        assert "in step 1 of" in found.origin.message
    else:
        assert found.ok


def test_precision_that_xla_keeps_across_a_port_is_no_fault():
    class Shift(nn.Module):
        def __call__(self, x):
            return x * 1.1 + 20

    class Wave(nn.Module):
        def __call__(self, x):
            return jnp.sin(x.astype("float32"))

    def model(x):
        return nn.Sequential([Shift(), Wave()]).apply({}, x)

    found = checks.compare(jax.jit(model), model, half(32, 64), order=0)
    assert found.ok and sum(layer.compiled for layer in found.layers) == 3
