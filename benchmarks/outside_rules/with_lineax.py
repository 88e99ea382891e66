"""Subjects in Lineax: `linear_solve` with each of its solvers, and with several operators."""

import jax
import lineax as lx

from benchmarks.outside_rules.examples import between, dominant, full_rank, normal, positive_definite, triangular
from benchmarks.outside_rules.subject import in_part, written

TOLERANCE = 1e-5


def solved_by(solver, matrix, tag=None, is_iterative=False, rows=4):
    def solve(a, b):
        operator = lx.MatrixLinearOperator(a, getattr(lx, tag) if tag else ())
        options = {"rtol": TOLERANCE, "atol": TOLERANCE} if is_iterative else {}
        return lx.linear_solve(operator, b, getattr(lx, solver)(**options)).value

    return subject(solver, solve, matrix, normal(rows), precision=TOLERANCE if is_iterative else None)


def subject(solver, fn, *args, **options):
    return written(f"lineax.linear_solve:{solver}", fn, *args, needs=[f"lineax.{solver}"], **options)


def by_default(a, b):
    return lx.linear_solve(lx.MatrixLinearOperator(a), b).value


def diagonal(d, b):
    return lx.linear_solve(lx.DiagonalLinearOperator(d), b, lx.Diagonal()).value


def tridiagonal(d, below, above, b):
    return lx.linear_solve(lx.TridiagonalLinearOperator(d, below, above), b, lx.Tridiagonal()).value


def normal_equations(a, b):
    return lx.linear_solve(lx.MatrixLinearOperator(a), b, lx.Normal(lx.Cholesky())).value


SUBJECTS = [
    subject("AutoLinearSolver", by_default, full_rank(4, 4), normal(4)),
    solved_by("LU", full_rank(4, 4)),
    solved_by("QR", full_rank(6, 3), rows=6),
    solved_by("SVD", full_rank(3, 5), rows=3),
    solved_by("Cholesky", positive_definite(4), "positive_semidefinite_tag"),
    solved_by("Triangular", triangular(4, "upper"), "upper_triangular_tag"),
    subject("Diagonal", diagonal, between(1, 3, 5), normal(5)),
    subject("Tridiagonal", tridiagonal, between(3, 4, 5), between(-1, 1, 4), between(-1, 1, 4), normal(5)),
    subject("Normal", normal_equations, full_rank(6, 3), normal(6)),
    solved_by("CG", positive_definite(4), "positive_semidefinite_tag", is_iterative=True),
    solved_by("BiCGStab", positive_definite(4), is_iterative=True),  # it breaks down on many others in float32
    solved_by("GMRES", dominant(4), is_iterative=True),
    solved_by("LSMR", full_rank(6, 3), is_iterative=True, rows=6),
]


def with_operator(name, make, *args):
    def solve(b, *args):
        return lx.linear_solve(make(*args), b).value

    return written(f"lineax.{name}", solve, normal(4), *args, needs=[f"lineax.{name}"])


def of_function(a):
    return lx.FunctionLinearOperator(lambda x: a @ x + x, jax.ShapeDtypeStruct((4,), a.dtype))


def of_jacobian(x, a):
    return lx.JacobianLinearOperator(lambda x, a: a @ x + 0.2 * x**3, x, a)


def of_product(a, b):
    return lx.MatrixLinearOperator(a) @ lx.MatrixLinearOperator(b)


def with_tag(a):
    return lx.TaggedLinearOperator(lx.MatrixLinearOperator(a), lx.lower_triangular_tag)


SUBJECTS += in_part(
    2,
    [
        with_operator("FunctionLinearOperator", of_function, dominant(4)),
        with_operator("JacobianLinearOperator", of_jacobian, normal(4), dominant(4)),
        with_operator("ComposedLinearOperator", of_product, dominant(4), full_rank(4, 4)),
        with_operator("TaggedLinearOperator", with_tag, triangular(4, "lower")),
    ],
)
