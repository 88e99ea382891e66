"""Functions over a mesh of devices, through every entry point."""

import contextlib
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import checks
import refops
from checks.core.call import Call, Role
from checks.core.errors import UsageError
from checks.frameworks.jax import shards
from checks.frameworks.jax.function import JaxFunction
from checks.truth.allowed_sizes import _multiples

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(8, 4)).astype("float32"), RNG.normal(size=(4, 4)).astype("float32")
ON_THE_EXAMPLE = {"cases": ["example"], "device": "cpu"}
OF_THE_AXIS = "2 is the size of mesh axis 's'"


def mesh_of(kind="Auto", **sizes):
    sizes = sizes or {"s": 2}
    devices = jax.devices("cpu")[: np.prod([*sizes.values()])]
    types = (getattr(AxisType, kind),) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=types, devices=devices)


def examples_on(mesh):
    return jax.device_put(X, NamedSharding(mesh, P("s"))), jax.device_put(W, NamedSharding(mesh, P()))


def layer(x, w):
    return (jnp.tanh(x @ w) ** 2).sum(0)


def psum(y):
    return lax.psum(y, "s")


def over(mesh, combine=psum, local=layer, check_vma=True):
    """The layer, with its rows split among the shards."""
    specs = {"in_specs": (P("s"), P()), "out_specs": P()}
    return jax.jit(jax.shard_map(lambda x, w: combine(local(x, w)), mesh=mesh, check_vma=check_vma, **specs))


def by_rows(body, mesh, check_vma=True):
    return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("s"), out_specs=P("s"), check_vma=check_vma))


def with_backward(forward, backward):
    function = jax.custom_vjp(forward)
    function.defvjp(lambda x: (function(x), x), lambda x, g: (backward(x, g),))
    return function


def as_a_kernel(function, *examples):
    call = Call.of_arrays({f"x{i}": Role.DATA for i in range(len(examples))})
    return JaxFunction(function, shards.with_shardings(call, examples), "cpu")


@contextlib.contextmanager
def set_up(way):
    """A sound function and its examples."""
    if way == "mesh=":
        yield over(mesh_of()), (jnp.asarray(X), jnp.asarray(W))
    elif way == "explicit examples":
        yield over(mesh_of("Explicit")), examples_on(mesh_of("Explicit"))
    elif way == "constraint":
        with jax.set_mesh(mesh_of()):
            yield (lambda x, w: layer(lax.with_sharding_constraint(x, P("s")), w)), (jnp.asarray(X), jnp.asarray(W))
    else:
        mesh = {
            "set_mesh, unchecked": mesh_of(),
            "set_mesh, two explicit axes": mesh_of("Explicit", t=1, s=2),
            "one device": mesh_of("Explicit", s=1),
        }[way]
        with jax.set_mesh(mesh):
            yield over(None, check_vma="unchecked" not in way), examples_on(mesh)


WAYS = ["mesh=", "explicit examples", "constraint", "set_mesh, unchecked", "set_mesh, two explicit axes", "one device"]


@pytest.mark.parametrize("way", WAYS)
def test_a_sound_function_passes_at_every_entry_point(way):
    with set_up(way) as (function, examples):
        assert checks.verify(function, layer, *examples, **ON_THE_EXAMPLE).ok
        assert checks.assert_gradients(function, *examples).ok
        assert checks.audit(function, *examples).ok
        result = function(*examples)
        assert checks.assert_close(result, function, *examples).ok
        with pytest.raises(AssertionError, match="constant factor of 1.001"):
            checks.assert_close(1.001 * result, function, *examples)
        in_float64 = refops.oracle(function)(*examples)
    np.testing.assert_allclose(in_float64, refops.oracle(layer)(X, W), rtol=1e-13)


@pytest.mark.parametrize("way", ["mesh=", "explicit examples", "constraint"])
def test_the_function_can_be_transformed_inside_its_settings(way):
    with set_up(way) as (function, examples):
        kernel = as_a_kernel(function, *examples)

    def gradients(flat, x, w):
        return jax.vjp(flat, x, w)[1]([W[0]])

    assert kernel.mesh_sizes([X, W]) == {"s": 2}
    with kernel._settings([X, W]):
        batch = jax.jit(jax.vmap(kernel.flat))(X[None], W[None])
        over_the_mesh = jax.jit(functools.partial(gradients, kernel.flat))(X, W)
        alone = shards.on_one_device(functools.partial(gradients, kernel.flat), X, W)
    np.testing.assert_allclose(np.asarray(batch[0])[0], layer(X, W), rtol=1e-5)
    for a, b, due in zip(over_the_mesh, alone, gradients(lambda *xs: [layer(*xs)], X, W), strict=True):
        np.testing.assert_allclose([a, b], [due, due], atol=1e-5)
        assert len(b.devices()) == 1


