"""A folder of cases: `cases.toml`, and one file of raw little-endian, row-major elements for each array."""

import dataclasses
import math
import pathlib
import re
import stat
from typing import Any

import numpy as np

from checks.core.formats import NAMES
from checks.report.stored_types import require

FORMAT, VERSION, MANIFEST = "refops-cases", 1, "cases.toml"
MOST_ELEMENTS = 2**26  # the host needs 15 GiB to judge an array of this size
_MOST_AXES = 8  # more than any generated case has


@dataclasses.dataclass(frozen=True)
class ArrayFile:
    file: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, entry: Any) -> "ArrayFile":
        stored = cls(
            require("file", entry["file"], str),
            require("dtype", entry["dtype"], str),
            tuple(require("shape", entry["shape"], list, int)),
        )
        if not re.fullmatch(r"\w[\w.+-]*", stored.file):
            raise ValueError(f"{stored.file!r} is not a plain file name")
        if stored.dtype not in (*NAMES, "int32", "bool"):
            raise ValueError(f"{stored.file} has the unknown dtype {stored.dtype!r}")
        sizes = stored.shape
        if min(sizes, default=0) < 0 or len(sizes) > _MOST_AXES or math.prod(filter(None, sizes)) > MOST_ELEMENTS:
            raise ValueError(
                f"{stored.file} has the shape {list(stored.shape)}; at most {MOST_ELEMENTS} elements are read"
            )
        return stored

    def read(self, folder: pathlib.Path) -> np.ndarray:
        """The size is checked before anything is loaded. Raises OSError with a message that names the file."""
        path, dtype = folder / self.file, np.dtype(self.dtype)
        due, wanted = math.prod(self.shape) * dtype.itemsize, f"{self.dtype}{list(self.shape)}"
        try:
            found = path.stat()
        except OSError as error:
            raise OSError(f"{path} cannot be read: {error.strerror}. It should hold {wanted}.") from None
        if not stat.S_ISREG(found.st_mode) or found.st_size != due:
            raise OSError(
                f"{path} has {found.st_size} bytes, but {wanted} takes {due}. Write raw elements with no header."
            )
        return np.frombuffer(path.read_bytes(), dtype).reshape(self.shape)
