"""A persistent cache of refops' own compiled programs. A cache that cannot be used only costs time."""

import contextlib
import functools
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Iterator

import jax


def folder() -> pathlib.Path:
    if chosen := os.environ.get("REFOPS_CACHE"):
        return pathlib.Path(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "refops")


@functools.cache
def _switch_on() -> pathlib.Path | None:
    path = folder() / f"jax-{jax.__version__}"
    with contextlib.suppress(OSError):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files are executed
    if not os.access(path, os.R_OK | os.X_OK):
        return None
    jax.config.update("jax_compilation_cache_dir", str(path))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # these write without a guard
    return path


@contextlib.contextmanager
def compiled_programs(enabled: bool) -> Iterator[None]:
    """JAX compiles afresh when an entry is damaged, but never replaces it, so such entries are removed here."""
    path = _switch_on() if enabled else None
    if path is None:
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Error reading persistent compilation cache")
        yield
    for warning in caught:
        if damaged := re.match(r"Error reading persistent compilation cache entry for '(\w+)'", str(warning.message)):
            for entry in path.glob(f"{damaged[1]}-*"):
                with contextlib.suppress(OSError):
                    entry.unlink()
