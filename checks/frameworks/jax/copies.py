"""Finds the paths of modules that a transformation has copied, by following a parameter back through the trace."""

from collections.abc import Iterator, Sequence
from typing import Any

from checks.frameworks.jax.markers import label_of
from checks.frameworks.jax.sites import Sites
from checks.frameworks.jax.watched import WatchedJax
from checks.frameworks.layers import Key
from checks.program.step import Tag
from refops.toolkit import FlatJaxpr


def paths_of_copies(program: FlatJaxpr, sites: Sites, call: WatchedJax) -> dict[int, str]:
    """By the numbers of the sites."""
    numbers, found = {key: number for number, key in enumerate(sites.tree.by_key)}, {}
    for key, parameter in _parameters(program, []):
        if (path := call.path_by_array(sites.copies[key], parameter)) is not None:
            found[numbers[key]] = path
    return found


def _parameters(program: FlatJaxpr, arguments: Sequence[Any]) -> Iterator[tuple[Key, Any]]:
    """For each marked parameter, the user's array of which it is a copy, a slice or a cast. It may be None."""
    arrays = dict(enumerate(arguments)) | {slot: value for slot, (value, _) in program.constants.items()}
    for op in program.equations:
        given, label = list(map(arrays.get, op.inputs)), label_of(op.eqn)
        if label and label.is_of_a_copy and not label.crossing.passes:
            yield label.crossing.port.visit, given[1]
        for body in op.bodies:  # a body's arguments are the last operands of its loop or branch
            yield from _parameters(body, given[len(given) - body.arity :])
        if op.bodies:
            arrays |= _passed_through(op, given)
        elif given and (label or Tag.ARRANGES in op.step.tags):
            arrays |= dict.fromkeys(op.outputs, given[0])


def _passed_through(op: Any, given: Sequence[Any]) -> dict[int, Any]:
    """Those results of a loop that its body hands on as it got them."""
    body = op.bodies[-1]
    own = given[len(given) - body.arity :]
    return {slot: own[inner] for slot, inner in zip(op.outputs, body.outputs, strict=True) if inner < body.arity}
