"""A folder of cases: `cases.toml`, and one file of raw little-endian, row-major elements for each array."""

import dataclasses
import math
import pathlib
import re
import stat
from typing import Any

import numpy as np

from checks.core.formats import NAMES

FORMAT, VERSION, MANIFEST = "refops-cases", 1, "cases.toml"
MOST_ELEMENTS = 2**26


@dataclasses.dataclass(frozen=True)
class Stored:
    file: str
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def parse(cls, entry: Any) -> "Stored":
        stored = cls(entry["file"], entry["dtype"], tuple(entry["shape"]))
        if not re.fullmatch(r"\w[\w.+-]*", stored.file):
            raise ValueError(f"{stored.file!r} is not a plain file name")
        if stored.dtype not in (*NAMES, "int32", "bool"):
            raise ValueError(f"{stored.file} has the unknown dtype {stored.dtype!r}")
        sizes = [n for n in stored.shape if type(n) is int and n >= 0]
        if len(sizes) != len(stored.shape) or len(sizes) > 8 or math.prod(filter(None, sizes)) > MOST_ELEMENTS:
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
