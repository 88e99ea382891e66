"""Every op gives the literal values and gradients of its edge table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import refops
from refops.toolkit import in_float64
from tests.references.exact import exact_results

POINTS = [
    pytest.param(op, p, id=f"{op.name}-{i}") for op in refops.OPS.values() for i, p in enumerate(op._declared.points)
]


def arrays_of(op, point, bits):
    arrays = []
    for arg, given in zip(op._declared.inputs.args.values(), point.arrays, strict=False):
        wide = np.asarray(given)
        role = "data" if arg.additive and wide.dtype != bool else arg.role
        kind = {"index": "int32", "mask": "bool"}.get(role, f"float{bits}")
        arrays.append(wide.astype(f"complex{2 * bits}" if wide.dtype.kind == "c" else kind))
    return arrays


def assert_same(actual, expected, rtol, signs):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=0)
    for part in (np.real, np.imag) if signs else ():
        assert (np.signbit(part(actual)) == np.signbit(part(expected)))[part(expected) == 0].all()


@functools.cache
def gradient_of(op, params, floating):
    """Points of one shape share a program, and `in_float64` reuses the float32 trace."""
    total = lambda *xs: jnp.sum(jax.tree.leaves(op(*xs, **dict(params)))[0]).real
    return jax.jit(jax.grad(total, floating))


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize(("op", "point"), POINTS)
def test_edge_point(op, point, bits):
    arrays, rtol = arrays_of(op, point, bits), {32: 1e-6, 64: 1e-14}[bits]
    function = functools.partial(op, **point.params)
    run = in_float64 if bits == 64 else lambda f: f
    values = run(function)(*arrays)
    for actual, expected in zip(*(v if isinstance(v, tuple) else (v,) for v in (values, point.value)), strict=True):
        assert_same(actual, expected, rtol, signs=op._declared.inputs.elementwise)
    if point.grad is not None:
        floating = tuple(i for i, x in enumerate(arrays) if x.dtype.kind in "fc")
        grads = run(gradient_of(op, tuple(point.params.items()), floating))(*arrays)
        for actual, expected in zip(grads, point.grad if len(floating) > 1 else (point.grad,), strict=True):
            assert_same(actual, expected, rtol, signs=False)


@pytest.mark.parametrize(("op", "point"), [each for each in POINTS if each.values[0]._declared.inputs.elementwise])
def test_edge_point_of_the_exact_form(op, point):
    arrays, function = arrays_of(op, point, 64), functools.partial(op, **point.params)
    floating = tuple(i for i, x in enumerate(arrays) if x.dtype.kind in "fc")
    gradient = jax.grad(lambda *xs: function(*xs).sum().real, floating)
    value, grads = exact_results(lambda *xs: (function(*xs), gradient(*xs)), *(x[None] for x in arrays))
    assert value.is_known.all()
    assert_same(value.nearest[0], point.value, 1e-14, signs=True)
    if point.grad is not None:
        for actual, expected in zip(grads, point.grad if len(floating) > 1 else (point.grad,), strict=True):
            assert actual.is_known.all()
            assert_same(actual.nearest[0], expected, 1e-14, signs=False)
