"""At a kink, differences say nothing exact. The rule is checked nearby instead, and then against its own limits."""

from collections.abc import Callable, Sequence

import numpy as np

from checks.gradients.differences import Vector
from checks.judge.kinks import breaks_a_tie

_RANDOM_PROBES = 12


def invalid(
    gradient: Callable[[Vector], Vector], x: Vector, claimed: Vector, hair: Vector, spans: Sequence[range], rtol: float
) -> tuple[int, str] | None:
    """The element at which `claimed` is no subgradient, and what it should be."""
    rng = np.random.default_rng(0)
    lines = [np.ones(len(x)), *rng.uniform(-1, 1, (_RANDOM_PROBES, len(x)))]
    lines += [np.isin(np.arange(len(x)), span) * 1.0 for span in spans[:8] if len(spans) > 1]

    def beside(lines: Sequence[Vector]) -> np.ndarray:
        # Some noise keeps every probe off the kink itself, where the rule would vouch for itself.
        lines = [line + rng.uniform(0.02, 0.1, len(x)) * rng.choice([-1, 1], len(x)) for line in lines]
        found = np.stack([gradient(x + sign * hair * line) for line in lines for sign in (1, -1)])
        return np.where(np.isfinite(found), found, np.nan)

    probes = beside(lines)
    if np.isnan(probes).all():
        return None
    tolerance = np.zeros(len(x))
    for span in spans:
        sizes = np.nan_to_num(np.abs(probes[:, span.start : span.stop]))
        tolerance[span.start : span.stop] = 30 * rtol * (sizes.max(0) + sizes.mean())
    tolerance += rtol * tolerance.max() + 1e3 * hair * (np.nan_to_num(np.abs(probes)).max() < 1e3 * hair.max())
    for _ in range(4):
        low, high = np.fmin.reduce(probes, 0), np.fmax.reduce(probes, 0)
        # Where only two slopes meet they are known exactly; among many, the probes have seen only some.
        two_sided = (np.fmin(probes - low, high - probes) <= tolerance).all(0)
        excess = np.nan_to_num(
            np.maximum(low - claimed, claimed - high) - tolerance - ~two_sided * (high - low), posinf=0
        )
        worst = int(excess.argmax())
        if excess[worst] <= 0:
            return _jointly(
                x, claimed, probes, tolerance, (high - low > tolerance) | (np.abs(claimed - low) > tolerance)
            )
        pushed = np.where(excess > 0, claimed - low, 0)
        alone = np.arange(len(x)) == worst
        others = [np.where(alone, 0, line) for line in rng.uniform(-1, 1, (8, len(x)))]
        probes = np.concatenate([probes, beside([pushed / np.abs(pushed).max(), alone * 1.0, *others])])
        if (
            np.fmin.reduce(probes[:, worst]) >= low[worst] - tolerance[worst]
            and np.fmax.reduce(probes[:, worst]) <= high[worst] + tolerance[worst]
        ):
            if high[worst] - low[worst] <= tolerance[worst]:
                return worst, f"{low[worst]:.7g} on both sides"
            return worst, f"between {low[worst]:.7g} and {high[worst]:.7g} beside it"
    return None


def _jointly(
    x: Vector, claimed: Vector, probes: np.ndarray, tolerance: Vector, kinked: Vector
) -> tuple[int, str] | None:
    kinked = kinked & np.isfinite(probes).all(0) & np.isfinite(claimed)
    kinked = np.isin(x, x[kinked]) & np.isfinite(probes).all(0) & np.isfinite(claimed)
    if not kinked.any():
        return None
    worst, beside = int(np.argmax(kinked * (1 + np.abs(np.nan_to_num(claimed))))), probes[:, kinked]
    if breaks_a_tie(x[kinked], claimed[kinked] - beside[0], tolerance[kinked], beside - beside[0]):
        return worst, "a different total over the tied elements"
    lengths = np.linalg.norm(beside, axis=1)  # a mixture of vectors of one length is no longer than they are
    if np.ptp(lengths) < 1e-3 * lengths.max() and np.linalg.norm(claimed[kinked]) > 1.01 * lengths.max():
        return worst, "a shorter gradient in every direction beside it"
    return None
