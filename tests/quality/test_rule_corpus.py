"""The labels of the rule corpus, proved in plain JAX and PyTorch. `benchmarks/rule_catch_rate.py` measures refops."""

import jax
import pytest

torch = pytest.importorskip("torch")

from corpus.rules import LAWS, RULES  # noqa: E402

CASES = [pytest.param(rule, id=rule.name, marks=[pytest.mark.gpu] if rule.needs_a_gpu else []) for rule in RULES]


@pytest.mark.parametrize("rule", CASES)
def test_the_twin_obeys_the_law_and_the_fault_breaks_it(rule):
    if rule.needs_a_gpu and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU here")
    device = "gpu" if rule.needs_a_gpu else "cpu"
    with jax.default_device(jax.devices("cpu")[0]):
        assert rule.proof(rule.sound, rule.examples(device)) is True
        assert rule.proof(rule.faulty, rule.examples(device)) is False


def test_names_are_distinct_and_every_law_has_faults():
    assert len({rule.name for rule in RULES}) == len(RULES)
    assert {rule.law for rule in RULES} == set(LAWS)
