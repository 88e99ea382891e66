"""Reading what users hand in, and writing so that a file is never left half done."""

import codecs
import os
import pathlib
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from checks.core.errors import UsageError

_LARGEST = 2**30  # bytes; a report of 66,000 checks takes 17 MB
_DEEPEST = 32  # lists and tables inside each other: far more than refops writes, and far below Python's limit
_OPEN_FILES = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """UTF-8, or UTF-16 with its byte-order mark, as Windows shells write it."""
    try:
        if os.path.getsize(path) > _LARGEST:
            raise UsageError(f"{path} is over 1 GiB, too large to be {what}. Check the path.")
        data = pathlib.Path(path).read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. It should be {what}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{path}, line {line}: this is not UTF-8 text. It should be {what}; save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parsed(parse: Callable[[str], Any], text: str, path: str | os.PathLike[str], what: str) -> Any:
    """JSON or TOML, unless it is nested so deeply that Python could not print or write it."""
    too_deep = UsageError(f"{path} is nested too deeply to be {what}. Check the path.")
    try:
        data = parse(text)
    except RecursionError:
        raise too_deep from None
    level = [data]
    for _ in range(_DEEPEST):
        level = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        level = [inner for one in level for inner in one]
    if level:
        raise too_deep
    return data


def is_stream(path: str | os.PathLike[str]) -> bool:
    """A pipe, a device or a file that is open already. It is written to, and never replaced."""
    return os.path.abspath(path).startswith(_OPEN_FILES) or (os.path.exists(path) and not os.path.isfile(path))


def check_writable(path: str) -> None:
    """Called before a run, so that its results are not lost at the end."""
    target = pathlib.Path(path)
    try:
        if target.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        if not is_stream(path):
            tempfile.TemporaryFile(dir=target.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    target = pathlib.Path(path)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    draft = target.resolve().with_name(f".refops.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        if is_stream(path):
            with target.open("ab") as stream:
                stream.write(data)
            return
        draft.write_bytes(data)
        draft.replace(target.resolve())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
