"""Measurements, each beside its peer or floor. Run them from the top folder with `python -m benchmarks.NAME`."""
