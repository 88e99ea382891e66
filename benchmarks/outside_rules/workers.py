"""Long-lived processes that run the subjects, and the record that each subject leaves."""

import itertools
import multiprocessing
import sys
import time
import traceback
import warnings
from collections import deque
from multiprocessing.connection import wait

from benchmarks.outside_rules.libraries import library_of, subject_named
from benchmarks.outside_rules.subject import Missing

SUBJECTS_PER_CACHE = 25  # JAX's compiled programs are dropped after so many, or they fill the memory


def record_of(name, outcome, text, seconds, warned=()):
    return {
        "name": name,
        "library": library_of(name),
        "seconds": round(seconds, 2),
        "outcome": outcome,
        "text": text,
        "warnings": list(warned),
    }


def checked(call, order):
    """The outcome of `checks.assert_gradients`, and the text of its report or error."""
    import checks

    try:
        return "ok", str(call.check(order))
    except getattr(checks, "UsageError", ()) as error:
        return "refused", str(error)
    except AssertionError as error:
        text = str(error)
        is_unchecked = text.startswith("The gradients of") and "could not be checked" in text
        return "not checked" if is_unchecked else "failed", text


def run(name, options):
    """The record of one subject. Its seconds and warnings leave out the making of the example."""
    start, caught = time.monotonic(), []
    try:
        with warnings.catch_warnings(action="ignore"):
            call = subject_named(name).build(options.device)
        start = time.monotonic()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if options.validate:
                call.validate()
                outcome, text = "ok", ""
            else:
                outcome, text = checked(call, options.order)
    except Missing as error:
        outcome, text = "missing", str(error)
    except Exception:
        outcome, text = "invalid" if options.validate else "no answer", traceback.format_exc()
    warned = dict.fromkeys(f"{warning.category.__name__}: {warning.message}" for warning in caught)
    return record_of(name, outcome, text, time.monotonic() - start, warned)


def serve(connection, options):
    """A worker's loop, which answers each name with a record."""
    for count in itertools.count(1):
        try:
            name = connection.recv()
        except EOFError:
            return
        connection.send(run(name, options))
        if count % SUBJECTS_PER_CACHE == 0 and "jax" in sys.modules:
            sys.modules["jax"].clear_caches()


class Worker:
    """A spawned process that runs one subject at a time."""

    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, options))
        self.process.start()
        theirs.close()
        self.timeout, self.name, self.start = options.timeout, None, None

    def begin(self, name):
        self.name, self.start = name, time.monotonic()
        self.connection.send(name)

    def answer(self):
        """The record of its subject, or None while that is running and has time left."""
        seconds = time.monotonic() - self.start
        if self.connection.poll():
            try:
                return self.connection.recv()
            except (EOFError, OSError):
                self.process.join(5)
                return record_of(self.name, "no answer", f"The worker crashed (exit {self.process.exitcode}).", seconds)
        if seconds > self.timeout:
            return record_of(self.name, "no answer", f"It took more than {self.timeout:g} s.", seconds)
        return None

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def records(names, options):
    """Yields each subject's record as it ends. A worker that gives no answer is replaced."""
    waiting, busy = deque(names), []
    try:
        while waiting or busy:
            while waiting and len(busy) < options.workers:
                busy.append(Worker(options))
                busy[-1].begin(waiting.popleft())
            wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if (record := worker.answer()) is None:
                    continue
                yield record
                if waiting and record["outcome"] != "no answer" and worker.process.is_alive():
                    worker.begin(waiting.popleft())
                else:
                    busy.remove(worker)
                    worker.stop()
    finally:
        for worker in busy:
            worker.stop()
