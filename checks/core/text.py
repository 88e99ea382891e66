"""Keeps text from users as text."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Control characters are spelled out: terminals obey them and XML forbids them."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
