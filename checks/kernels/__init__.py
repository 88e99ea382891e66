"""Holding a kernel, or a result of one, to a reference."""
