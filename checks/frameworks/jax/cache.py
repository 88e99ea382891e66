"""A persistent cache of the compiled references. A cache that cannot be read or written only costs time.

JAX's own cache is keyed by the lowered program, so it saves neither tracing nor lowering, which take longer than
loading. This one is keyed by everything that those depend on.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import pathlib
import pickle
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import serialize_executable

import refops
from checks.core.devices import cpu_description

_KEPT = 8  # folders, one for each combination of source, libraries and device


def _root() -> pathlib.Path:
    usual = os.environ.get("XDG_CACHE_HOME") or ("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return pathlib.Path(os.path.expanduser(os.environ.get("REFOPS_CACHE") or f"{usual}/refops"), "programs")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _source_digest(*folders: pathlib.Path) -> str:
    """Of the text itself, since a version number does not change when a library is edited in place."""
    digest = hashlib.sha256()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _folder(device: Any) -> pathlib.Path:
    texts = _source_digest(*(pathlib.Path(file).parent for file in (refops.__file__, jax.__file__, __file__)))
    installed = (pathlib.Path(str(getattr(d, "_path", ""))).name for d in importlib.metadata.distributions())
    libraries = sorted(name for name in installed if name.startswith(("jax", "nvidia", "numpy")))
    settings = sorted(item for item in os.environ.items() if item[0].startswith(("JAX_", "XLA_", "NVIDIA_TF32")))
    machine = device.id, device.device_kind, device.client.platform_version, cpu_description()
    folder = _root() / _digest(texts, libraries, settings, machine, sys.version)
    with contextlib.suppress(OSError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # these files are executed
        folder.mkdir(exist_ok=True)
        folder.touch()
        for old in sorted(folder.parent.glob("[0-9a-f]" * 32), key=os.path.getmtime)[:-_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
    return folder


@functools.cache
def _bind_lapack(cpu: Any) -> None:
    """JAX looks up LAPACK's routines when it first lowers a call of one. A loaded program would crash without that."""
    matrix = jax.ShapeDtypeStruct((1, 1), "float32", sharding=jax.sharding.SingleDeviceSharding(cpu))
    jax.jit(jax.lax.linalg.cholesky).lower(matrix)


def compiled(key: Any, device: Any, compile: Callable[[], Any]) -> Any:
    path = _folder(device) / _digest(key)
    with contextlib.suppress(Exception):  # missing or damaged: zlib checks a sum before anything is loaded
        if path.parent.parent.stat().st_uid == os.getuid():
            code, given, returned = pickle.loads(zlib.decompress(path.read_bytes()))
            if device.platform == "cpu":
                _bind_lapack(device)
            return serialize_executable.deserialize_and_load(
                code, given, returned, backend=device.client, execution_devices=[device]
            )
    program = compile()
    with contextlib.suppress(Exception), tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(zlib.compress(pickle.dumps(serialize_executable.serialize(program)), 1))
        draft.flush()
        path.unlink(missing_ok=True)
        os.link(draft.name, path)  # another run sees the whole file or none
    return program
