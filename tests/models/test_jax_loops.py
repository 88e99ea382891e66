"""JAX layers in loops: decoding with a cache, gradient accumulation and checkpointing."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import checks
from checks.frameworks.jax.subject import JaxSubject
from checks.frameworks.watching import Plan
from tests.models.jax_decoders import as_a_scan, in_equinox, in_linen, in_nnx, in_python, tokens
from tests.models.jax_parallel import X, block
from tests.models.jax_transformers import steeper

TURNS = 3
LOOPS = {
    "scan": lambda f, x: jax.lax.scan(lambda x, _: (f(x), None), x, length=TURNS)[0],
    "reversed": lambda f, x: jax.lax.scan(lambda x, _: (jax.checkpoint(f)(x), None), x, length=TURNS, reverse=True)[0],
    "fori_loop": lambda f, x: jax.lax.fori_loop(0, TURNS, lambda _, x: f(x), x),
    "while_loop": lambda f, x: jax.lax.while_loop(lambda s: s[0] < TURNS, lambda s: (s[0] + 1, f(s[1])), (0, x))[1],
}


def crossings_of(fn, order):
    found = {}
    JaxSubject(fn, [X], {}).run(Plan(order, cross=lambda crossing, x, source: found.update({crossing: x})))
    return found


def failing(found):
    return [layer.path for layer in found.layers if layer.verdict == "fail"]


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_is_traced_once_and_shows_what_python_would(loop):
    norm, order, traces = block().norm, int(loop != "while_loop"), []
    rolled = crossings_of(lambda x: LOOPS[loop](lambda x: traces.append(x) or norm(x), x), order)
    unrolled = crossings_of(lambda x: norm(norm(norm(x))), order)
    assert len(traces) == 1 and list(rolled) == list(unrolled)
    for crossing, x in unrolled.items():
        np.testing.assert_allclose(rolled[crossing], x, rtol=1e-6)


def test_a_branch_that_is_not_taken_has_no_visit():
    norm = block().norm
    branching = lambda x: jax.lax.cond(x.sum() > 1e9, lambda x: norm(norm(x)), lambda x: norm(x), x)
    assert list(crossings_of(branching, 0)) == list(crossings_of(norm, 0))


@pytest.mark.parametrize(
    ("make", "loop", "dtype", "fault", "layer"),
    [
        (in_equinox, as_a_scan, "bfloat16", "position", "layers.0"),
        (in_linen, in_python, "float32", "narrow", "layer0"),
        (in_nnx, as_a_scan, "float32", "stale", "layers.0"),
    ],
)
def test_decoding_with_a_cache(make, loop, dtype, fault, layer):
    sound, wrong = (checks.compare(*make(loop, dtype, own, depth=1), tokens(5), order=0) for own in ("", fault))
    assert sound.ok and not sound.unaligned, str(sound)
    assert failing(wrong) == [layer] and "It first differs in step" in wrong.origin.message


def gradient(model, x):
    return jax.grad(lambda model: (model(x) ** 2).mean())(model)


def accumulated(model, x):
    """Each piece's gradient is that of its own mean loss."""
    gradients = jax.lax.map(lambda piece: gradient(model, piece), x.reshape(2, 2, *x.shape[1:]))
    return jax.tree.map(lambda each: each.mean(0), gradients)


def test_gradient_accumulation():
    model, wrong = block(), block(finish=lambda y, bias: steeper(y) + bias)
    whole = lambda x: gradient(model, x)
    assert checks.compare(lambda x: accumulated(model, x), whole, X, order=0).ok
    assert failing(checks.compare(lambda x: accumulated(wrong, x), whole, X, order=0)) == ["down"]


def test_pieces_may_be_weighed_after_their_gradients_are_taken():
    norm = block().norm
    weighed = lambda x: gradient(norm, x[:1]).weight / 4 + gradient(norm, x[1:]).weight * 3 / 4
    assert checks.compare(weighed, lambda x: gradient(norm, x).weight, X, order=0).ok


def test_a_mean_of_means_is_a_fault_of_the_loop_even_if_the_pieces_are_nearly_equal():
    model, x = block("bfloat16"), jnp.asarray(np.random.default_rng(0).normal(size=(41, 16)), "bfloat16")

    def accumulate(first):
        pieces = gradient(model, x[:19]), gradient(model, x[19:])
        return jax.tree.map(lambda a, b: (first * a.astype("float32") + (1 - first) * b).astype(a.dtype), *pieces)

    assert checks.compare(lambda: accumulate(19 / 41), lambda: gradient(model, x), order=0).ok
    assert checks.compare(lambda: accumulate(1 / 2), lambda: gradient(model, x), order=0).origin.module == ""


def call(layer, x):
    return layer(x)


class Stack(eqx.Module):
    layers: list
    call: object = eqx.field(static=True)

    def __call__(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


def test_the_layers_that_one_checkpointed_function_gets_keep_their_paths():
    sound, wrong, again = block(), block(finish=lambda y, bias: steeper(y) + bias), jax.checkpoint(call)
    layers = [block(), block(), sound]
    found = checks.compare(Stack(layers, again), Stack(layers, call), X)
    assert found.ok and not found.unaligned and "layers.1.up" in [layer.path for layer in found.layers]
    assert failing(checks.compare(Stack([*layers[:2], wrong], again), Stack(layers, call), X)) == ["layers.2.down"]


def test_the_parameters_of_a_split_module_get_gradients():
    layer = nnx.Linear(16, 32, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    form, state = nnx.split(layer)
    leaves = JaxSubject(lambda x: nnx.merge(form, state)(x), [X], {}).run(Plan()).leaves
    assert [leaf.name for leaf in leaves] == ["bias", "kernel", "x"]


class Tied(eqx.Module):
    weight: jax.Array

    def __call__(self, ids):
        return self.weight[ids]

    def attend(self, x):
        return x @ self.weight.T


def test_a_method_that_does_other_work_is_no_further_visit():
    tied = Tied(jnp.asarray(X[0]))
    run = JaxSubject(lambda ids: tied.attend(tied(ids)), [np.arange(3)], {}).run(Plan(cross=lambda *_: None))
    assert [visit.key for visit in run.visits.whole.inside()] == [("", 0)]
