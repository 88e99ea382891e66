"""Runs code that `torch.compile` has wrapped, and leaves the compiler as it was found.

Dynamo keeps its programs on each function's code object, and counts them there. Past a limit of eight, and also after
it has met the function under a dispatch mode, it runs that function eagerly for good and says nothing.
"""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from checks.core.errors import Unsupported

# Far above the number of shapes, layouts and modes in one run.
_LIMITS = {"recompile_limit": 512, "accumulated_recompile_limit": 4096}


def is_loaded() -> bool:
    """Until it is, nothing can have been compiled. Importing it takes seconds."""
    return "torch._dynamo" in sys.modules


@contextlib.contextmanager
def eagerly(differentiating: bool = True) -> Iterator[None]:
    """Compiled functions run as plain ones, and Dynamo does not see them."""
    with contextlib.ExitStack() as stack:
        if is_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if differentiating:  # and only then, since any such mode takes modules off their paths for inference
            stack.enter_context(_PlainBranches())
        yield


class _PlainBranches(TorchFunctionMode):
    """Runs `torch.cond` as an `if`. Without Dynamo, it cannot be differentiated otherwise."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.higher_order.cond:
            return take_branch(self, *args)
        return func(*args, **kwargs or {})


def take_branch(mode: Any, predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    """A mode is switched off while it handles a call, so it is entered again for the branch."""
    branch = if_true if predicate else if_false
    with mode:
        return branch(*operands)


class Compilations:
    """The code objects that were compiled anew for our inputs."""

    def __init__(self) -> None:
        self.codes: list[types.CodeType] = []

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        if not is_loaded():
            yield
            return
        with torch._dynamo.config.patch(_LIMITS):
            with torch._dynamo.convert_frame.register_bytecode_hook(lambda code, new: self.codes.append(code)):
                yield

    def forget(self) -> None:
        """They compile again at the user's next call, with the whole limit and no memory of our shapes."""
        while self.codes:
            code = self.codes.pop()
            torch._dynamo.eval_frame.remove_from_cache(code)
            torch._dynamo.pgo.get_code_state().pop(torch._dynamo.pgo.CodeId.make(code), None)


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
        program = torch._dynamo.lookup_backend("inductor")(graph, examples)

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
