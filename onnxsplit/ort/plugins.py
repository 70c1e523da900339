"""Execution providers that ship as plugins, such as WebGPU, QNN, OpenVINO and TensorRT-RTX."""

import pkgutil
import threading
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from ..errors import DeviceError
from ..progress import note
from .library import brief, import_ort

_PLUGIN_MODULES = ("onnxruntime_ep_", "onnxruntime_qnn")
_OURS = "onnxsplit."
"""The prefix under which we register a plugin, so that the caller may still register it too."""
_REGISTERING = threading.Lock()


def plugin_device(provider: str, options: Mapping[str, str]) -> Any:
    """Return the OrtEpDevice on which a plugin is to run, or None if there is no such plugin.

    A plugin that is installed is registered first. Raise DeviceError if it has no device that fits
    the `options`. Of several that do, an accelerator comes before a CPU.
    """
    with _REGISTERING:
        if not _registered(provider) and not _register(provider):
            return None
    fitting = [device for device in _registered(provider) if _fits(device, options)]
    if not fitting:
        asked = " that fits the options" if _registered(provider) else ""
        raise DeviceError(
            f"the plugin for {provider} finds no device{asked}. Check the hardware and its driver."
        )
    return min(fitting, key=lambda device: device.device.type.name == "CPU")


def _registered(provider: str) -> list[Any]:
    """Return a plugin's devices. Some plugins name them after their registration."""
    return [
        device
        for device in import_ort().get_ep_devices()
        if device.ep_name in (provider, _OURS + provider) and "library_path" in device.ep_metadata
    ]


def _fits(device: Any, options: Mapping[str, str]) -> bool:
    """Tell whether a device agrees with options such as `device_id=1` or `device_type=NPU`."""
    kind = options.get("device_type", "").upper()
    if kind in ("CPU", "GPU", "NPU") and kind != device.device.type.name:
        return False
    return all(options.get(key, value) == value for key, value in device.ep_options.items())


@cache
def _register(provider: str) -> bool:
    """Register the installed plugin that has a provider, and tell whether there is one."""
    for module in pkgutil.iter_modules():
        if module.name.startswith(_PLUGIN_MODULES):
            try:
                plugin = import_module(module.name)
                if provider not in plugin.get_ep_names():
                    continue
            except Exception as error:  # it may be another device's
                note(f"the plugin {module.name} cannot be imported: {error}")
                continue
            try:
                library = plugin.get_library_path()
                import_ort().register_execution_provider_library(_OURS + provider, library)
            except Exception as error:
                raise DeviceError(
                    f"the plugin {module.name} did not load: {brief(error)}."
                ) from error
            return True
    return False
