"""Subjects in `jax.numpy`, with its `linalg` and `fft`."""

import jax.numpy as jnp

from benchmarks.outside_rules.examples import (
    between,
    dominant,
    fraction,
    full_rank,
    given,
    integers,
    normal,
    positive,
    positive_definite,
    rising,
    symmetric,
)
from benchmarks.outside_rules.subject import functions_of, in_part, written

X, VECTOR, POSITIVE = normal(3, 5), normal(6), positive(3, 5)


def composed(name, fn, *args):
    return written(f"jax.numpy.{name}", fn, *args, needs=[f"jax.numpy.{name}"])


def elementwise():
    f = functions_of("jax.numpy")
    for name in ["abs", "arcsinh", "arctan", "cos", "cosh", "exp", "exp2", "expm1", "sin", "sinc", "sinh", "square"]:
        yield f(name, X)
    for name in ["cbrt", "log", "log10", "log1p", "reciprocal", "sqrt"]:
        yield f(name, POSITIVE)
    for name in ["arccos", "arcsin", "arctanh", "tan"]:
        yield f(name, between(-0.9, 0.9, 3, 5))
    for name in ["copysign", "fmin", "hypot", "logaddexp", "logaddexp2", "maximum"]:
        yield f(name, X, X)
    for name in ["arctan2", "divide", "fmod", "remainder"]:
        yield f(name, X, POSITIVE)
    yield f("arccosh", between(1.3, 4, 6))
    yield f("clip", X, -0.5, 0.8)
    yield f("ldexp", X, integers(-2, 3, 3, 5))
    yield f("power", POSITIVE, X)
    yield f("where", given([True, False, True, True, False]), X, X)


def reductions():
    f = functions_of("jax.numpy")
    for name in ["cumprod", "cumsum", "max", "mean", "median", "nanstd", "prod", "ptp", "sort", "std", "var"]:
        yield f(name, X, axis=-1)
    yield f("average", X, axis=-1, weights=POSITIVE)
    yield f("bincount", integers(0, 4, 6), VECTOR, length=4)
    yield f("corrcoef", normal(3, 8))
    yield f("cov", normal(3, 8))
    yield f("quantile", normal(9), fraction(3))


def arrays():
    f = functions_of("jax.numpy")
    yield f("convolve", normal(9), normal(3))
    yield f("cross", normal(4, 3), normal(4, 3))
    yield f("diff", X, n=2)
    yield f("einsum", "bij,bjk->bik", normal(2, 3, 4), normal(2, 4, 2))
    yield f("gradient", X)
    yield f("interp", between(1, 2, 5), rising(8), normal(8))
    yield f("kron", normal(2, 3), normal(3, 2))
    yield f("matmul", X, normal(5, 4))
    yield f("pad", X, 2, mode="reflect")
    yield f("take_along_axis", X, integers(0, 5, 3, 4), axis=1)
    yield f("unwrap", between(-3, 3, 8))
    yield f("vander", normal(4))
    yield f("geomspace", between(0.5, 1), between(2, 4), 5)
    yield f("poly", normal(4))
    yield f("polyfit", between(-2, 2, 8), normal(8), 2)
    yield f("polyval", normal(4), VECTOR)


def linear_algebra():
    f, square, tall = functions_of("jax.numpy.linalg"), full_rank(4, 4), full_rank(5, 3)
    for name in ["cond", "det", "inv", "slogdet"]:
        yield f(name, square)
    for name in ["norm", "pinv", "qr", "svdvals"]:
        yield f(name, tall)
    yield f("cholesky", positive_definite(4))
    yield f("eigh", symmetric(4))
    yield f("eigvalsh", symmetric(4))
    yield f("matrix_norm", tall, ord="nuc")
    yield f("matrix_power", dominant(3), 3)
    yield f("solve", square, normal(4, 2))
    yield f("svd", tall, full_matrices=False)
    yield f("tensorinv", square, ind=1)
    yield f("vector_norm", X, axis=-1, ord=3)
    yield composed("linalg.lstsq", lambda a, b: jnp.linalg.lstsq(a, b)[0], tall, normal(5))
    yield composed("linalg.multi_dot", lambda *factors: jnp.linalg.multi_dot(factors), X, tall, normal(3, 2))


def transforms():
    f = functions_of("jax.numpy.fft")
    for name in ["fft", "fft2", "fftshift", "hfft", "ifft", "ifftn", "ihfft", "rfft", "rfft2"]:
        yield f(name, normal(4, 6))
    yield composed("fft.irfft", lambda re, im: jnp.fft.irfft(re + 1j * im), X, X)
    yield composed("fft.irfft2", lambda re, im: jnp.fft.irfft2(re + 1j * im), X, X)


GROUPS = elementwise, reductions, arrays, linear_algebra, transforms
SUBJECTS = in_part(2, (subject for group in GROUPS for subject in group()))
