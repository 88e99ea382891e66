"""For benchmarks whose subjects run side by side on one GPU, each in a process of its own."""

import contextlib
import fcntl
import itertools
import signal
import tempfile
import time
from pathlib import Path

# Many processes share the GPU and the cores, and what one has compiled serves the others.
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TRITON_CACHE_DIR": str(Path(tempfile.gettempdir(), "refops-triton")),
    "JAX_COMPILATION_CACHE_DIR": str(Path(tempfile.gettempdir(), "refops-xla")),
}
MEMORY_FOR_A_GIANT = 60 * 2**30  # with room for the other processes
GRACE = 15  # seconds between the interrupt and the end of a process that does not heed it
PAUSE = 0.2  # seconds between two looks at whether it is this process's turn


class Stopwatch:
    """Adds up the seconds that some functions take. One that another of them calls counts once."""

    def __init__(self):
        self.seconds = 0.0

    def watch(self, owner, name):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            start, before = time.monotonic(), self.seconds
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds = before + time.monotonic() - start

        setattr(owner, name, timed)


def time_in_tritons_tuner():
    """With the compiling that it needs."""
    from checks.frameworks.autotuner import Launch

    stopwatch = Stopwatch()
    stopwatch.watch(Launch, "as_tuned")
    return stopwatch


def time_in_tritons_compiler():
    """And in its tuner."""
    from triton.compiler.compiler import CompiledKernel
    from triton.runtime.jit import JITFunction

    from checks.frameworks.autotuner import Launch

    stopwatch = time_in_tritons_tuner()
    stopwatch.watch(Launch, "compile_ahead")
    stopwatch.watch(JITFunction, "_do_compile")
    stopwatch.watch(CompiledKernel, "_init_handles")  # it builds the launcher
    return stopwatch


def interrupt_after(seconds):
    """As a user would, who then gets the report so far."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(max(int(seconds), 1))


def take_turns_at_the_giant_case():
    """That case fills a GPU, so a process waits for its turn, and keeps it until it ends. Returns the time waited."""
    import torch

    from checks.core.case import LAST_ROWS
    from checks.kernels.runner import Runner

    stopwatch, check, held = Stopwatch(), Runner._checked, []

    def wait():
        start, count = time.monotonic(), max(torch.cuda.mem_get_info()[1] // MEMORY_FOR_A_GIANT, 1)
        for number in itertools.cycle(range(count)):
            file = Path(tempfile.gettempdir(), f"refops-giant-{number}").open("w")  # noqa: SIM115
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.append(file)
                break
            file.close()
            time.sleep(PAUSE)
        stopwatch.seconds += time.monotonic() - start

    def in_turn(runner, entry):
        if entry.name == LAST_ROWS and not held:  # two that each waited for a second turn would wait for ever
            wait()
        return check(runner, entry)

    Runner._checked = in_turn
    return stopwatch
