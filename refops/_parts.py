"""Test inputs that divide an axis into parts: sequences, or the groups of experts."""

import numpy as np

RECIPES = ("empty.parts", "single.parts")


def chosen_parts(count: int) -> np.ndarray:
    """Those that a recipe makes empty or short: the first, every third, and the last of more than two."""
    return (np.arange(count) % 3 == 0) | (np.arange(count) == max(count - 1, 2))


def part_sizes(recipe: str, total: int, shares: np.ndarray) -> np.ndarray:
    """They add up to `total`. Unless the recipe says so, none is empty where there is enough for all."""
    count = len(shares)
    least = np.full(count, int(total >= count))
    if count > 1 and ("empty" in recipe or "single" in recipe):
        shares = np.where(chosen_parts(count), 0, shares)
        least = np.where(chosen_parts(count) & ("empty" in recipe), 0, least)
    ends = np.round(np.cumsum(shares) / shares.sum() * (total - least.sum())).astype(int)
    return least + np.diff(ends, prepend=0)
