"""Subjects in `jax.lax`."""

import jax.numpy as jnp
from jax import lax

from benchmarks.outside_rules.examples import (
    between,
    dominant,
    full_rank,
    given,
    integers,
    normal,
    positive,
    triangular,
)
from benchmarks.outside_rules.subject import functions_of, in_part, written

X, ROW, IMAGES = normal(3, 5), normal(5), normal(2, 2, 5, 5)
f = functions_of("jax.lax")


def composed(name, fn, *args):
    return written(f"jax.lax.{name}", fn, *args, needs=[f"jax.lax.{name}"])


def step(state, x):
    return jnp.tanh(0.7 * state + x)


def scanned(state, xs):
    return lax.scan(lambda state, x: (step(state, x), state * x), state, xs)


def recurrence(factors, terms):
    return lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (factors, terms))


def pooled(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")


def scattered(name):
    def scatter(x, indices, updates):
        return getattr(lax, name)(
            x, indices, updates, lax.ScatterDimensionNumbers((1,), (0,), (0,)), unique_indices=True
        )

    return composed(name, scatter, X, given([[2], [0]]), normal(2, 5))


def solved(a, b):
    return lax.custom_linear_solve(
        lambda x: a @ x, b, lambda _, b: jnp.linalg.solve(a, b), lambda _, b: jnp.linalg.solve(a.T, b)
    )


SUBJECTS = in_part(
    2,
    [
        *(f(name, X, axis=1) for name in ["cumlogsumexp", "cummax", "cummin"]),
        *(scattered(name) for name in ["scatter_add", "scatter_max", "scatter_mul"]),
        f("batch_matmul", normal(2, 3, 4), normal(2, 4, 2)),
        f("clamp", between(-1, -0.3, 3, 5), X, between(0.3, 1, 3, 5)),
        f("conv_general_dilated", IMAGES, normal(3, 2, 2, 2), (1, 1), "SAME", rhs_dilation=(2, 2)),
        f("conv_general_dilated_patches", IMAGES, (2, 2), (2, 2), "VALID"),
        f("conv_transpose", normal(2, 4, 4, 2), normal(3, 3, 2, 2), (2, 2), "SAME"),
        f("dot_general", X, normal(4, 5), (((1,), (1,)), ((), ()))),
        f("dynamic_slice", X, (1, 2), (2, 2)),
        f("dynamic_update_slice", X, normal(2, 2), (1, 2)),
        f("integer_pow", positive(3, 5), -3),
        f("pad", X, normal(), ((1, 0, 1), (0, -1, 0))),
        f("rsqrt", positive(3, 5)),
        f("select_n", integers(0, 3, 3, 5), X, X, X),
        f("sort_key_val", X, X),
        f("top_k", X, 2),
        f("linalg.lu", full_rank(5, 3)),
        f("linalg.triangular_solve", triangular(4, "upper"), normal(2, 4)),
        f("linalg.tridiagonal_solve", between(-1, 1, 5), between(3, 4, 5), between(-1, 1, 5), normal(5, 2)),
        composed("associative_scan", recurrence, between(0.3, 0.9, 6), normal(6)),
        composed("cond", lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.square, x), ROW),
        composed("custom_linear_solve", solved, dominant(4), normal(4)),
        composed("fori_loop", lambda state, x: lax.fori_loop(0, 4, lambda _, state: step(state, x), state), ROW, ROW),
        composed("map", lambda xs: lax.map(lambda x: x * jnp.sin(x).sum(), xs), X),
        composed("reduce_window", pooled, IMAGES),
        composed("scan", scanned, ROW, X),
        composed("switch", lambda i, x: lax.switch(i, [jnp.sin, jnp.tanh, jnp.exp], x), given(1), ROW),
    ],
)
