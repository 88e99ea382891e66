"""The arrays inside Equinox and Flax modules. Neither library is imported: their modules are pytrees."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from checks.frameworks.bound import Stored
from refops.toolkit import is_key


def _is_bound_linen(thing: Any) -> bool:
    return hasattr(thing, "unbind") and getattr(thing, "scope", None) is not None


def _tree_of(module: Any) -> Any:
    """The pytree that holds its arrays."""
    return module.unbind()[1] if _is_bound_linen(module) else module


def _is_variable(node: Any) -> bool:
    """Of Flax NNX, whose class says whether it is trained."""
    return any(kind.__name__ == "Variable" and kind.__module__.startswith("flax") for kind in type(node).__mro__)


def _is_parameter(variable: Any) -> bool:
    return any(kind.__name__ == "Param" for kind in type(variable).__mro__)


def leaves_of(module: Any) -> list[Stored]:
    """One for each leaf, array or not."""
    is_linen = _is_bound_linen(module)
    found = []
    for path, node in jax.tree_util.tree_flatten_with_path(_tree_of(module), is_leaf=_is_variable)[0]:
        names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        is_parameter = names.pop(0) == "params" if is_linen else True
        if _is_variable(node):
            is_parameter = _is_parameter(node)
        for x in jax.tree.leaves(node):
            rank, axes = getattr(x, "ndim", 0), None
            if names[-1:] == ["kernel"] and rank > 1 and (is_linen or _is_variable(node)):
                axes = (rank - 1, rank - 2, *range(rank - 2))  # Flax has the outputs last, and the inputs before them
            is_trained = is_parameter and is_numbers(x) and jax.dtypes.issubdtype(x.dtype, np.inexact)
            found.append(Stored(".".join(names), x, is_trained, is_trained, axes))
    return found


def is_numbers(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and not is_key(x)


def is_module(thing: Any) -> bool:
    """Or another pytree that is called, or that Flax NNX writes to in place, such as its random streams."""
    if isinstance(thing, type):
        return False
    if _is_bound_linen(thing):
        return True
    kinds = [kind.__module__ for kind in type(thing).__mro__]
    if not callable(thing) and not any(name.startswith(("flax.nnx", "equinox")) for name in kinds):
        return False
    return jax.tree_util.is_tree_node(type(thing)) and any(hasattr(x, "dtype") for x in jax.tree.leaves(thing))


def with_leaves(module: Any, leaves: Sequence[Any]) -> Any:
    """A copy, with these in the places of its own."""
    tree = jax.tree.unflatten(jax.tree.structure(_tree_of(module)), leaves)
    if not _is_bound_linen(module):
        return tree
    streams = {name: stream.as_jax_rng() for name, stream in module.scope.rngs.items()}
    return module.unbind()[0].bind(tree, rngs=streams, mutable=module.scope.mutable)


def state_in(tree: Any) -> list[bool]:
    """For each leaf, whether it is in a variable that Flax NNX does not train, such as a running mean."""
    found = []
    for node in jax.tree.leaves(tree, is_leaf=_is_variable):
        found += [_is_variable(node) and not _is_parameter(node)] * len(jax.tree.leaves(node))
    return found
