"""Subjects in jaxlie. Rotations are well short of half a turn, where the logarithm jumps."""

import jaxlie
from jaxlie import SE2, SE3, SO2, SO3

from benchmarks.outside_rules.examples import between, normal, unit_rows
from benchmarks.outside_rules.subject import functions_of, in_part, written

ANGLE, THREE, SIX = between(-1, 1), between(-0.8, 0.8, 3), between(-0.8, 0.8, 6)
f = functions_of("jaxlie")


def composed(name, fn, *args):
    return written(f"jaxlie.{name}", fn, *args, needs=[f"jaxlie.{name}"])


SUBJECTS = [
    f("SO2.from_radians", ANGLE),
    composed("SO2.apply", lambda angle, x: SO2.from_radians(angle).apply(x), ANGLE, normal(2)),
    composed("SO2.log", lambda angle: SO2.from_radians(angle).log(), ANGLE),
    f("SE2.exp", THREE),
    composed("SE2.log", lambda x, y, angle: SE2.from_xy_theta(x, y, angle).log(), normal(), normal(), ANGLE),
    composed("SE2.adjoint", lambda v: SE2.exp(v).adjoint(), THREE),
    f("SO3.exp", THREE),
    f("SO3.from_rpy_radians", ANGLE, ANGLE, ANGLE),
    composed("SO3.log", lambda u, v: (SO3.exp(u) @ SO3.exp(v)).log(), THREE, THREE),
    composed("SO3.as_matrix", lambda q: SO3(q).as_matrix(), unit_rows(4)),
    composed("SO3.from_matrix", lambda v: SO3.from_matrix(SO3.exp(v).as_matrix()), THREE),
    composed("SO3.as_rpy_radians", lambda v: SO3.exp(v).as_rpy_radians(), THREE),
    composed("SO3.apply", lambda q, x: SO3(q).apply(x), unit_rows(4), normal(5, 3)),
    composed("SO3.normalize", lambda q: SO3(q).normalize(), normal(4)),
    f("SE3.exp", SIX),
    composed("SE3.log", lambda u, v: (SE3.exp(u) @ SE3.exp(v)).log(), SIX, SIX),
    composed("SE3.inverse", lambda v: SE3.exp(v).inverse().as_matrix(), SIX),
    composed("SE3.jlog", lambda v: SE3.exp(v).jlog(), SIX),
    composed("manifold.rplus", lambda u, v: jaxlie.manifold.rplus(SE3.exp(u), v), SIX, SIX),
    composed("manifold.rminus", lambda u, v: jaxlie.manifold.rminus(SO3.exp(u), SO3.exp(v)), THREE, THREE),
]
SUBJECTS += in_part(
    2,
    [
        f("SO3.from_x_radians", ANGLE),
        composed("SO2.as_matrix", lambda angle: SO2.from_radians(angle).as_matrix(), ANGLE),
        composed("SE2.apply", lambda v, x: SE2.exp(v).apply(x), THREE, normal(4, 2)),
        composed("SE2.jlog", lambda v: SE2.exp(v).jlog(), THREE),
        composed("SO3.jlog", lambda v: SO3.exp(v).jlog(), THREE),
        composed("SO3.compute_yaw_radians", lambda v: SO3.exp(v).compute_yaw_radians(), THREE),
        composed("SE3.adjoint", lambda v: SE3.exp(v).adjoint(), SIX),
        composed("SE3.apply", lambda v, x: SE3.exp(v).apply(x), SIX, normal(4, 3)),
    ],
)
