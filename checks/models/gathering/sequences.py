"""Finds sequences of tokens in others, as words are found in a text."""

from collections.abc import Iterator, Sequence

import numpy as np

NONE = -1  # in the place of a token's number, if it has no counterpart
_GAP = "\0"  # between two sequences, and where one has been found already


def _text(labels: np.ndarray) -> str:
    return "".join(map(chr, labels + 1))


def _without_padding(word: str) -> Iterator[slice]:
    """All of it, and then less and less of a token that is repeated at either end. One of those may be meant."""
    yield slice(None)
    leading, trailing = len(word) - len(word.lstrip(word[0])), len(word) - len(word.rstrip(word[-1]))
    for count in range(1, min(max(leading, trailing) + 1, len(word))):
        if count <= trailing:
            yield slice(None, -count)
        if count <= leading:
            yield slice(count, None)


def found_in(
    rows: Sequence[np.ndarray],
    labels: np.ndarray,
    others: Sequence[np.ndarray],
    other_labels: np.ndarray,
    may_repeat: bool = False,
) -> np.ndarray | None:
    """For each token, the number of its counterpart among the `others`. None unless each of the `rows` is found.

    Both are sequences of tokens' numbers. Equal tokens have equal labels.
    """
    text = "".join(_text(other_labels[row]) + _GAP for row in others)
    numbers = np.concatenate([np.append(row, NONE) for row in others])
    waiting = []
    for row in filter(len, rows):
        word = _text(labels[row])
        part = next((part for part in _without_padding(word) if word[part] in text), None)
        if part is None:
            return None
        waiting.append((row[part], word[part]))
    found = np.full(len(labels), NONE)
    for row, word in sorted(waiting, key=lambda pair: -len(pair[1])):  # a short one may be a part of a long one
        start = text.find(word)
        if start < 0 or (len(word) == 1 and text.count(word) > 1 and not may_repeat):
            return None
        found[row] = numbers[start : start + len(word)]
        if not may_repeat:
            text = text[:start] + _GAP * len(word) + text[start + len(word) :]
    return found
