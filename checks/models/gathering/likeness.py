"""Finds tokens by what a deep layer gets for them, which tells of a token's history as well as of the token itself.

That serves where the calls follow no plan, as in a server, whose rows share a prefix, join and leave, or hold drafts.
"""

from collections.abc import Sequence

import numpy as np

from checks.models.gathering.sequences import NONE

SAME_TOKEN = 1 / 4  # of its norm: more than the rounding of a deep model, and less than another token is away
# Tokens cannot be told apart if they are at most so many times as far away as the nearest, or as near as rounding is.
_AS_NEAR, _ROUNDING = 3, 0.02


def _distances(table: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From each row to each of the others, relative to the row's norm."""
    sizes = (table**2).sum(1)[:, None]
    return np.sqrt(np.maximum(sizes + (others**2).sum(1) - 2 * table @ others.T, 0) / sizes)


def _have_one_history_each(rows: Sequence[np.ndarray]) -> bool:
    """A token may serve several sequences only in a prefix that they share."""
    pairs = {pair for row in rows for pair in zip(row, [NONE, *row], strict=False) if pair[0] != NONE}
    return len(pairs) == len({token for token, _ in pairs})


def found_by_likeness(
    rows: Sequence[np.ndarray], table: np.ndarray, others: Sequence[np.ndarray], other_table: np.ndarray
) -> np.ndarray | None:
    """For each token, the number of its counterpart among the `others`. None unless each is found beyond doubt.

    Both are sequences of tokens' numbers, which are rows of the tables. The last token of a sequence may be missing,
    since generation need not run it.
    """
    distances = _distances(table, other_table)
    nearest = distances.min(1, keepdims=True)
    is_alike = (distances <= np.maximum(_AS_NEAR * nearest, _ROUNDING)) & (nearest <= SAME_TOKEN)
    before = {later: earlier for row in others for earlier, later in zip(row, row[1:], strict=False)}
    found = np.full(len(table), NONE)
    for row in rows:
        later = NONE
        for token in row[::-1]:
            alike = np.flatnonzero(is_alike[token])
            if len(alike) == 1:
                later = alike[0]
            elif before.get(later, NONE) in alike:  # several sequences begin in this way
                later = before[later]
            elif len(alike) or token != row[-1] or len(row) == 1:
                return None
            found[token] = later
    twins = np.flatnonzero(is_alike[found != NONE].any(0))  # if one is left over, the result may come from either
    return found if np.isin(twins, found).all() and _have_one_history_each([found[row] for row in rows]) else None
