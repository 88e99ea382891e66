"""One contract holds for all adapters, and every line of the op tables is called."""

import functools

import jax
import numpy as np
import pytest

import refops
from checks.core.call import Call, Role
from checks.core.case import Case, Operands
from checks.core.errors import Unsupported, UsageError
from checks.core.layouts import Layout
from checks.core.words import Quantity
from checks.frameworks import registry
from checks.frameworks.jax.devices import jax_device
from checks.frameworks.subjects import subjects_of
from checks.frameworks.watching import Observer, Plan
from checks.kernels.job import Job
from checks.program.step import StepKind
from checks.truth.expected import Expected
from checks.truth.reference import OwnReference
from refops.toolkit import declaration_of, to_numpy, widen
from tests.helpers import normal

CALL = Call.of_arrays({"x": Role.DATA, "y": Role.DATA})
X, Y, G, T = (normal(3, 4, seed=seed) for seed in range(4))
CASE = Case("given", (X, Y), (G,), (T, None))
ON_A_GPU = [pytest.param((name, "gpu"), marks=pytest.mark.gpu) for name in ("jax", "torch", "cupy")]


@pytest.fixture(params=[*((name, "cpu") for name in registry.FRAMEWORKS if name != "cupy"), *ON_A_GPU], ids="-".join)
def make(request, monkeypatch):
    framework, device = request.param
    package = pytest.importorskip(registry.FRAMEWORKS[framework][0])
    if framework == "torch.compile":  # the contract is the adapter's, and Inductor takes seconds for each program
        backend = package._dynamo.lookup_backend("aot_eager")
        monkeypatch.setattr(package._dynamo, "lookup_backend", lambda name: backend)
    return lambda fn, device=device: registry.adapter(framework)(fn, CALL, device)


def product(x, y):
    return x * x * y


def test_each_quantity_is_right_or_unsupported(make):
    due = {"value": [X * X * Y], "grad": [2 * X * Y * G, X * X * G], "jvp": [2 * X * Y * T], "grad2": [2 * Y * G * T]}
    ran = set()
    with make(product) as function:
        for quantity, arrays in due.items():
            try:
                outcome = function.run(CASE, Quantity(quantity))
            except Unsupported:
                continue
            ran.add(quantity)
            np.testing.assert_allclose(outcome.values, due["value"], rtol=1e-5)
            np.testing.assert_allclose(outcome.derivatives or outcome.values, arrays, rtol=1e-5)
            assert outcome.values[0].dtype == "float32" and set(outcome.places) == {function.device}
            assert not outcome.overwritten
    assert ran >= {"value", "grad"} if function.differentiable else ran == {"value"}


def test_complex_gradients_follow_one_convention(make):
    z, w, g = (np.complex64(a + 1j * b) for a, b in ((X, Y), (Y, G), (G, T)))
    with make(lambda x, y: x * y) as function:
        outcome = function.run(
            Case("given", (z, w), (g,)), Quantity.GRAD if function.differentiable else Quantity.VALUE
        )
    np.testing.assert_allclose(
        outcome.derivatives or outcome.values, [g * w, g * z] if function.differentiable else [z * w], rtol=1e-5
    )


@pytest.mark.parametrize("layout", [Layout.TRANSPOSED, Layout.STEPPED, Layout.SLICED])
def test_a_layout_changes_no_value(make, layout):
    with make(product) as function:
        outcome = function.run(Case("given", (X, Y), layouts=(layout, layout)), Quantity.VALUE)
    np.testing.assert_allclose(outcome.values, [X * X * Y], rtol=1e-5)


def test_a_write_is_reported_and_reaches_no_array_of_ours(make):
    def writing(x, y):
        y += 1  # in place, where the framework has strides
        return x * y

    before = Y.copy()
    with make(writing) as function:
        assert list(function.run(CASE, Quantity.VALUE).overwritten) == ([1] if function.strided else [])
    assert np.array_equal(Y, before)