def test_a_function_without_a_mesh_has_no_axes():
    assert as_a_kernel(layer, X, W).mesh_sizes([X, W]) == {}


def ring(x):
    def turn(state, _):
        total, passed = state
        return (total / 2 + jnp.sin(passed), lax.ppermute(passed, "s", [(0, 1), (1, 0)])), psum(total.sum())

    (total, _), sums = lax.scan(turn, (x, x), length=3)
    return total + sums.sum()


BODIES = {
    "pmean and pmax": lambda x: x * lax.pmean(x, "s") - lax.pmax(lax.stop_gradient(x), "s"),
    "all_gather": lambda x: lax.all_gather(x, "s", axis=1)[:, 0] * lax.all_gather(x, "s", axis=1, tiled=True)[:, 3:7],
    "psum_scatter": lambda x: lax.psum_scatter(x * x, "s", scatter_dimension=1, tiled=True),
    "ppermute to some": lambda x: x * lax.ppermute(x, "s", [(0, 1)]) + lax.axis_index("s"),
    "all_to_all": lambda x: lax.all_to_all(x * x, "s", 1, 0, tiled=True),
    "in a loop": ring,
    "a branch for each shard": lambda x: lax.cond(lax.axis_index("s") == 1, jnp.sin, jnp.cos, x),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_truth_of_a_collective_is_what_the_devices_compute(name):
    function = by_rows(BODIES[name], mesh_of())
    assert checks.verify(function, function, jnp.asarray(X), **ON_THE_EXAMPLE).ok


def test_a_sum_that_is_left_pending():
    def pending(x, w):
        return lax.pcast(layer(x, w), "s", to="unreduced")

    def function(x, w):
        parts = jax.shard_map(pending, in_specs=(P("s"), P()), out_specs=P(None, unreduced={"s"}))(x, w)
        return jax.sharding.reshard(parts, P())

    with jax.set_mesh(mesh := mesh_of("Explicit")):
        assert checks.verify(layer, function, *examples_on(mesh), **ON_THE_EXAMPLE).ok


def test_a_primitive_that_vmap_has_no_rule_for_runs_shard_by_shard():
    flip = Primitive("flip")
    flip.def_abstract_eval(lambda x: x)
    mlir.register_lowering(flip, mlir.lower_fun(lambda x: x[::-1], multiple_results=False))
    found = shards.on_one_device(by_rows(flip.bind, mesh_of()), X)
    np.testing.assert_array_equal(found, X[[3, 2, 1, 0, 7, 6, 5, 4]])


def test_generated_sizes_divide_by_the_mesh_and_only_where_it_splits():
    report = checks.verify(over(mesh_of()), layer, X, W, cases=["ragged.33", "single.all"], order=0, device="cpu")
    sizes = {(result.sizes["x[0]"], result.sizes["x[1]"]) for result in report.results if result.case}
    assert report.ok and sizes == {(6, 33), (2, 1)}


def test_an_op_needs_no_examples():
    kernel = by_rows(jax.nn.softmax, mesh_of())
    report = checks.verify(kernel, refops.softmax, cases=["ragged.33"], order=0, device="cpu")
    assert report.ok and {(result.sizes["N"], result.sizes["D"]) for result in report.results} == {(6, 33)}


def test_the_mesh_excuses_no_other_refusal_of_a_size():
    kernel = by_rows(lambda x: jnp.sin(x.reshape(-1, 2)).reshape(x.shape), mesh_of())
    assert not checks.verify(kernel, lambda x: jnp.sin(x), X, cases=["ragged.33"], order=0, device="cpu").ok


def test_allowed_sizes_keep_only_the_multiples():
    assert list(_multiples(range(3, 30, 3), 4)) == [12, 24] and _multiples([3, 4, 8], 4) == [4, 8]
    with pytest.raises(UsageError, match="divide by 2"):
        checks.verify(over(mesh_of()), layer, X, W, sizes={"x[0]": (3, 5)}, device="cpu")


def test_generated_cases_are_sharded_as_the_example_is():
    mesh, seen = mesh_of("Explicit"), set()

    def kernel(x):
        seen.add((x.shape, jax.typeof(x).sharding.spec))
        return jnp.sin(x)

    gate = checks.prepare(jnp.sin, examples_on(mesh)[0], cases=["ragged.33"], order=0)
    assert gate(kernel).ok
    assert len(seen) > 1 and {spec for _, spec in seen} == {P("s", None)}


def test_a_modules_parameters_stay_sharded():
    mesh, seen = mesh_of("Explicit"), set()

    class Scale(eqx.Module):
        weight: jax.Array

        def __call__(self, x):
            seen.add(jax.typeof(self.weight).sharding.spec)
            return x * self.weight

    class Plain(Scale):
        def __call__(self, x):
            return x * self.weight

    sharded = examples_on(mesh)[0]
    assert checks.verify(Scale(sharded), Plain(jnp.asarray(X)), sharded, **ON_THE_EXAMPLE).ok
    assert checks.assert_gradients(Scale(sharded), sharded, skip="x").ok
    assert seen == {P("s", None)}


def test_a_large_example_is_judged_outside_the_mesh(monkeypatch):
    monkeypatch.setattr("checks.kernels.binding.HOST_LIMIT", 0)
    with set_up("set_mesh, unchecked") as (function, examples):
        assert checks.verify(function, layer, *examples, order=0, **ON_THE_EXAMPLE).ok


FAULTS = {
    "missing": (lambda y: y, "a missing psum: shards hold different numbers"),
    "doubled": (lambda y: psum(psum(y)), "The value is 2 times the right one"),
    "a mean": (lambda y: lax.pmean(y, "s"), "The value is 1/2 times the right one"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_psum_fails_with_its_factor(name):
    combine, cause = FAULTS[name]
    function = over(mesh_of(), combine, check_vma=False)
    (finding,) = checks.verify(function, layer, X, W, order=0, **ON_THE_EXAMPLE).failures
    assert cause in str(finding) and OF_THE_AXIS in str(finding)
    with pytest.raises(AssertionError, match=f"{cause}.*{OF_THE_AXIS}"):
        checks.assert_close(function(X, W), layer, X, W)


def test_another_factor_is_not_blamed_on_the_mesh():
    report = checks.verify(over(mesh_of(), lambda y: 3 * psum(y)), layer, X, W, order=0, **ON_THE_EXAMPLE)
    assert "constant factor of 3" in str(report) and "mesh" not in str(report.failures[0]).partition("Reproduce")[0]


def test_a_missing_psum_needs_no_reference():
    function = over(mesh_of(), lambda y: y, check_vma=False)
    assert OF_THE_AXIS in str(checks.audit(function, X, W).failures[0])
    with pytest.raises(AssertionError, match=f"a missing psum.*{OF_THE_AXIS}"):
        checks.assert_gradients(function, X, W)


def test_a_psum_too_many_in_a_backward_pass():
    def through(backward):
        shared = with_backward(lambda w: w, lambda w, g: backward(g))
        return over(mesh_of(), local=lambda x, w: layer(x, shared(w)), check_vma=False)

    cause = f"The gradient is 2 times the right one, and {OF_THE_AXIS}"
    assert checks.assert_gradients(through(lambda g: g), X, W).ok
    assert cause in str(checks.verify(through(psum), layer, X, W, **ON_THE_EXAMPLE))
    with pytest.raises(AssertionError, match=cause):
        checks.assert_gradients(through(psum), X, W)


@pytest.mark.parametrize(("kind", "check_vma"), [("Auto", False), ("Explicit", True)])
def test_audit_judges_a_rule_that_has_a_collective(kind, check_vma):
    mesh = mesh_of(kind)

    def audited(back):
        shift = with_backward(lambda x: lax.ppermute(x, "s", [(1, 0)]), lambda x, g: lax.ppermute(g, "s", back))
        return checks.audit(by_rows(shift, mesh, check_vma), examples_on(mesh)[0])

    assert audited([(0, 1)]).ok
    assert "not the derivative of its forward" in str(audited([(0, 0)]))


def test_isolate_refuses_to_drop_a_mesh():
    with pytest.raises(UsageError, match="Leave out `isolate`"):
        checks.verify(layer, layer, *examples_on(mesh_of()), isolate=True)
