"""The quantities that are checked, as JAX functions. The truth and JAX subjects share these definitions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from checks.dtypes import is_floating

QUANTITIES = {0: ("value",), 1: ("value", "grad", "jvp"), 2: ("value", "grad", "jvp", "grad2")}


def measure(
    function: Callable[..., Any],
    quantity: str,
    arrays: Sequence[Any],
    cotangents: Sequence[Any],
    tangents: Sequence[Any | None],
) -> list[Any]:
    """One quantity as a flat list. There is a cotangent for each floating output, and a tangent or None per array.

    `grad` is the vector-Jacobian product for every floating array, and `grad2` the gradient of <grad, tangents>.
    """
    if quantity == "value":
        return jax.tree.leaves(function(*arrays))
    chosen = [i for i, x in enumerate(arrays) if (is_floating(x) if quantity == "grad" else tangents[i] is not None)]
    primals, directions = [arrays[i] for i in chosen], [t for t in tangents if t is not None]

    def floating_outputs(*moved: Any) -> list[Any]:
        replaced = dict(zip(chosen, moved, strict=True))
        outputs = jax.tree.leaves(function(*(replaced.get(i, x) for i, x in enumerate(arrays))))
        return [y for y in map(jnp.asarray, outputs) if is_floating(y)]

    def pull_back(*moved: Any) -> list[Any]:
        outputs, pull = jax.vjp(floating_outputs, *moved)
        return list(pull([g.astype(y.dtype) for g, y in zip(cotangents, outputs, strict=True)]))

    if quantity == "grad":
        return pull_back(*primals)
    if quantity == "jvp":
        return jax.jvp(floating_outputs, primals, directions)[1]
    return list(jax.vjp(pull_back, *primals)[1](directions))
