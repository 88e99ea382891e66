"""The errors that refops raises on purpose."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """The request cannot be carried out. The message gives cause and remedy."""


class Unsupported(Exception):
    """The subject lacks an op, dtype or mode of differentiation."""


def unknown(what: str, name: object, known: Iterable[str], remedy: str = "") -> UsageError:
    known = list(known)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"Unknown {what} {name!r}.{hint} {remedy or 'Choose from ' + ', '.join(known)}.")


def describe(error: BaseException) -> str:
    """An exception in a few lines."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    kept = lines if len(lines) <= 4 else [*lines[:2], "...", *lines[-2:]]
    return "\n".join([f"{type(error).__name__}: {kept[0] if kept else ''}".rstrip(": "), *kept[1:]])[:800]
