"""Holds a Spec to the sizes that the user, and a kernel's mesh, allow each dimension."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from checks.core.errors import UsageError, unknown
from checks.core.spec import Shapes, Spec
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


def steps_among(spec: Spec, shards: int, divides: Callable[[Shapes], bool]) -> dict[str, int]:
    """For each dimension that a mesh of so many shards splits, the least step between the sizes that it `divides`."""
    if shards == 1:
        return {}
    most = shards**2  # a shard may be split again, as by `all_to_all`
    names = dict.fromkeys(name for group in _GROUPS for name in getattr(spec, group))
    free, start = dataclasses.replace(spec, allowed={}), dict(spec.sizes)
    if not divides(free.shapes()):  # an op's usual sizes, where there are no examples
        start |= {name: math.ceil(start[name] / most) * most for name in names}
    steps = {}
    for name in names:
        allowed = spec.allowed.get(name)
        unit = allowed.step if isinstance(allowed, range) else 1  # the reference may insist on whole blocks
        candidates = [n * unit for n in range(1, most + 1) if most % n == 0]
        step = next((n for n in candidates if divides(free.shapes(start | {name: start[name] + n}))), unit)
        if step > unit:
            steps[name] = step
    return steps


def in_steps(spec: Spec, steps: Mapping[str, int]) -> Spec:
    """Held to sizes that are multiples of these steps."""
    allowed = dict(spec.allowed)
    for name, step in steps.items():
        allowed[name] = _multiples(allowed.get(name, range(1, ANY_SIZE + 1)), step)
        if not allowed[name]:
            raise UsageError(
                f"The kernel's mesh needs sizes of {name} that divide by {step}, and none of those allowed does. "
                "Give such sizes in `sizes`."
            )
    return dataclasses.replace(spec, allowed=allowed) if steps else spec


def _multiples(sizes: Sequence[int], step: int) -> Sequence[int]:
    if not isinstance(sizes, range):
        return [n for n in sizes if n % step == 0]
    first = next((n for n in sizes[:step] if n % step == 0), sizes.stop)
    return range(first, sizes.stop, math.lcm(sizes.step, step))
