"""`locate`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checks.core.case import Case
from checks.core.formats import is_floating, parse_precision
from checks.core.words import Quantity
from checks.frameworks.model import Model
from checks.frameworks.registry import model_of
from checks.models import births
from checks.models.devices import Runs, on_devices
from checks.models.origin import Origin, fused
from checks.models.recording import record


def locate(fn: Callable[..., Any], *args: Any, devices: Any = None, precision: str | None = None) -> Origin | None:
    """Find the operation that makes a NaN or infinity which reaches the output of `fn(*args)`. None if there is none.

    For a JAX gradient, pass `jax.grad(loss)`. For PyTorch, the backward pass is searched too if an argument or a
    parameter requires a gradient. With two `devices`, the first operation at which they part by more than rounding
    comes first; `precision` declares reduced precision that is meant.
    """
    declared = parse_precision(precision)
    with model_of(fn, args) as whole, np.errstate(all="ignore"):
        model = whole.only_where_wanted()
        models = [model] if devices is None else on_devices(model, devices, (1, 2))
        found = Runs.of(models, with_gradients=any(model.wants_gradient(leaf.value) for leaf in model.call.arrays))
        if len(models) == 2 and any(result._is_fault for result in found.compared(declared)):
            return found.where_they_part(found.quantity, declared)
        last = (found.gradients or found.values)[-1]
        return where_born(models[-1], found.case, found.quantity, [*last.values, *last.derivatives])


def where_born(model: Model, case: Case, quantity: Quantity, outputs: Sequence[np.ndarray | None]) -> Origin | None:
    """`outputs` are those of the function as the user runs it."""
    origin = births.find(record(model, case, quantity), model.definition)
    if origin is None and not all(np.isfinite(y).all() for y in outputs if y is not None and is_floating(y)):
        return fused(model.definition, "every result is finite")
    return origin
