"""Subjects in `jax.scipy`. A parameter that JAX does not differentiate is given as a Python number."""

import jax.numpy as jnp
from jax.scipy import interpolate, linalg, ndimage, signal, stats
from jax.scipy.sparse import linalg as iterative
from jax.scipy.spatial import transform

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
    probabilities,
    rising,
    symmetric,
    triangular,
    unit_rows,
)
from benchmarks.outside_rules.subject import functions_of, in_part, written

REAL, POSITIVE, FRACTION = normal(6), positive(6), fraction(6)
LOC, SCALE = normal(6, scale=0.5), between(0.8, 2, 6)
ABOVE_LOC, COUNT = between(2, 5, 6), integers(1, 6, 6)
TOLERANCE = 1e-5


def composed(name, fn, *args, **options):
    return written(f"jax.scipy.{name}", fn, *args, **options)


def special_functions():
    f = functions_of("jax.scipy.special")
    for name in ["dawsn", "erf", "erfc", "erfcx", "expit", "fresnel", "i0", "i0e", "i1", "i1e", "log_ndtr", "ndtr"]:
        yield f(name, REAL)
    for name in ["digamma", "entr", "exp1", "expi", "factorial", "gamma", "gammaln", "loggamma", "sici"]:
        yield f(name, POSITIVE)
    for name in ["beta", "betaln", "gammainc", "gammaincc", "kl_div", "poch", "rel_entr"]:
        yield f(name, POSITIVE, POSITIVE)
    for name in ["log_softmax", "logsumexp", "softmax"]:
        yield f(name, normal(3, 5), axis=-1)
    yield f("logsumexp:weighted", normal(3, 5), axis=-1, b=positive(3, 5))
    yield f("bessel_jn", between(4, 8, 6), v=2, n_iter=20)
    yield f("betainc", 2.5, 1.5, FRACTION)
    yield f("boxcox", POSITIVE, between(0.3, 2, 6))
    yield f("boxcox1p", POSITIVE, between(0.3, 2, 6))
    yield f("erfinv", between(-0.9, 0.9, 6))
    yield f("expn", 2, POSITIVE)
    yield f("hyp1f1", POSITIVE, POSITIVE, between(0.2, 2, 6))
    yield f("hyp2f1", between(0.5, 1.5, 6), between(0.5, 1.5, 6), between(3.2, 4, 6), between(0.1, 0.7, 6))
    yield f("logit", FRACTION)
    yield f("multigammaln", between(2, 5, 6), 3)
    yield f("ndtri", FRACTION)
    yield f("owens_t", REAL, POSITIVE)
    yield f("polygamma", 1, POSITIVE)
    yield f("sph_harm_y", given([1, 2, 3]), given([0, 1, 2]), between(0.4, 2.7, 3), between(0.2, 6, 3), n_max=3)
    yield f("spence", FRACTION)  # JAX's gradient is NaN between 1 and 2
    yield f("xlog1py", REAL, POSITIVE)
    yield f("xlogy", REAL, POSITIVE)
    yield f("zeta", between(2, 4, 6), POSITIVE)


