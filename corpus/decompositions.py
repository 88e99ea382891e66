"""Linear systems, factorisations and Fourier transforms."""

import math

import jax.numpy as jnp
import torch

import refops
from corpus._parts import manual
from corpus.entry import planted


def _solved(method, a, b):
    """`method(a, columns)` on arrays with the same leading axes, with the adjoint system as its backward."""

    def forward(a, columns):
        x = method(a, columns)

        def pullback(g):
            adjoint = method(a.mT, g)
            return -adjoint @ x.mT, adjoint

        return x, pullback

    columns = b[:, None] if b.ndim == 1 else b
    leading = torch.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    x = manual(forward, a.expand(*leading, -1, -1), columns.expand(*leading, -1, -1))
    return x[..., 0] if b.ndim == 1 else x


@planted(refops.solve, "The elimination never exchanges rows, so a small pivot ruins it.")
def solve_without_pivoting(a, b, *, fault):
    def eliminate(a, columns):
        order, rows = a.shape[-1], torch.cat([a, columns], -1)
        for i in range(order - 1):
            rest = rows[..., i:, i:]
            if not fault:
                best = rest[..., :1].abs().argmax(-2, keepdim=True).expand_as(rest[..., :1, :])
                pivot_row = rest.gather(-2, best)
                rest.scatter_(-2, best, rest[..., :1, :].clone())
                rest[..., :1, :] = pivot_row
            rest[..., 1:, 1:] -= rest[..., 1:, :1] / rest[..., :1, :1] * rest[..., :1, 1:]
        return torch.linalg.solve_triangular(rows[..., :order].triu(), rows[..., order:], upper=True)

    return _solved(eliminate, a, b)


@planted(refops.solve, "It solves the normal equations, which square the condition number.")
def solve_by_normal_equations(a, b, *, fault):
    def method(a, columns):
        a, columns = (a.mT @ a, a.mT @ columns) if fault else (a, columns)
        return torch.linalg.solve_ex(a, columns).result

    return _solved(method, a, b)


@planted(refops.qr, "Classical Gram-Schmidt loses orthogonality with the square of the condition number.")
def qr_classical_gram_schmidt(a, *, fault):
    if not fault:
        return tuple(torch.linalg.qr(a))
    q = a[..., :0]
    for i in range(min(a.shape[-2:])):
        column = a[..., i : i + 1] - q @ (q.mT @ a[..., i : i + 1])
        length = torch.linalg.vector_norm(column, dim=-2, keepdim=True)
        q = torch.cat([q, column / torch.where(length == 0, 1, length)], -1)
    return q, (q.mT @ a).triu()


def _cofactors(a):
    u, values, vh = torch.linalg.svd(a)
    others = torch.where(torch.eye(a.shape[-1], dtype=torch.bool, device=a.device), 1, values[..., None, :].double())
    turn = torch.linalg.det(u @ vh).sign()[..., None, None]
    return turn * (u * others.prod(-1).to(a.dtype)[..., None, :]) @ vh


@planted(refops.det, "The gradient is the determinant times the inverse, which is 0 · inf at a singular matrix.")
def det_gradient_nan_if_singular(a, *, fault):
    def forward(a):
        def pullback(g):
            slope = y[..., None, None] * torch.linalg.inv_ex(a).inverse.mT if fault else _cofactors(a)
            return g[..., None, None] * slope

        y = torch.linalg.det(a)
        return y, pullback

    return manual(forward, a)


def _inverse_iteration(values, vectors):
    """Two steps for each eigenvalue, from a start of its own. The shifted systems are solved in the eigenbasis."""
    values, basis = values.double(), vectors.double()
    starts = torch.randn(basis.shape[-2:], generator=torch.Generator().manual_seed(0)).to(basis)
    size = values.abs().amax(-1, keepdim=True)
    values = values / torch.where(size == 0, 1, size)
    found = basis.mT @ starts / (values[..., None] - values[..., None, :] - 1e-7) ** 2
    found = found / torch.linalg.vector_norm(found, dim=-2, keepdim=True)
    return (basis @ found * found.diagonal(0, -2, -1).sign()[..., None, :]).to(vectors.dtype)


@planted(refops.eigh, "Each vector is found by itself, so those of a repeated eigenvalue are not orthogonal.")
def eigh_clusters_not_orthogonalised(a, *, fault):
    values, vectors = torch.linalg.eigh(a / 2 + a.mT / 2)
    if fault:
        vectors = vectors + (_inverse_iteration(values, vectors) - vectors).detach()
    return values, vectors


@planted(refops.eigh, "The column-major vectors of LAPACK are read as row-major.")
def eigh_vectors_transposed(a, *, fault):
    values, vectors = torch.linalg.eigh(a)
    return values, vectors.mT if fault else vectors


@planted(
    refops.irfft,
    "The Nyquist term is doubled like those that have a conjugate partner.",
    framework="jax",
    dtype="complex64",
)
def irfft_doubles_nyquist(x, *, fault):
    first, middle, last = x[..., :1].real, x[..., 1:-1], x[..., -1:].real
    half = jnp.concatenate([first.astype(x.dtype), 2 * middle, (2 * last if fault else last).astype(x.dtype)], -1)
    return jnp.fft.ifft(half, 2 * (x.shape[-1] - 1)).real


@planted(refops.fft, "The twiddle factors of the last radix-2 pass are stored in float16.", dtype="complex64")
def fft_half_precision_twiddles(x, *, fault):
    length = x.shape[-1]
    if not x.numel():
        return x.clone()
    if length % 2:
        return torch.fft.fft(x)
    angles = torch.arange(length // 2, dtype=torch.float64, device=x.device) * (-2 * math.pi / length)
    cos, sin = (table.to(torch.float16 if fault else torch.float32).float() for table in (angles.cos(), angles.sin()))
    even, odd = torch.fft.fft(x[..., 0::2]), torch.fft.fft(x[..., 1::2]) * torch.complex(cos, sin)
    return torch.cat([even + odd, even - odd], -1)
