"""The float64 truth, and how far rounding can move it."""
