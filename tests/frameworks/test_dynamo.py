"""Compiled code is checked as it is compiled, and stays compiled."""

import pytest

import checks
import refops

torch = pytest.importorskip("torch")


class Counted:
    """A backend that counts how often its programs run."""

    runs = 0

    def __call__(self, graph, examples):
        def program(*tensors):
            self.runs += 1
            return graph(*tensors)

        return program

    def is_used_by(self, function, x):
        before = self.runs
        function(x)
        return self.runs > before


def miscompiling(factor):
    """A backend whose tanh has a wrong backward pass."""

    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda context, x: context.save_for_backward(x) or x.tanh())
        backward = staticmethod(lambda context, g: factor * g / context.saved_tensors[0].cosh() ** 2)

    def wrong(x):
        return Wrong.apply(x)

    def backend(graph, examples):
        for node in graph.graph.find_nodes(op="call_function", target=torch.tanh):
            node.target = wrong
        graph.recompile()
        return graph

    return backend


@pytest.mark.parametrize("factor", [7, 1.0001])
def test_assert_gradients_runs_the_compiled_code(factor):
    compiled = torch.compile(lambda x: torch.tanh(x), backend=miscompiling(factor))
    with pytest.raises(AssertionError, match="compiled gradient differs"):
        checks.assert_gradients(compiled, torch.linspace(-1, 1, 16))
    assert checks.assert_gradients(torch.compile(lambda x: x.sin(), backend=miscompiling(factor)), torch.ones(3)).ok


CALLS = {
    "locate": lambda f, x: checks.locate(f, x),
    "assert_gradients": lambda f, x: checks.assert_gradients(f, x, order=2),
    "verify": lambda f, x: checks.verify(f, refops.sin, framework="torch", dtypes=["float32", "bfloat16"]),
    "sweep": lambda f, x: checks.sweep(f, refops.sin, framework="torch", dtype="bfloat16"),
}


@pytest.mark.parametrize("call", CALLS)
def test_the_users_function_is_compiled_during_a_check_and_after_it(call):
    backend = Counted()
    compiled = torch.compile(lambda x: x.sin(), backend=backend)
    CALLS[call](compiled, torch.randn(4))
    assert backend.runs
    assert all(backend.is_used_by(compiled, torch.ones([2] * rank)) for rank in range(1, 8))


def test_a_compiled_module_stays_compiled():
    class Net(torch.nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    net = torch.compile(Net(), backend="eager")
    checks.locate(net, torch.zeros(1))
    assert net(torch.zeros(1)) == 1 and torch.compile(Net(), backend="eager")(torch.zeros(1)) == 1


def test_each_subject_has_a_compiler_limit_of_its_own(monkeypatch):
    monkeypatch.setattr("checks.frameworks.torch.dynamo._LIMITS", {"recompile_limit": 2})
    monkeypatch.setattr(torch._dynamo, "lookup_backend", lambda name: Counted())
    for shift in (0.0, 1.0, 2.0, 3.0):
        kernel = lambda x, shift=shift: x.sin() + (shift - shift)
        assert checks.verify(kernel, refops.sin, framework="torch.compile", cases=["random"], order=0).ok


def test_a_run_with_dynamo_switched_off_is_no_pass():
    with torch.compiler.set_stance("force_eager"):
        report = checks.verify(torch.sin, refops.sin, framework="torch.compile", cases=["random"])
    assert not report.ok and "ran it eagerly" in str(report)


def test_second_derivatives_that_compiled_code_lacks_are_a_gap():
    report = checks.verify(torch.nn.functional.silu, refops.silu, framework="torch.compile", cases=["random"], order=2)
    assert report.ok and "Not checked: second derivatives" in str(report)
    report = checks.assert_gradients(torch.compile(lambda x: x.exp() * x, backend="aot_eager"), torch.ones(3), order=2)
    assert "the code as it is run has none" in str(report)
