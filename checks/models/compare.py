"""`compare`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checks.core.errors import UsageError, needing_room
from checks.core.formats import parse_precision
from checks.frameworks.subjects import subjects_of
from checks.models.comparing import outcome_of
from checks.models.comparison import Comparison, comparison_of
from checks.models.pair import Pair

_ORDERS = (0, 1, 2)


def compare(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    order: int = 1,
    precision: str | None = None,
    names: Mapping[str, str] | None = None,
) -> Comparison:
    """Say whether two models differ by more than rounding explains, and name the first layer that is wrong by itself.

    Each is a PyTorch or JAX function or module, and is called with `*args, **kwargs`. They may differ in dtype, device,
    compilation or fused layers. `order` is 0 for values alone, 1 for gradients too, and 2 for second derivatives.
    `precision` declares reduced precision that the candidate's dtypes do not show, such as "tf32". `names` maps paths
    of the candidate's modules to the reference's, where neither path nor order and shape tell.
    """
    declared = parse_precision(precision)
    if order not in _ORDERS:
        raise UsageError(f"`order` must be 0 (values), 1 (gradients too) or 2 (second derivatives), not {order!r}.")
    if names is not None and not _maps_paths(names):
        raise UsageError('`names` must map the candidate\'s paths to the reference\'s, as in {"blocks": "h"}.')
    ours, theirs = subjects_of({"The candidate": candidate, "The reference": reference}, args, kwargs)
    ours.adapt_to(theirs)
    theirs.adapt_to(ours)
    with contextlib.closing(ours), needing_room("The comparison"), np.errstate(all="ignore"):
        outcome = outcome_of(Pair(ours, theirs, declared, names or {}), int(order))
    return comparison_of(outcome, f"{ours.name} against {theirs.name}")


def _maps_paths(names: Any) -> bool:
    return isinstance(names, Mapping) and all(isinstance(path, str) for pair in names.items() for path in pair)
