"""The quantities that are checked, as JAX functions. References and JAX kernels share these definitions."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from checks.core.case import Operands, cotangents_for
from checks.core.formats import is_floating
from checks.core.words import Quantity
from checks.frameworks.function import Evaluation


def measure(
    function: Callable[..., list[Any]], quantity: Quantity, operands: Operands, chosen: Sequence[int] = ()
) -> Evaluation:
    """`function` maps the arrays to a flat list.

    GRAD is for the `chosen` arrays, or else every floating one. The others are for those that move.
    """
    arrays, cotangents, tangents = operands
    if quantity is Quantity.VALUE:
        return Evaluation(function(*arrays))
    if quantity is Quantity.GRAD:
        chosen = chosen or [i for i, x in enumerate(arrays) if is_floating(x)]
    else:
        chosen = [i for i, t in enumerate(tangents) if t is not None]
    primals, directions = [arrays[i] for i in chosen], [t for t in tangents if t is not None]

    def floating_and_all(*moved: Any) -> tuple[list[Any], list[Any]]:
        replaced = dict(zip(chosen, moved, strict=True))
        outputs = function(*(replaced.get(i, x) for i, x in enumerate(arrays)))
        return [y for y in outputs if is_floating(y)], outputs

    def gradients_and_values(*moved: Any) -> tuple[list[Any], list[Any]]:
        floating, pull, values = jax.vjp(floating_and_all, *moved, has_aux=True)
        pairs = zip(cotangents_for(floating, cotangents), floating, strict=True)
        return list(pull([g.astype(y.dtype) for g, y in pairs])), values

    if quantity is Quantity.GRAD:
        derivatives, values = gradients_and_values(*primals)
    elif quantity is Quantity.JVP:
        _, derivatives, values = jax.jvp(floating_and_all, primals, directions, has_aux=True)
    else:
        _, pull, values = jax.vjp(gradients_and_values, *primals, has_aux=True)
        derivatives = list(pull(directions))
    return Evaluation(values, derivatives)