def distributions():
    f = functions_of("jax.scipy.stats")
    for name in [
        *("cauchy.cdf", "cauchy.logpdf", "gumbel_l.logsf", "gumbel_r.cdf", "laplace.cdf", "laplace.logpdf"),
        *("logistic.logpdf", "logistic.sf", "norm.cdf", "norm.logcdf", "norm.logpdf", "norm.logsf", "norm.pdf"),
    ]:
        yield f(name, REAL, LOC, SCALE)
    for name in ["cauchy.ppf", "expon.ppf", "logistic.isf", "logistic.ppf", "norm.ppf"]:
        yield f(name, FRACTION, LOC, SCALE)
    for name in ["chi2.cdf", "chi2.logpdf", "gamma.cdf", "gamma.logpdf", "gamma.logsf"]:
        yield f(name, POSITIVE, between(1, 4, 6))
    yield f("bernoulli.logpmf", integers(0, 2, 6), FRACTION)
    yield f("beta.cdf", FRACTION, 2.0, 3.5)
    yield f("beta.logpdf", FRACTION, POSITIVE, POSITIVE)
    yield f("betabinom.logpmf", COUNT, 8, POSITIVE, POSITIVE)
    yield f("binom.logpmf", COUNT, 8, FRACTION)
    yield f("dirichlet.logpdf", probabilities(4), positive(4))
    yield f("expon.logcdf", ABOVE_LOC, LOC, SCALE)
    yield f("expon.logpdf", ABOVE_LOC, LOC, SCALE)
    yield f("gennorm.cdf", REAL, between(1.2, 3, 6))
    yield f("gennorm.logpdf", REAL, between(1.2, 3, 6))
    yield f("geom.logpmf", COUNT, FRACTION)
    yield f("multinomial.logpmf", given([2, 1, 4, 3]), 10, probabilities(4))
    yield f("multivariate_normal.logpdf", normal(5, 3), normal(3), positive_definite(3))
    yield f("nbinom.logpmf", COUNT, POSITIVE, FRACTION)
    yield f("pareto.logpdf", ABOVE_LOC, POSITIVE)
    yield f("poisson.cdf", COUNT, POSITIVE)
    yield f("poisson.entropy", POSITIVE)
    yield f("poisson.logpmf", COUNT, POSITIVE)
    yield f("sem", normal(6, 3))
    yield f("t.logpdf", REAL, between(2, 8, 6), LOC, SCALE)
    yield f("truncnorm.cdf", between(-0.8, 0.8, 6), between(-2, -1, 6), between(1, 2, 6))
    yield f("truncnorm.logpdf", between(-0.8, 0.8, 6), between(-2, -1, 6), between(1, 2, 6))
    yield f("uniform.logpdf", between(0.2, 0.8, 6), between(-1, 0, 6), between(2, 3, 6))
    yield f("vonmises.logpdf", between(-3, 3, 6), POSITIVE)
    yield f("wrapcauchy.logpdf", between(0.3, 6, 6), FRACTION)
    yield composed("stats.gaussian_kde", lambda data, x: stats.gaussian_kde(data)(x), normal(2, 12), normal(2, 4))


def linear_algebra():
    f, square, sides = functions_of("jax.scipy.linalg"), full_rank(4, 4), normal(4, 2)
    for name in ["det", "inv", "lu", "lu_factor", "qr"]:
        yield f(name, square)
    yield f("block_diag", normal(2, 3), normal(2, 2))
    yield f("cholesky", positive_definite(4), lower=True)
    yield f("circulant", REAL)
    yield f("companion", POSITIVE)
    yield f("eigh", symmetric(4))
    yield f("eigh:values", symmetric(4), eigvals_only=True)
    yield f("expm", normal(4, 4, scale=0.5))
    yield f("expm_frechet", normal(3, 3, scale=0.5), normal(3, 3))
    yield f("hankel", normal(4), normal(3))
    yield f("polar", square, method="svd")  # the default method has no backward pass
    yield f("qr:economic", full_rank(5, 3), mode="economic")
    yield f("solve", square, sides)
    yield f("solve:positive", positive_definite(4), sides, assume_a="pos")
    yield f("solve_triangular", triangular(4, "lower"), sides, lower=True)
    yield f("svd", full_rank(5, 3), full_matrices=False)
    yield f("svd:values", full_rank(5, 3), compute_uv=False)
    yield f("toeplitz", normal(4), normal(3))
    yield composed(
        "linalg.cho_solve", lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b), positive_definite(4), sides
    )
    yield composed("linalg.lu_solve", lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b), square, sides)


def iterative_solvers():
    def solver(name):
        return lambda a, b: getattr(iterative, name)(a, b, tol=TOLERANCE)[0]

    for name, matrix in {"bicgstab": dominant(5), "cg": positive_definite(5), "gmres": dominant(5)}.items():
        path = f"jax.scipy.sparse.linalg.{name}"
        yield written(path, solver(name), matrix, normal(5), needs=[path], precision=TOLERANCE)


