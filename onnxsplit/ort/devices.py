"""Devices: reading their names, and telling whether they are there."""

import contextlib
import ctypes
import io
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

from ..errors import DeviceError, InputError, InputTypeError, suggest
from .library import INSTALL_FOR_CUDA, brief, import_ort

DeviceSpec = str | tuple[str, Mapping[str, Any]]

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
WEBGPU_PROVIDER = "WebGpuExecutionProvider"
_SHORT_NAMES = {"cpu": CPU_PROVIDER, "cuda": CUDA_PROVIDER, "webgpu": WEBGPU_PROVIDER}
_MEMORIES = {CUDA_PROVIDER: "cuda", "TensorrtExecutionProvider": "cuda", WEBGPU_PROVIDER: "webgpu"}
_WEBGPU_LOCK = threading.RLock()  # all WebGPU sessions share one command queue


@dataclass(frozen=True)
class Device:
    """An execution provider with its options, under the name that the user gave."""

    name: str
    provider: str
    options: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_cpu(self) -> bool:
        return self.provider == CPU_PROVIDER

    @property
    def memory(self) -> str:
        """Where its tensors live, as IOBinding names it."""
        return _MEMORIES.get(self.provider, "cpu")

    @property
    def index(self) -> int:
        return int(self.options.get("device_id", 0)) if self.memory == "cuda" else 0

    @property
    def lock(self) -> AbstractContextManager[object]:
        return _WEBGPU_LOCK if self.memory == "webgpu" else contextlib.nullcontext()


CPU = Device("cpu", CPU_PROVIDER)


def parse_device(spec: DeviceSpec) -> Device:
    """Read `cpu`, `cuda:1`, `webgpu`, `SomeExecutionProvider:key=value` or `(name, options)`."""
    text, extra = spec if isinstance(spec, tuple) and len(spec) == 2 else (spec, {})
    if not isinstance(text, str) or not isinstance(extra, Mapping):
        raise InputTypeError(f"a device is a name or a (provider, options) pair, not {spec!r}.")
    name, *settings = (piece.strip() for piece in text.split(":"))
    provider = _SHORT_NAMES.get(name.lower(), name)
    pairs = [("device_id", s) if s.isdecimal() else s.partition("=")[::2] for s in settings]
    options = {key: str(value) for key, value in (*pairs, *extra.items())}
    if not provider.endswith("ExecutionProvider") or not all(options.values()):
        raise InputError(
            f"{text!r} is not a device.{suggest(name, _SHORT_NAMES)} Use cpu, cuda:N, webgpu, "
            "or the name of an onnxruntime provider."
        )
    return Device(text.strip(), provider, options)


def require(device: Device) -> None:
    """Raise, saying what to install, unless the device's software and hardware are there."""
    if device.provider == WEBGPU_PROVIDER and webgpu_devices():
        return
    if device.provider not in import_ort().get_available_providers():
        raise DeviceError(f"{device.name} is not available. {install_advice(device)}")
    if device.memory == "cuda":
        # The GPU build lists CUDA even where there is no GPU.
        if device.index >= count_gpus():
            raise DeviceError(
                f"{device.name} is not available: onnxruntime-gpu finds {count_gpus()} GPUs. "
                "Install the NVIDIA driver, and check nvidia-smi and CUDA_VISIBLE_DEVICES."
                + (f" {install_advice(device)}" if _installed("onnxruntime") else "")
            )
        _preload_cuda_libraries()


@cache
def count_gpus() -> int:
    """Ask the NVIDIA driver, which numbers GPUs as onnxruntime does."""
    found = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(found))
    return found.value


def install_advice(device: Device) -> str:
    if device.provider == WEBGPU_PROVIDER:
        return (
            "It needs `pip install onnxruntime-ep-webgpu` and a Vulkan, Metal or Direct3D driver."
        )
    available = import_ort().get_available_providers()
    if device.provider != CUDA_PROVIDER:
        return f"This onnxruntime has {', '.join(available)}. Install a build with that provider."
    if _installed("onnxruntime") and _installed("onnxruntime-gpu"):
        cause = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other"
    elif CUDA_PROVIDER in available:
        cause = "The CUDA and cuDNN libraries did not load"
    else:
        cause = "This onnxruntime is the CPU build"
    return f"{cause}. Run: {INSTALL_FOR_CUDA}"


def _installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


@cache
def _preload_cuda_libraries() -> None:
    """Find the CUDA libraries that pip installed; it prints what it misses."""
    with contextlib.redirect_stdout(io.StringIO()):
        import_ort().preload_dlls()


@cache
def webgpu_devices() -> list[Any]:
    ort = import_ort()

    def registered() -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == WEBGPU_PROVIDER]

    if not registered() and _installed("onnxruntime-ep-webgpu"):
        import onnxruntime_ep_webgpu

        try:
            ort.register_execution_provider_library(
                "webgpu", onnxruntime_ep_webgpu.get_library_path()
            )
        except Exception as error:
            raise DeviceError(f"the WebGPU plugin did not load: {brief(error)}.") from error
    return registered()
