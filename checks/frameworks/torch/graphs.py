"""Captures a computation in a CUDA graph, and replays it on other numbers."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from checks.core.case import Operands
from checks.core.errors import Unsupported, first_line
from checks.frameworks.function import Evaluation
from checks.frameworks.transforms import Compute

_WARM_UPS = 2  # calls in which a function may tune, compile and fill its caches


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """A graph cannot hold a wait for the device. This refuses most before they can break the capture."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise Unsupported("it waits for the device, as `.item()` or a copy from the host does") from None
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _captured(graph: torch.cuda.CUDAGraph, run: Callable[[], Evaluation]) -> Evaluation:
    graph.capture_begin(capture_error_mode="thread_local")  # other threads may be compiling for the same GPU
    try:
        with _refusing_to_wait():
            return run()
    finally:
        graph.capture_end()


def replayed(compute: Compute, buffers: Operands, other: Operands) -> Evaluation:
    """The results of a replay, after the `buffers` have been filled with the `other` numbers."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            compute(buffers)
        torch.cuda.synchronize()
        try:
            found = _captured(graph, lambda: compute(buffers))
        except Unsupported:
            raise
        except Exception as error:
            _recover()
            raise Unsupported(f"it cannot be captured. {first_line(error.__context__ or error)}") from None
    torch.cuda.synchronize()
    for buffer, x in zip(buffers.flat(), other.flat(), strict=True):
        buffer.detach().copy_(x)
    graph.replay()
    torch.cuda.synchronize()
    return Evaluation(*([y.detach().clone() for y in group] for group in found))


def _recover() -> None:
    """After a broken capture, PyTorch's random generator takes itself to be in one until another has ended."""
    with contextlib.suppress(Exception):
        _captured(torch.cuda.CUDAGraph(), lambda: Evaluation([torch.zeros(1, device="cuda")]))