def test_outputs_are_flattened_in_jaxs_order(make):
    with make(lambda x, y: {"b": x + y, "a": (x - y, None)}) as function:
        np.testing.assert_array_equal(function.run(CASE, Quantity.VALUE).values, [X - Y, X + Y])
        assert [y.shape for y in function.outputs((X, Y))] == [(3, 4)] * 2


def test_arrays_go_from_jax_and_back(make):
    with make(product) as function:
        given = [function.from_jax(jax.device_put(x, jax_device(function.device))) for x in (X, Y)]
        (y,) = function.evaluate(Quantity.VALUE, Operands(given)).values
    assert function.place_of(y) == function.device
    np.testing.assert_allclose(to_numpy(function.to_jax(y)), X * X * Y, rtol=1e-5)


def test_it_can_be_walked_for_a_truth_and_a_wobble(make):
    with make(product) as function:
        expected = Expected(OwnReference(function), CASE)
        np.testing.assert_allclose(expected.truth, [X * X * Y], rtol=1e-5)
        assert 0 < expected.wobble[0].max() < 1e-4


def test_a_missing_device_is_an_error(make):
    with pytest.raises(UsageError):
        make(product, "gpu:7")


def test_steps_have_a_kind_and_a_module_path(torch):
    def scoped(x):
        with jax.named_scope("0"):
            x = x @ x
        with jax.named_scope("1"), jax.named_scope("0"):
            return jax.nn.relu(x)

    layers = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Sequential(torch.nn.ReLU()))
    for function, x in ((scoped, X[:, :3]), (layers, torch.ones(3, 3))):
        steps, observer = [], Observer()
        observer.step = lambda step, inputs, outputs, steps=steps: [steps.append((step.kind, step.place.module))]
        subjects_of({"It": function}, [x], {})[0].run(Plan(observer=observer))
        assert steps[-2:] == [(StepKind.PRODUCT, "0"), (StepKind.EXACT, "1.0")]


@pytest.mark.parametrize("framework", ["jax", "torch", "numpy", "cupy", "tensorflow"])
def test_every_op_has_its_line_in_the_table(framework):
    pytest.importorskip(framework)
    assert set(registry.table(framework)) == set(refops.OPS), f"mend checks/frameworks/{framework}/table.py"


def assert_computes(framework, name, params, arrays):
    reference = Job(reference=name, params=params).truth
    own = functools.partial(registry.table(framework)[name], **reference.settings)
    call = Call.of_arrays({str(i): Role.DATA for i in range(len(arrays))})
    values = registry.adapter(framework)(own, call, "cpu").run(Case("given", arrays), Quantity.VALUE).values
    truths = jax.tree.leaves(refops.oracle(reference)(*arrays))
    for ours, theirs in zip(map(widen, values), truths, strict=True):
        assert ours.shape == theirs.shape
        if reference.spec.outputs.signs:
            ours, theirs = abs(ours), abs(theirs)
        if reference.spec.drop_rate:
            theirs = np.where(ours == 0, 0, arrays[0] / (1 - reference.spec.drop_rate))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=f"{name} {params}")


@pytest.mark.parametrize("name", refops.OPS)
def test_every_line_computes_its_op_with_each_variant_of_its_parameters(name, torch):
    """The tolerance is wide, since this tests the tables and not the libraries."""
    for framework in ("jax", "torch", "numpy"):
        dtype = "complex64" if name == "imag" else "float32"
        for params in declaration_of(refops.OPS[name]).variants if registry.table(framework)[name] else ():
            job = Job(reference=name, framework=framework, params=params, dtype=dtype)
            try:
                assert_computes(framework, name, params, next(job.suite.cases(["random"])).arrays)
            except Unsupported:  # a library may lack a parameter, but not the usual ones
                assert params != declaration_of(refops.OPS[name]).variants[0]


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_grouped_heads_and_products_over_several_axes(framework):
    pytest.importorskip(framework)
    assert_computes(framework, "attention", {}, (normal(1, 4, 3, 8), normal(1, 2, 3, 8), normal(1, 2, 3, 8, seed=1)))
    for axis in (None, (0, -1)):
        for keepdims in (False, True):
            assert_computes(framework, "prod", {"axis": axis, "keepdims": keepdims}, (normal(2, 3, 2),))