def signals():
    f = functions_of("jax.scipy")
    yield f("signal.convolve", normal(12), normal(4), mode="same")
    yield f("signal.convolve2d", normal(6, 5), normal(3, 3))
    yield f("signal.correlate", normal(12), normal(4))
    yield f("signal.correlate2d", normal(6, 5), normal(3, 2), mode="valid")
    yield f("signal.csd", normal(32), normal(32), nperseg=8)
    yield f("signal.detrend", normal(2, 10))
    yield f("signal.fftconvolve", normal(12), normal(5))
    yield f("signal.stft", normal(32), nperseg=8)
    yield f("signal.welch", normal(32), nperseg=8)
    yield composed("signal.istft", lambda re, im: signal.istft(re + 1j * im)[1], normal(5, 6), normal(5, 6))
    yield f("fft.dct", normal(3, 8))
    yield f("fft.dctn", normal(4, 6), norm="ortho")
    yield f("fft.idct", normal(3, 7), norm="ortho")
    yield f("fft.idctn", normal(4, 6))


def grids():
    def resampled(image, points):
        return ndimage.map_coordinates(image, list(points), order=1)

    def interpolated(values, points):
        return interpolate.RegularGridInterpolator((jnp.linspace(0, 1, 4), jnp.linspace(0, 1, 5)), values)(points)

    yield functions_of("jax.scipy")("integrate.trapezoid", normal(3, 7), rising(7))
    yield composed("ndimage.map_coordinates", resampled, normal(5, 5), between(0.2, 3.8, 2, 6))
    yield composed("interpolate.RegularGridInterpolator", interpolated, normal(4, 5), fraction(6, 2))


def rotations():
    def rotation(vector):
        return transform.Rotation.from_rotvec(vector)

    def f(name, fn, *args):
        return composed(f"spatial.transform.{name}", fn, *args)

    def slerp(vectors, times):
        return transform.Slerp.init(jnp.array([0.0, 1.0]), rotation(vectors))(times).as_quat()

    vector = between(-0.7, 0.7, 3)
    yield f("Rotation.apply", lambda v, x: rotation(v).apply(x), vector, normal(4, 3))
    yield f("Rotation.as_euler", lambda v: rotation(v).as_euler("xyz"), vector)
    yield f("Rotation.from_euler", lambda a: transform.Rotation.from_euler("zyx", a).as_rotvec(), vector)
    yield f("Rotation.from_quat", lambda q: transform.Rotation.from_quat(q).as_matrix(), unit_rows(4))
    yield f("Rotation.magnitude", lambda u, v: (rotation(u) * rotation(v).inv()).magnitude(), vector, vector)
    yield f("Slerp", slerp, between(-0.7, 0.7, 2, 3), fraction(4))


def third_part():
    f = functions_of("jax.scipy")
    yield f("special.comb", between(5, 8, 6), between(1, 3, 6))
    yield f("special.wofz", REAL)
    yield f("linalg.convolution_matrix", normal(4), 5)
    yield f("linalg.fiedler", rising(5))
    yield f("linalg.fiedler_companion", positive(5))
    yield f("linalg.leslie", positive(4), fraction(3))
    for name in ["cauchy.logsf", "laplace.pdf", "logistic.cdf", "norm.sf"]:
        yield f(f"stats.{name}", REAL, LOC, SCALE)
    for name in ["cauchy.isf", "norm.isf"]:
        yield f(f"stats.{name}", FRACTION, LOC, SCALE)
    for name in ["chi2.sf", "gamma.pdf"]:
        yield f(f"stats.{name}", POSITIVE, between(1, 4, 6))
    for side in "lr":  # JAX raises for a gradient in their scale
        yield f(f"stats.gumbel_{side}.logpdf", REAL, LOC, 1.5)
    yield f("stats.beta.logsf", FRACTION, 2.0, 3.5)
    yield f("stats.pareto.cdf", ABOVE_LOC, POSITIVE)
    yield f("stats.t.pdf", REAL, between(2, 8, 6), LOC, SCALE)
    yield f("stats.truncnorm.logsf", between(-0.8, 0.8, 6), between(-2, -1, 6), between(1, 2, 6))
    yield f("stats.vonmises.pdf", between(-3, 3, 6), POSITIVE)


GROUPS = special_functions, distributions, linear_algebra, iterative_solvers, signals, grids, rotations
SUBJECTS = [subject for group in GROUPS for subject in group()]
SUBJECTS += in_part(2, third_part())
