"""Reading what users hand in, and writing so that a file is never left half done."""

import codecs
import os
import pathlib
import tempfile

from checks.core.errors import UsageError

_LARGEST = 2**30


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


def check_writable(path: str) -> None:
    """Called before a run, so that its results are not lost at the end."""
    target = pathlib.Path(path)
    try:
        if target.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_file() or not target.exists():
            tempfile.TemporaryFile(dir=target.resolve().parent).close()
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


def write_atomically(path: str | os.PathLike[str], content: str | bytes) -> None:
    target = pathlib.Path(path)
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    draft = target.resolve().with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device must not be replaced
            target.write_bytes(data)
            return
        draft.write_bytes(data)
        draft.replace(target.resolve())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None
    finally:
        if draft.exists():
            draft.unlink()
