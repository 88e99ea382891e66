"""A JAX model whose arrays stay on its device, and one that is compiled."""

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

import checks
from checks.frameworks.jax.subject import JaxSubject
from checks.frameworks.watching import Plan
from tests.models.jax_parallel import X, block


@pytest.fixture
def on_the_device(monkeypatch):
    monkeypatch.setattr("checks.frameworks.jax.on_device.is_worth_a_device", lambda device, elements: True)


def test_arrays_stay_on_the_device_and_the_model_keeps_its_callers_settings(on_the_device):
    model, shown, widths = block(), [], []
    subject = JaxSubject(lambda x: widths.append(jnp.zeros(()).dtype) or model.up(x), [X], {})
    with subject.numbers.scope():
        subject.run(Plan(cross=lambda crossing, x, source: shown.append(x)))
    assert widths == ["float32"] and shown and all(isinstance(x, jax.Array) for x in shown)


def test_the_device_comes_to_the_verdicts_of_the_host(on_the_device):
    sound, wrong = block("bfloat16").up, block("bfloat16").up
    wrong = jax.tree.map(lambda x: x * 1.03, wrong)
    assert checks.compare(sound, block().up, X, order=0).ok
    assert "too large" in checks.compare(wrong, block().up, X, order=0).origin.message
    assert checks.locate(jnp.sqrt, X).primitive == "sqrt"


# An identity that is 3% too large once it is compiled.
_miscompiled = Primitive("miscompiled")
_miscompiled.def_impl(lambda x: x)
_miscompiled.def_abstract_eval(lambda x: x)
ad.deflinear2(_miscompiled, lambda gradient, _: [gradient])
mlir.register_lowering(_miscompiled, mlir.lower_fun(lambda x: x * 1.03, multiple_results=False))


def test_a_fault_in_compiled_code_is_named_by_its_layer_inside_a_scan():
    def twice(model):
        return jax.jit(lambda x: jax.lax.scan(lambda x, _: (model(x), None), x, length=2)[0])

    wrong = block(finish=lambda y, bias: _miscompiled.bind(y) + bias)
    origin = checks.compare(twice(wrong), twice(block()), X, order=0).origin
    assert (origin.module, origin.primitive) == ("down", "fusion")


@pytest.mark.gpu
def test_a_large_model_stays_on_its_gpu():
    from benchmarks.whole_models.jax_llama import Llama, Size, tokens_for

    size = Size(words=4096, width=512, hidden=1408, heads=4, layers=3, batch=2, length=256)
    reference, tokens = jax.tree.map(lambda x: x.astype("float32"), Llama(size)), tokens_for(size)
    assert JaxSubject(reference, [tokens], {}).numbers.traces
    found = checks.compare(Llama(size), reference, tokens)
    assert found.ok and not found.unaligned, str(found)
    assert checks.compare(Llama(size, "gelu"), reference, tokens).origin.module == "blocks.1.mlp"
    assert checks.locate(Llama(size, "nan"), tokens).module == "blocks.1.mlp"
