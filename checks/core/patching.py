"""Stands between a library and one of its functions for a while."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def intercepted(owner: Any, name: str, handle: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `owner.name(...)` becomes `handle(original, ...)`. `owner` is a class or a module."""
    own, thread = vars(owner).get(name), threading.get_ident()
    original = getattr(owner, name) if own is None else own
    is_on = True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if is_on and threading.get_ident() == thread:
            return handle(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_on = False  # it may have been bound meanwhile
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
