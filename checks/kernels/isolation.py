"""`isolate`: a whole request in a worker process."""

import dataclasses
import io
import pickle
import sys
from collections.abc import Generator, Iterator
from typing import Any

import cloudpickle

from checks.core.errors import UsageError, describe
from checks.core.result import Result, Topic
from checks.kernels import session
from checks.kernels.loading import address_of, load
from checks.kernels.request import Request
from checks.kernels.workers import USUAL_TIMEOUT, Pool

_REMEDY = "Define it in a module that can be imported, and pass it by that name; or leave out `isolate`."


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        """A Triton kernel holds locks and compiled code. It is loaded by its name, or else made anew."""
        if not type(thing).__module__.startswith("triton.") or not hasattr(thing, "fn"):
            return super().reducer_override(thing)
        if address := address_of(thing):
            return load, (address,)
        return (sys.modules["triton"].jit, (thing.fn,)) if type(thing).__name__ == "JITFunction" else NotImplemented


@dataclasses.dataclass(frozen=True)
class _Sealed(session.Work):
    """Lambdas and the functions of a notebook travel by value. The bytes go to our own child, and are never stored."""

    request: bytes
    known_topic: Topic

    @property
    def topic(self) -> Topic:
        return self.known_topic

    def results(self, site: session.Site) -> Iterator[Result]:
        try:
            request = pickle.loads(self.request)
        except Exception as error:
            raise UsageError(f"The worker process cannot load the call: {describe(error)}\n{_REMEDY}") from error
        return request.results(site)


def isolated(request: Request, seconds: float | None) -> Generator[Result, None, None]:
    """`seconds` is how long one call may take."""
    sealed = io.BytesIO()
    try:
        _Pickler(sealed).dump(request)
    except Exception as error:
        raise UsageError(f"The call cannot be sent to another process: {describe(error)}\n{_REMEDY}") from error
    with Pool(1, seconds or USUAL_TIMEOUT) as pool:
        yield from filter(None, session.run(pool, [_Sealed(sealed.getvalue(), request.topic)]))
