"""`isolate`: a worker process that stays warm between kernels, and how a call gets to another process."""

import io
import multiprocessing.util
import pickle
import sys
from collections.abc import Generator
from typing import Any

import cloudpickle

from checks.core.errors import UsageError, describe
from checks.core.result import Result
from checks.kernels import session
from checks.kernels.loading import address_of, load
from checks.kernels.workers import USUAL_TIMEOUT, Pool

_REMEDY = "Define it in a module that can be imported, and pass it by that name; or leave out `isolate`."


def _name_in_mpmath(thing: Any) -> str:
    """Its functions hold its context, which cannot be pickled. Empty for anything else."""
    mpmath = sys.modules.get("mpmath")
    if mpmath is None or not str(getattr(thing, "__module__", "")).startswith("mpmath."):
        return ""
    return next((name for name, own in vars(mpmath).items() if own is thing), "")


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """A Triton kernel holds locks and compiled code. It is loaded by its name, or else made anew."""
        if name := _name_in_mpmath(thing):
            return load, (f"mpmath:{name}",)
        if not type(thing).__module__.startswith("triton.") or not hasattr(thing, "fn"):
            return super().reducer_override(thing)
        if address := address_of(thing):
            return load, (address,)
        return (sys.modules["triton"].jit, (thing.fn,)) if type(thing).__name__ == "JITFunction" else NotImplemented


def sealed(thing: Any) -> bytes:
    """For another process of the user's. Lambdas and the functions of a notebook travel by value."""
    found = io.BytesIO()
    try:
        _Pickler(found).dump(thing)
    except Exception as error:
        raise UsageError(f"The call cannot be sent to another process: {describe(error)}\n{_REMEDY}") from error
    return found.getvalue()


def unsealed(contents: bytes) -> Any:
    try:
        return pickle.loads(contents)
    except Exception as error:
        raise UsageError(f"The worker process cannot load the call: {describe(error)}\n{_REMEDY}") from error


class WarmWorker:
    """One worker process. It starts with its first work, and is replaced only if that takes it down.

    `seconds` is how long one call of a kernel may take.
    """

    def __init__(self, seconds: float | None) -> None:
        self._pool = Pool(1, seconds or USUAL_TIMEOUT)
        # Unlike `weakref.finalize`, this is sure to run before Python waits for its children at exit.
        multiprocessing.util.Finalize(self, self._pool.stop, exitpriority=0)

    def results(self, work: session.Work) -> Generator[Result, None, None]:
        try:
            yield from filter(None, session.run(self._pool, [work]))
        except BaseException:  # the worker is still at it
            self.stop()
            raise

    def stop(self) -> None:
        self._pool.stop()
