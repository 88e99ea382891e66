"""Reads `checks.arg` among the arguments of `assert_gradients`."""

from collections.abc import Mapping
from typing import Any

import jax

from checks.cases.domains import has_structure
from checks.core.domains import Domain
from checks.core.errors import UsageError
from checks.core.markers import Described, OneOf
from checks.frameworks.model import Model


def plain(arguments: Any) -> tuple[Any, dict[int, Domain]]:
    """The arguments with their examples in place of the descriptions, and the domain of each by its identity."""
    leaves = jax.tree.leaves(arguments)
    if any(isinstance(x, OneOf) for x in leaves):
        raise UsageError("`one_of` is for `verify`. Call assert_gradients once with each of the values.")
    described = [x for x in leaves if isinstance(x, Described)]
    if described:
        arguments = jax.tree.map(lambda x: x.example if isinstance(x, Described) else x, arguments)
    return arguments, {id(x.example): x.domain for x in described if x.domain}


def inside(model: Model, domains: Mapping[int, Domain]) -> Model:
    """It gets its arrays inside these domains. One that lies outside is refused: that would be another point."""
    model = model.with_domains(domains) if domains else model
    for leaf in model.call.arrays:
        domain = leaf.domain
        if not domain.declared:
            continue
        (x,) = model.without(set(model.call.names) - {leaf.name}).given_arrays()
        low, high = (x.dtype.type(bound) for bound in (domain.low, domain.high))
        is_outside = x.dtype.kind != "c" and ((x < low) | (x > high)).any()
        can_tell = (
            domain.structure and x.any() and min(x.shape[-2:] if domain.structure.is_of_a_matrix else x.shape[-1:]) > 1
        )
        if is_outside or (domain.structure and can_tell and not has_structure(x, domain.structure)):
            raise UsageError(f"{leaf.name} is declared with {domain.keywords()}, but is not so. Pass an array that is.")
    return model
