"""What a report records of its run: the libraries, the devices and the flags."""

import importlib.metadata
import platform
import sys
from typing import Any

import refops
from checks.cli.options import Options
from checks.core.devices import cpu_description, is_gpu
from checks.frameworks.function import Function

_RECORDED = """subject reference examples problem writes sizes op device dtype case skip params shapes precision order
    effort configs thorough sweep outputs"""


def settings(options: Options) -> dict[str, Any]:
    given = {name: options.flags[name].value for name in _RECORDED.split() if options.flags[name].present}
    return given | {"seed": options.seed, "shard": "{}/{}".format(*options.shard)}


def environment(adapter: type[Function], devices: tuple[str, ...]) -> dict[str, Any]:
    versions = {"refops": refops.__version__, "python": platform.python_version()}
    for name in ("jax", "jaxlib", "numpy", "chex", "torch", "triton", "cupy", "tensorflow"):
        if name in sys.modules:
            versions[name] = str(getattr(sys.modules[name], "__version__", None) or importlib.metadata.version(name))
    names = {
        device: adapter.gpu_name(device) if is_gpu(device) else cpu_description()[0] for device in (*devices, "cpu")
    }
    return {"versions": versions, "devices": names}
