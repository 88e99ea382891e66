"""The laws of automatic differentiation: a function must agree with itself, however it is transformed."""
