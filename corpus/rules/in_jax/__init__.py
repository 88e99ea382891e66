"""The faulty rules that are written in JAX, one module per law."""

from corpus.rules.in_jax import batching, linearity, modes, sharding, staging, wanted

MODULES = (batching, wanted, modes, linearity, staging, sharding)
