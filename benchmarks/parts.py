"""Where the time of a call goes. It reaches into refops, so it serves this release alone."""

import collections
import concurrent.futures
import contextlib
import functools
import time


class Parts:
    """Seconds in each stage. A stage inside another counts for the inner one, and all else is `judge`."""

    def __init__(self):
        self.seconds = collections.Counter()
        self._stages, self._since = ["judge"], 0.0

    def _count(self):
        self.seconds[self._stages[-1]] += time.perf_counter() - self._since
        self._since = time.perf_counter()

    def _timed(self, stage, function, *args, **kwargs):
        if stage == "waiting for XLA" and self._stages[-1] == "draws":  # it waits for the host's other threads
            return function(*args, **kwargs)
        self._count()
        self._stages.append(stage)
        try:
            return function(*args, **kwargs)
        finally:
            self._count()
            self._stages.pop()

    @contextlib.contextmanager
    def watching(self):
        from checks.cases.suite import Suite
        from checks.core.patching import intercepted
        from checks.frameworks.function import Function
        from checks.frameworks.jax import backend
        from checks.frameworks.jax.traced import TracedFunction
        from checks.truth.computation import Computation
        from checks.truth.eager import EagerReference

        stages = [
            ("kernel", Function, "evaluate"),
            ("cases", Suite, "case"),
            ("tracing", TracedFunction, "_trace"),
            ("tracing", EagerReference, "_probe"),
            ("tracing", backend, "_program"),
            ("waiting for XLA", concurrent.futures.Future, "result"),
            ("truth", Computation, "truth"),
            ("draws", Computation, "departures"),
        ]
        with contextlib.ExitStack() as stack:
            for stage, owner, name in stages:
                stack.enter_context(intercepted(owner, name, functools.partial(self._timed, stage)))
            self._since = time.perf_counter()
            yield
            self._count()

    def __str__(self):
        return ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in self.seconds.most_common())
