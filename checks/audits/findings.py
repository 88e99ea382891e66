"""The results of an audit, which keep the inputs of what they found."""

import dataclasses
import io
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from checks.core.case import GIVEN
from checks.core.errors import UsageError
from checks.core.formats import coarsest, formats_of, is_floating
from checks.core.result import Observation, Result
from checks.core.words import Quantity
from checks.frameworks.watching import Watchable
from checks.program.origin import Origin
from checks.report import files

FORMAT, VERSION = "refops-op-case", 1
_MOST_KEPT = 2**26  # bytes of one finding's inputs


class Inputs(NamedTuple):
    call: str  # in terms of input0, input1 and so on
    arrays: Sequence[np.ndarray]

    @classmethod
    def of(cls, subject: Watchable, call: str, arrays: Sequence[Any]) -> "Inputs | None":
        if sum(x.nbytes for x in arrays) > _MOST_KEPT:
            return None
        return cls(call, [subject.numbers.on_the_host(x).copy() for x in arrays])


@dataclasses.dataclass(frozen=True, kw_only=True)
class AuditResult(Result):
    _inputs: Inputs | None = dataclasses.field(default=None, repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> pathlib.Path:
        """Write the op's inputs as a .npz file, which `numpy.load` reads without pickle. Returns its path."""
        if self._inputs is None:
            raise UsageError(
                f"No inputs of {self.op} were kept. A finding keeps them, up to {_MOST_KEPT >> 20} MiB. "
                "If this is one, audit a smaller batch."
            )
        target = pathlib.Path(path)
        target = target if target.suffix == ".npz" else target.with_name(f"{target.name}.npz")
        about = {"format": FORMAT, "version": VERSION, "call": self._inputs.call, "op": self.op, "module": self.module}
        about |= {"device": self.device, "dtypes": [x.dtype.name for x in self._inputs.arrays], "message": self.message}
        arrays: dict[str, Any] = {f"input{i}": _storable(x) for i, x in enumerate(self._inputs.arrays)}
        np.savez(stored := io.BytesIO(), about=np.asarray(json.dumps(about)), **arrays)
        files.check_writable(os.fspath(target))
        files.write_atomically(target, stored.getvalue())
        return target


def dtype_of(arrays: Sequence[Any]) -> str:
    format = coarsest(formats_of(arrays))
    return format.name if format else ""


def _storable(x: np.ndarray) -> np.ndarray:
    """NumPy's files know neither bfloat16 nor float8. float32 holds them exactly."""
    return x.astype("float32") if is_floating(x) and x.dtype.name.startswith(("bfloat", "float8")) else x


def result_at(subject: Watchable, origin: Origin, dtype: str, seen: Observation, inputs: Inputs | None) -> Result:
    """A finding also says where its op is called."""
    where = (f"It is called at {origin.file}:{origin.line}.",) if seen.message and origin.file else ()
    return AuditResult(
        op=origin.primitive,
        subject=subject.name,
        device=subject.device,
        dtype=dtype,
        case=GIVEN,
        quantity=Quantity.GRAD if origin.phase == "backward" else Quantity.VALUE,
        module=origin.module,
        _inputs=inputs,
        **vars(seen.but(evidence=(*seen.evidence, *where))),
    )
