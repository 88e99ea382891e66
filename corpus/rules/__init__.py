"""Faulty derivative and transformation rules, each with a sound twin, for measuring `checks.assert_gradients`.

The rules are model-written, from the laws alone, without reading or running the code that they measure. They imitate
faults of real rules, but are no sample of them. Each has a proof, in plain JAX or PyTorch, that it breaks its law.
"""

from corpus.rules import in_jax, in_torch
from corpus.rules.rule import LAWS, Rule

RULES = tuple(
    value
    for law in LAWS
    for module in (*in_jax.MODULES, *in_torch.MODULES)
    for value in vars(module).values()
    if isinstance(value, Rule) and value.law == law
)

__all__ = ["LAWS", "RULES", "Rule"]
