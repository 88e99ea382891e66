"""The further inputs that `edges=True` tries, in the shapes of the user's own."""

from collections.abc import Callable, Iterator

import numpy as np

from checks.cases.domains import imposed
from checks.core.errors import loses_the_device
from checks.core.formats import Format, narrow
from checks.differences.orders import Maps
from checks.differences.real_map import Arrays, to_real
from checks.gradients import thresholds

_LARGE = 120  # the largest magnitude of the case "large": beyond where eˣ overflows in float32
_SMALL = {"1e-3": 1e-3, "1e-6": 1e-6}  # the same of the cases "small", where series take the place of formulas
_ABOVE_SUBNORMAL = 16  # times a dtype's smallest normal number, which is where float16 has its small values
_FEW_ARGUMENTS = 4  # up to so many, each also takes an edge by itself
_OF_EACH_ARGUMENT = ("zeros", "large", "small.1e-3")


def _reaching(x: np.ndarray, largest: float) -> np.ndarray:
    wide = to_real(x)
    largest = max(largest, _ABOVE_SUBNORMAL * Format.of(x.dtype).tiny)
    return wide * (largest / np.abs(wide).max(where=np.isfinite(wide), initial=0)) if np.any(x) else wide


def _with(maps: Maps, changed: dict[int, np.ndarray]) -> Arrays:
    """The user's arrays, with these in their places, each inside the domain that is declared for it."""
    arrays = list(maps.given)
    for i, x in changed.items():
        domain, is_complex = maps.model.call.arrays[i].domain, maps.names[i][1]
        if not domain.fixed:
            arrays[i] = narrow(
                x if is_complex else imposed(np.asarray(x, float), domain, arrays[i].dtype), arrays[i].dtype
            )
    return arrays


def _is_in_the_domain(maps: Maps, arrays: Arrays) -> bool:
    """A threshold may be the function's own test of its arguments. Beyond it, the function raises or gives NaN."""
    try:
        return any(np.isfinite(y).any() for y in maps.native.values(arrays))
    except Exception as error:
        if loses_the_device(error):
            raise
        return False


def cases(maps: Maps) -> Iterator[tuple[str, Arrays]]:
    given, rng = maps.given, np.random.default_rng(0)
    changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "zeros": np.zeros_like,
        "zeros.some": lambda x: np.where(rng.random(x.shape) < 0.5, to_real(x), 0),
        "ties": np.ones_like,
        "large": lambda x: _reaching(x, _LARGE),
    }
    changes |= {f"small.{name}": lambda x, size=size: _reaching(x, size) for name, size in _SMALL.items()}  # type: ignore[misc]
    for name, change in changes.items():
        changed = dict(enumerate(map(change, given)))
        yield name, _with(maps, changed)
        if name in _OF_EACH_ARGUMENT and 1 < len(given) <= _FEW_ARGUMENTS:
            yield from ((f"{name}.arg{i}", _with(maps, {i: x})) for i, x in changed.items())
    for i in thresholds.arguments_of(maps)[0]:
        for name, x in thresholds.sides(maps, i, rng):
            arrays = _with(maps, {i: x})
            if _is_in_the_domain(maps, arrays):
                yield f"kinks.{name}" + (f".arg{i}" if len(given) > 1 else ""), arrays
