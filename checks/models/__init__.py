"""Whole models, taken apart: the layer at which two of them or two devices differ, and where a NaN is born."""
