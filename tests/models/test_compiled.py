"""A compiled candidate is judged as it runs."""

import pytest

import checks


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
