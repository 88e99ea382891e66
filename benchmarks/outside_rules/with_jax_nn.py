"""Subjects in `jax.nn`."""

from benchmarks.outside_rules.examples import given, normal, positive
from benchmarks.outside_rules.subject import functions_of, in_part

ACTIVATIONS = [
    *("celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_tanh", "leaky_relu", "log_sigmoid"),
    *("log_softmax", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "soft_sign", "softmax", "softplus"),
    *("sparse_plus", "sparse_sigmoid", "squareplus", "standardize", "tanh"),
]
X, HEADS = normal(3, 6, scale=2), normal(2, 5, 2, 4)
f = functions_of("jax.nn")

SUBJECTS = [
    *(f(name, X) for name in ACTIVATIONS),
    f("dot_product_attention", HEADS, HEADS, HEADS, bias=normal(2, 2, 5, 5)),
    f("dot_product_attention:causal", normal(2, 5, 4, 4), HEADS, HEADS, is_causal=True),
    f("gelu:exact", X, approximate=False),
    f("log1mexp", positive(3, 6)),
    f("logmeanexp", X, axis=-1),
    f("logsumexp", X, axis=-1),
    f("softmax:masked", X, where=given([True, True, False, True, False, True])),
]
SUBJECTS += in_part(2, [f("identity", X)])
