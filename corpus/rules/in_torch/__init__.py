"""The faulty rules that are written in PyTorch, one module per law."""

from corpus.rules.in_torch import batching, capture, linearity, modes, staging, wanted

MODULES = (batching, wanted, modes, linearity, staging, capture)
