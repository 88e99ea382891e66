"""Finite differences: a function's derivatives against its own values."""
