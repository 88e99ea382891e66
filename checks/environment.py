"""Which libraries and devices a run uses."""

import importlib.metadata
import platform
import sys
from typing import Any

import refops
from checks.devices import cpu_description, jax_device, split


def _gpu_name(device: str, framework: str) -> str:
    index = split(device)[1]
    if framework.startswith("torch"):
        return sys.modules["torch"].cuda.get_device_name(index)
    if framework == "cupy":
        return sys.modules["cupy"].cuda.runtime.getDeviceProperties(index)["name"].decode()
    if framework == "tensorflow":
        config = sys.modules["tensorflow"].config
        return config.experimental.get_device_details(config.list_physical_devices("GPU")[index]).get("device_name", "")
    return jax_device(device).device_kind


def environment(framework: str, devices: tuple[str, ...]) -> dict[str, Any]:
    versions = {"refops": refops.__version__, "python": platform.python_version()}
    for name in ("jax", "jaxlib", "numpy", "chex", "torch", "triton", "cupy", "tensorflow"):
        if name in sys.modules:
            versions[name] = str(getattr(sys.modules[name], "__version__", None) or importlib.metadata.version(name))
    names = {
        device: _gpu_name(device, framework) if device.startswith("gpu") else cpu_description()[0]
        for device in (*devices, "cpu")
    }
    return {"versions": versions, "devices": names}
