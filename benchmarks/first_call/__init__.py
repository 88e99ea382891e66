"""Shipped kernels, each verified as its author would at the first try: examples, a plain reference and no contract."""
