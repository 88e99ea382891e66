"""Keeps Triton from compiling a block that would take it many minutes.

Many kernels hold a whole row in one block, without a limit. The compiler unrolls each thread's share of that.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_LARGE_BLOCK = 2**15  # elements. Smaller ones compile in seconds with any number of threads.
_MOST_FOR_A_THREAD = 256  # elements of a large block: as many as a thread has registers
_WARP = 32  # threads


class SlowToCompile(Exception):
    """A kernel would need a block that is too large for its threads."""


@contextlib.contextmanager
def without_huge_blocks() -> Iterator[None]:
    """Inside, such a kernel raises SlowToCompile where it would be compiled."""
    settings = getattr(getattr(sys.modules.get("triton"), "knobs", None), "runtime", None)
    if settings is None:  # no Triton is in use, or one that has no such hook
        yield
        return
    earlier = settings.jit_cache_hook

    def before_compiling(**given: Any) -> Any:
        sizes = [x for x in given["compile"]["constants"].values() if type(x) is int and x.bit_count() == 1]
        block, threads = max(sizes, default=0), _WARP * given["compile"]["num_warps"]
        if block >= _LARGE_BLOCK and block > _MOST_FOR_A_THREAD * threads:
            raise SlowToCompile(f"Triton would take minutes to compile a block of {block:,} for {threads} threads.")
        return earlier(**given) if earlier else None

    settings.jit_cache_hook = before_compiling
    try:
        yield
    finally:
        settings.jit_cache_hook = earlier
