"""Subjects in Diffrax: short solves, as functions of the first state and of the equation's parameters."""

import diffrax as dfx
import jax
import jax.numpy as jnp

from benchmarks.outside_rules.examples import between
from benchmarks.outside_rules.subject import in_part, written

TOLERANCE = 1e-5
STATE, RATES = between(0.5, 1.5, 2), between(0.5, 1.5, 2)


def pendulum(t, y, rates):
    return jnp.stack([y[1], -rates[0] * jnp.sin(y[0]) - 0.3 * rates[1] * y[1]])


def ode(solver, is_adaptive=False, adjoint=None, times=None):
    def solve(y0, rates):
        options = {}
        if is_adaptive:
            options["stepsize_controller"] = dfx.PIDController(rtol=TOLERANCE, atol=TOLERANCE)
        if adjoint:
            options["adjoint"] = getattr(dfx, adjoint)()
        if times:
            options["saveat"] = dfx.SaveAt(ts=jnp.array(times))
        term, method = dfx.ODETerm(pendulum), getattr(dfx, solver)()
        return dfx.diffeqsolve(term, method, 0, 1, 0.125, y0, rates, max_steps=64, **options).ys

    parts = [solver, adjoint] if adjoint else [solver]
    name, needs = f"diffrax.diffeqsolve:{'+'.join(parts)}", [f"diffrax.{part}" for part in parts]
    return written(name, solve, STATE, RATES, needs=needs, precision=TOLERANCE if is_adaptive else None)


def sde(y0, rates):
    path = dfx.VirtualBrownianTree(0, 1, tol=1e-2, shape=(), key=jax.random.key(0))
    terms = dfx.MultiTerm(dfx.ODETerm(pendulum), dfx.ControlTerm(lambda t, y, rates: 0.1 * y, path))
    return dfx.diffeqsolve(terms, dfx.EulerHeun(), 0, 1, 0.125, y0, rates, max_steps=64).ys


SUBJECTS = [
    ode("Euler"),
    ode("Heun", adjoint="DirectAdjoint"),
    ode("Tsit5", is_adaptive=True),
    ode("Dopri5", is_adaptive=True, times=[0.3, 0.6, 1.0]),
    ode("Tsit5", is_adaptive=True, adjoint="BacksolveAdjoint"),
    ode("Kvaerno3", is_adaptive=True),
    ode("Bosh3", times=[0.3, 0.6, 1.0]),
    written("diffrax.diffeqsolve:EulerHeun", sde, STATE, RATES, needs=["diffrax.EulerHeun"]),
]
SUBJECTS += in_part(
    2,
    [
        ode("Midpoint"),
        ode("Ralston", adjoint="DirectAdjoint"),
        ode("ReversibleHeun", times=[0.3, 0.6, 1.0]),
        ode("Dopri8", is_adaptive=True),
    ],
)
