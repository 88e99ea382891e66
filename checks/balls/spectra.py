"""Eigenvalues of Hermitian matrices and singular values, with their vectors, for arrays of balls.

A vector has no one right sign or phase, so it gets that of `plain`, which is the framework's own result in float64.
"""

import numpy as np
from flint import acb, acb_mat, arb, ctx

from checks.balls.arrays import UNKNOWN, each, holds
from checks.balls.matrices import conjugate, for_each_matrix

_LOST_BITS = 32  # a generous bound for the QR algorithm, which is right for a matrix that is a few roundings off


def _eigen(a: np.ndarray, plain: np.ndarray | None) -> list[np.ndarray]:
    """Of one matrix, in rising order. If two values cannot be told apart, no vector is known."""
    order, a, unknown = len(a), each(acb, a), np.full(a.shape, UNKNOWN)
    if not holds(acb.is_finite, a).all():
        return [unknown[0], unknown]
    values, vectors = acb_mat(each(acb.mid, a).tolist()).eig(right=True, algorithm="approx")
    # By Weyl's inequality, no value moves by more than the norm of what the matrix is off by.
    error = (each(acb.rad, a).sum() + each(abs, a).sum() * order * arb(2) ** (_LOST_BITS - ctx.prec)).upper()
    rising = sorted(range(order), key=lambda i: values[i].real.mid())
    values = np.array([arb(values[i].real.mid(), error) for i in rising])
    gaps = np.diff(values)
    if plain is None or not holds(lambda gap: gap > 2 * error, gaps).all():
        return [values, unknown]
    vectors = each(acb.mid, np.array(vectors.tolist())[:, rising])
    phases = (conjugate(vectors) * each(acb, plain)).sum(0)
    vectors = vectors * phases / each(abs, phases) / each(arb.sqrt, (each(abs, vectors) ** 2).sum(0))
    angle = arb(0, 4 * error * (1 / gaps).sum())  # by the theorem of Davis and Kahan
    return [values, vectors + acb(angle, angle)]


def _like(balls: np.ndarray, plain: np.ndarray) -> np.ndarray:
    return balls if np.iscomplexobj(plain) else each(lambda z: z.real, balls)


def eigh(a: np.ndarray, is_lower: bool, plain: np.ndarray | None) -> list[np.ndarray]:
    """The values and the vectors, from one half of each matrix. Without `plain`, the vectors are not known."""
    half = np.tril(a, -1) if is_lower else np.triu(a, 1)
    whole = half + conjugate(half.mT) + each(lambda z: z.real, a) * np.eye(a.shape[-1], dtype=object)
    if plain is None:
        return for_each_matrix(lambda own: _eigen(own, None), whole)
    values, vectors = for_each_matrix(_eigen, whole, plain)
    return [values, _like(vectors, plain)]


def singular_values(a: np.ndarray) -> np.ndarray:
    tall = a if a.shape[-2] >= a.shape[-1] else a.mT
    return _roots(eigh(conjugate(tall.mT) @ tall, True, None)[0])


def _roots(squares: np.ndarray) -> np.ndarray:
    """In falling order. Squaring has cost half of the precision, which is raised until that does no harm."""
    return each(lambda square: square.nonnegative_part().sqrt(), squares[..., ::-1])


def svd(a: np.ndarray, plain_u: np.ndarray, plain_vh: np.ndarray) -> list[np.ndarray]:
    """U, the values and Vᴴ. The further vectors of full matrices are not known, since any would do."""
    if a.shape[-2] < a.shape[-1]:
        v, values, uh = svd(a.mT, plain_vh.mT, plain_u.mT)
        return [uh.mT, values, v.mT]
    squares, v = eigh(conjugate(a.mT) @ a, True, plain_vh.conj().mT[..., ::-1])
    values, v = _roots(squares), v[..., ::-1]
    u = np.full((*v.shape[:-2], *plain_u.shape[-2:]), UNKNOWN)
    u[..., : a.shape[-1]] = a @ v / values[..., None, :]
    return [u, values, conjugate(v.mT)]
