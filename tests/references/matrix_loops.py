"""Linear algebra, scaled and grouped products, and Fourier transforms in mpmath."""

import itertools

import mpmath as mp
import numpy as np


def as_array(matrix):
    return np.array(matrix.tolist(), object)


def each_matrix(of_one):
    def loop(a, **params):
        if a.ndim == 2:
            return of_one(a, **params)
        results = [loop(one, **params) for one in a]
        if isinstance(results[0], tuple):
            return tuple(np.array(parts, object) for parts in zip(*results, strict=True))
        return np.array(results, object)

    return loop


@each_matrix
def inv(a):
    return as_array(mp.inverse(mp.matrix(a)))


def solve_triangular(a, b, upper):
    return inv(np.triu(a) if upper else np.tril(a)) @ b


@each_matrix
def cholesky(a, upper):
    lower = as_array(mp.cholesky(mp.matrix((a + a.T) / 2)))
    return lower.T if upper else lower


@each_matrix
def det(a):
    """Leibniz's formula, which divides by nothing."""
    sign = lambda order: (-1) ** sum(i > j for i, j in itertools.combinations(order, 2))
    rows = list(range(len(a)))
    return mp.fsum(sign(order) * mp.fprod(a[rows, order]) for order in itertools.permutations(rows))


@each_matrix
def slogdet(a):
    volume = det(a)
    return mp.sign(volume), mp.log(abs(volume))


@each_matrix
def qr(a):
    """Gram-Schmidt."""
    columns = []
    for column in a.T[: min(a.shape)]:
        rest = column - sum(q * mp.fdot(q, column) for q in columns)
        columns.append(rest / mp.sqrt(mp.fdot(rest, rest)))
    return np.array(columns).T, np.triu(np.array(columns) @ a)


@each_matrix
def eigh(a):
    values, vectors = mp.eigsy(mp.matrix((a + a.T) / 2))
    return as_array(values).ravel(), as_array(vectors)


@each_matrix
def svd(a):
    u, values, vh = mp.svd_r(mp.matrix(a))
    return as_array(u), as_array(values).ravel(), as_array(vh)


def block_length(length, count):
    """The power of two that gives so many blocks, or else an even share."""
    powers = [2**n for n in range(length.bit_length() + 1) if len(range(0, length, 2**n)) == count]
    return powers[0] if powers else length // count


def dequantize(elements, scales):
    scales, y = np.array(scales, object, ndmin=elements.ndim), elements.copy()
    blocks = list(map(block_length, elements.shape, scales.shape))
    for place in np.ndindex(y.shape):
        y[place] *= scales[tuple(i // block for i, block in zip(place, blocks, strict=True))]
    return y


def grouped_matmul(x, w, sizes):
    y = np.zeros((len(x), w.shape[2]), object)
    for row, group in enumerate(group for group, size in enumerate(sizes) for _ in range(size)):
        y[row] = x[row] @ w[group]
    return y


def dft(row, n, sign, norm):
    """Terms beyond the row are zeros. The sign is -1 for the forward transform."""
    unscaled = "backward" if sign < 0 else "forward"
    divisor = mp.sqrt(n) if norm == "ortho" else 1 if norm == unscaled else n
    term = lambda k: mp.fsum(x * mp.expjpi(mp.mpf(2 * sign * j * k) / n) for j, x in enumerate(row[:n]))
    return [term(k) / divisor for k in range(n)]


def irfft(row, n, norm):
    n = n or 2 * (len(row) - 1)
    padded = [*row, *[0] * n]
    spectrum = [padded[k] if 2 * k <= n else mp.conj(padded[n - k]) for k in range(n)]
    return [mp.re(x) for x in dft(spectrum, n, 1, norm)]


# Of one row each.
TRANSFORMS = {
    "fft": lambda row, n, norm: dft(row, n or len(row), -1, norm),
    "ifft": lambda row, n, norm: dft(row, n or len(row), 1, norm),
    "rfft": lambda row, n, norm: dft(row, n or len(row), -1, norm)[: (n or len(row)) // 2 + 1],
    "irfft": irfft,
}
MATRIX_LOOPS = {
    "inv": inv,
    "solve": lambda a, b: inv(a) @ b,
    "solve_triangular": solve_triangular,
    "cholesky": cholesky,
    "det": det,
    "slogdet": slogdet,
    "qr": qr,
    "eigh": eigh,
    "svd": svd,
    "dequantize": dequantize,
    "scaled_matmul": lambda a, b, a_scales, b_scales: dequantize(a, a_scales) @ dequantize(b, b_scales),
    "grouped_matmul": grouped_matmul,
}
