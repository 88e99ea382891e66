"""Stands between a library and one of its functions for a while."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def intercepted(owner: Any, name: str, handle: Callable[..., Any], in_every_thread: bool = False) -> Iterator[None]:
    """In this thread, `owner.name(...)` becomes `handle(original, ...)`. `owner` is a class or a module.

    It takes `in_every_thread` to reach a backward pass on a GPU, which PyTorch runs in a thread of its own.
    """
    own, thread = vars(owner).get(name), threading.get_ident()
    original = getattr(owner, name) if own is None else own
    is_on = True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if is_on and (in_every_thread or threading.get_ident() == thread):
            return handle(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_on = False  # it may have been bound meanwhile
        is_still_ours = vars(owner).get(name) is replacement  # or a library has wrapped it meanwhile, for good
        if is_still_ours and own is None:
            delattr(owner, name)
        elif is_still_ours:
            setattr(owner, name, own)
