"""Runs code that `torch.compile` has wrapped, and leaves the compiler as it was found.

Dynamo keeps its programs on each function's code object, and counts them there. Past a limit of eight, and also after
it has met the function under a dispatch mode, it runs that function eagerly for good and says nothing.
"""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from checks.core.errors import Unsupported
from checks.frameworks.torch import hooks, private

# Far above the number of shapes, layouts and modes in one run.
_LIMITS = {"recompile_limit": 512, "accumulated_recompile_limit": 4096}


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Compiled functions run as plain ones, and Dynamo does not see them."""
    with torch.compiler.set_stance("force_eager") if private.is_dynamo_loaded() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def in_plain_ops() -> Iterator[None]:
    """Eagerly, and with the higher-order ops that only Dynamo could differentiate taken apart."""
    with eagerly(), hooks.plain_higher_order_ops():
        yield


class Compilations:
    """The code objects that were compiled anew for our inputs."""

    def __init__(self) -> None:
        self.codes: list[types.CodeType] = []

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return (
            private.compilations(self.codes.append, _LIMITS) if private.is_dynamo_loaded() else contextlib.nullcontext()
        )

    def forget(self) -> None:
        """They compile again at the user's next call, with the whole limit and no memory of our shapes."""
        while self.codes:
            private.forget_compiled(self.codes.pop())


def _with_its_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper with a code object that no other shares, and so with its own programs and its own limit."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    plain.__code__ = plain.__code__.replace()
    return plain


def compiled_as_within(compiler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a compiled function, compiled by itself with the same options. Without a compiler, it is as it was."""
    return function if compiler is None else compiler(_with_its_own_code(function))


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile(function)`, which raises Unsupported where that would quietly run eagerly."""
    graphs_run: list[None] = []

    def backend(graph: Any, examples: Any) -> Callable[..., Any]:
        program = private.inductor()(graph, examples)

        def counted(*tensors: Any) -> Any:
            graphs_run.append(None)
            return program(*tensors)

        return counted

    inner = torch.compile(_with_its_own_code(function), backend=backend)

    def checked(*args: Any, **kwargs: Any) -> Any:
        graphs_run.clear()
        result = inner(*args, **kwargs)
        if not graphs_run:
            raise Unsupported("torch.compile ran it eagerly: Dynamo is switched off, or found nothing to compile")
        return result

    return checked
