"""Holds a Spec to the sizes that the user allows each dimension."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from checks.core.errors import UsageError, unknown
from checks.core.spec import Spec
from checks.truth.dimensions import ANY_SIZE, following

Fit = Callable[[dict[str, int]], dict[str, int]]

_GROUPS = ("batch", "along", "others", "widths")  # the fields of a Spec that name the dimensions that vary


def with_sizes(spec: Spec, given: Any, aliases: Mapping[str, str]) -> Spec:
    """Held to the user's `sizes`. `aliases` are further names for its dimensions."""
    if not isinstance(given, Mapping):
        raise UsageError(f'`sizes` must be a dict such as {{"K": (64, 128)}}, not {type(given).__name__}.')

    def known(name: Any) -> str:
        if name not in aliases and name not in spec.sizes:
            raise unknown(
                "dimension", name, [*spec.sizes], f"Name it with `arg`, or take one of {', '.join(spec.sizes)}"
            )
        return aliases.get(name, name)

    follows = {known(name): (known(own), Fraction(1)) for name, own in given.items() if isinstance(own, str)}
    allowed = {known(name): _in_order(name, own) for name, own in given.items() if not isinstance(own, str)}
    groups = {name: tuple(own for own in getattr(spec, name) if own not in follows) for name in _GROUPS}
    fit = functools.partial(_then_following, spec.fit, follows) if follows else spec.fit
    return dataclasses.replace(spec, allowed={**spec.allowed, **allowed}, listed=tuple(allowed), fit=fit, **groups)  # type: ignore[arg-type]


def _then_following(fit: Fit | None, follows: Mapping[str, tuple[str, Fraction]], sizes: dict[str, int]) -> Any:
    fitted = fit(sizes) if fit else {}
    return fitted | following(follows, sizes | fitted)


def _in_order(name: str, given: Any) -> Sequence[int]:
    if isinstance(given, range):
        sizes: Sequence[Any] = given if given.step > 0 else given[::-1]
    else:
        sizes = list(given) if isinstance(given, Iterable) else [given]
        is_whole = all(hasattr(n, "__index__") for n in sizes)
        sizes = sorted(set(map(int, sizes))) if is_whole else []
    if not sizes or not 0 <= sizes[0] <= sizes[-1] <= ANY_SIZE:
        raise UsageError(
            f"Cannot read {given!r} as the sizes of {name}. Give whole numbers, as in (64, 128), or a range."
        )
    return sizes
