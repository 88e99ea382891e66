"""Subjects in Optimistix: the solution of a small problem, as a function of the problem's parameters."""

import jax.numpy as jnp
import optimistix as optx

from benchmarks.outside_rules.examples import between, given, normal
from benchmarks.outside_rules.subject import in_part, written

TOLERANCE = 1e-5
TARGET, SAMPLES = between(0.5, 2, 3), given([2.03, 1.52, 1.24, 0.93, 0.76, 0.55])


def cubic(y, target):
    return y + 0.2 * y**3 - target


def contraction(y, shift):
    return 0.5 * jnp.cos(y) + shift


def bowl(y, centre):
    return jnp.sum((y - centre) ** 2) + 0.1 * jnp.sum(y**4) + 0.3 * y[0] * y[1]


def misfit(y, samples):
    """Of an exponential decay."""
    return y[0] * jnp.exp(-y[1] * jnp.linspace(0, 2, samples.size)) - samples


def subject(task, solver, problem, start, parameters, **options):
    def solve(y0, parameters):
        method = getattr(optx, solver)(rtol=TOLERANCE, atol=TOLERANCE)
        return getattr(optx, task)(problem, method, y0, parameters, **options).value

    needs = [f"optimistix.{task}", f"optimistix.{solver}"]
    return written(f"optimistix.{task}:{solver}", solve, start, parameters, needs=needs, precision=TOLERANCE)


SUBJECTS = [
    subject("root_find", "Newton", cubic, between(0.8, 1.2, 3), TARGET),
    subject("root_find", "Chord", cubic, between(0.8, 1.2, 3), TARGET),
    subject("root_find", "Bisection", cubic, given(1.0), between(0.5, 2), options={"lower": 0, "upper": 3}),
    subject("fixed_point", "FixedPointIteration", contraction, normal(3), TARGET),
    subject("least_squares", "GaussNewton", misfit, given([1.5, 0.5]), SAMPLES),
    subject("least_squares", "LevenbergMarquardt", misfit, given([1.0, 1.0]), SAMPLES),
    subject("least_squares", "Dogleg", misfit, given([1.0, 1.0]), SAMPLES),
    subject("minimise", "BFGS", bowl, normal(3), TARGET),
    subject("minimise", "LBFGS", bowl, normal(3), TARGET),
    subject("minimise", "NonlinearCG", bowl, normal(3), TARGET),
]
SUBJECTS += in_part(
    2,
    [
        subject("minimise", "DFP", bowl, normal(3), TARGET),
        subject("least_squares", "IndirectLevenbergMarquardt", misfit, given([1.0, 1.0]), SAMPLES),
        subject("fixed_point", "Newton", contraction, between(0.8, 1.2, 3), TARGET),
        subject("root_find", "LevenbergMarquardt", cubic, between(0.8, 1.2, 3), TARGET),
    ],
)
