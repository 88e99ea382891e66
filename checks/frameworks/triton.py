"""The sizes that a Triton kernel turns down, and those that would take it many minutes to compile."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from checks.core.patching import intercepted

_LARGE_BLOCK = 2**15  # elements. Smaller ones compile in seconds with any number of threads.
_MOST_FOR_A_THREAD = 256  # elements of a large block: as many as a thread has registers
_WARP, _USUAL_WARPS = 32, 4  # threads in a warp, and the warps that a launch gets by default


class SlowToCompile(Exception):
    """A kernel would need a block that is too large for its threads.

    Many kernels hold a whole row in one block, without a limit. The compiler unrolls each thread's share of that.
    """


def is_a_static_assert(error: BaseException | None) -> bool:
    """Whether `tl.static_assert` has failed, in a kernel or in a function that it calls."""
    if error is None:
        return False
    return type(error).__name__ == "CompileTimeAssertionFailure" or is_a_static_assert(error.__cause__)


def without_huge_blocks() -> contextlib.AbstractContextManager[None]:
    """Inside, such a kernel raises SlowToCompile where it would be launched."""
    if "triton" not in sys.modules:
        return contextlib.nullcontext()
    return intercepted(sys.modules["triton"].JITFunction, "run", _launch, in_every_thread=True)


def _launch(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    constants = [given.get(one.name) for one in kernel.params if one.is_constexpr]
    block = max((x for x in constants if type(x) is int and x.bit_count() == 1), default=0)
    threads = _WARP * (kwargs.get("num_warps") or _USUAL_WARPS)
    if block >= _LARGE_BLOCK and block > _MOST_FOR_A_THREAD * threads:
        raise SlowToCompile(f"Triton would take minutes to compile a block of {block:,} for {threads} threads.")
    return run(kernel, *args, **kwargs)
