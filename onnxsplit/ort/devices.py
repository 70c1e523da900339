"""Parsing the names of devices, and checking that the devices are available."""

import contextlib
import ctypes
import io
import pkgutil
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, metadata
from typing import Any

from ..arguments import listed
from ..errors import DeviceError, InputError, InputTypeError, suggest
from ..progress import note
from ..units import plural
from .library import INSTALL_FOR_CUDA, brief, import_ort

_PLUGIN_MODULES = ("onnxruntime_ep_", "onnxruntime_qnn")
_OURS = "onnxsplit."
"""The prefix under which we register a plugin, so that the caller may still register it too."""
_REGISTERING = threading.Lock()

DeviceSpec = str | tuple[str, Mapping[str, Any]]
Devices = DeviceSpec | Sequence[DeviceSpec]

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
TENSORRT_PROVIDER, WEBGPU_PROVIDER = "TensorrtExecutionProvider", "WebGpuExecutionProvider"
DIRECTML_PROVIDER = "DmlExecutionProvider"
_SHORT_NAMES = {"cpu": CPU_PROVIDER, "cuda": CUDA_PROVIDER, "webgpu": WEBGPU_PROVIDER}
_MEMORIES = {CUDA_PROVIDER: "cuda", TENSORRT_PROVIDER: "cuda", WEBGPU_PROVIDER: "webgpu"}
_CAPTURES_A_GRAPH = re.compile("cuda_graph|hip_graph|graph_?capture", re.IGNORECASE)
_ERRORS_ONLY = 3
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
    def asks_for_a_cpu(self) -> bool:
        """Whether its options choose a back end for the CPU, as QNN's and OpenVINO's can."""
        return "cpu" in (
            self.options.get(key, "").lower() for key in ("backend_type", "device_type")
        )

    @property
    def memory(self) -> str:
        """The memory in which its tensors live, as IOBinding names it."""
        return _MEMORIES.get(self.provider, "cpu")

    @property
    def index(self) -> int:
        """The number of its GPU if it uses CUDA's memory, and otherwise 0."""
        return int(self.options.get("device_id", 0)) if self.memory == "cuda" else 0

    @property
    def lock(self) -> AbstractContextManager[object]:
        """The lock to hold while using the device. It does nothing except on WebGPU."""
        return _WEBGPU_LOCK if self.memory == "webgpu" else contextlib.nullcontext()

    @property
    def runs_one_at_a_time(self) -> bool:
        """Whether the runs of one session must not overlap.

        DirectML allows only one thread in a session. On CUDA, binding an input queues a copy on a
        stream, and another thread's run may take that stream.
        """
        return self.memory == "cuda" or self.provider == DIRECTML_PROVIDER

    @property
    def plugin(self) -> Any:
        """Its OrtEpDevice if its provider is a plugin, and otherwise None."""
        if self.provider in (CPU_PROVIDER, CUDA_PROVIDER, TENSORRT_PROVIDER):
            return None
        return plugin_device(self.provider, self.options)

    def spread(self, parts: int) -> "list[Device]":
        """Return the devices for some parts: for CUDA with no GPU named, as many as there are."""
        if self.provider != CUDA_PROVIDER or "device_id" in self.options:
            return [self]
        return [
            Device(f"cuda:{gpu}", CUDA_PROVIDER, {**self.options, "device_id": str(gpu)})
            for gpu in range(min(count_gpus(), parts))
        ]

    def plain_cuda(self, **options: str) -> "Device | None":
        """Return the same GPU as a CUDA device with just `options`, or None if it is not on CUDA.

        This is for onnxsplit's own tiny models, which need neither TensorRT nor the caller's
        options.
        """
        if self.memory != "cuda":
            return None
        return Device(self.name, CUDA_PROVIDER, {"device_id": str(self.index), **options})


CPU, CUDA = Device("cpu", CPU_PROVIDER), Device("cuda", CUDA_PROVIDER)


def listed_devices(devices: Devices) -> list[DeviceSpec]:
    is_pair = isinstance(devices, tuple) and len(devices) == 2 and isinstance(devices[1], dict)
    return listed("devices", [devices] if isinstance(devices, str) or is_pair else devices)


def is_a_cpu(spec: DeviceSpec) -> bool:
    """Tell whether a device is a CPU, ignoring the `@resource` that it may end in on Ray."""
    name = spec[0] if isinstance(spec, tuple) and spec else spec
    return str(name).partition("@")[0].lower() in ("cpu", CPU_PROVIDER.lower())


def parse_device(spec: DeviceSpec) -> Device:
    """Read `cpu`, `cuda:1`, `webgpu`, `SomeExecutionProvider:key=value` or `(name, options)`."""
    text, extra = spec if isinstance(spec, tuple) and len(spec) == 2 else (spec, {})
    if not isinstance(text, str) or not isinstance(extra, Mapping):
        raise InputTypeError(f"a device is a name or a (provider, options) pair, not {spec!r}.")
    name, colon, rest = (word.strip() for word in text.partition(":"))
    provider = _SHORT_NAMES.get(name.lower(), name)
    # A value may hold colons, as in AUTO:GPU or C:\cache, so a colon divides only before a key.
    before_a_setting = r":(?=\s*[\w.]+\s*=)" + (
        r"|:(?=\s*\d+$)" if provider == CUDA_PROVIDER else ""
    )
    settings = [word.strip() for word in re.split(before_a_setting, rest)] if colon else []
    pairs = [("device_id", s) if s.isdecimal() else s.partition("=")[::2] for s in settings]
    options = {key: str(value) for key, value in (*pairs, *extra.items())}
    numbered = provider not in _MEMORIES or options.get("device_id", "0").isdecimal()
    if not (provider.endswith("ExecutionProvider") and all(options.values()) and numbered):
        raise InputError(
            f"{text!r} is not a device.{suggest(name, _SHORT_NAMES)} Use cpu, cuda:N, webgpu, "
            "or the name of an onnxruntime provider."
        )
    for key, value in options.items():
        if _CAPTURES_A_GRAPH.search(key) and value.lower() not in ("0", "false"):
            raise DeviceError(
                f"{key} cannot be used: a captured graph replays its first run's addresses, and "
                "each request of a pipeline has its own. Leave that option out."
            )
    return Device(text.strip(), provider, options)


def require(device: Device) -> None:
    """Raise DeviceError, saying what to install, unless a device's software and hardware exist.

    For a CUDA device, this also loads the CUDA libraries.
    """
    if device.provider not in import_ort().get_available_providers() and not device.plugin:
        raise DeviceError(f"{device.name} is not available. {install_advice(device)}")
    if device.memory == "cuda":
        # The GPU build lists CUDA even where there is no GPU.
        if device.index >= count_gpus() > 0:
            raise DeviceError(
                f"{device.name} is not available: this machine has {plural(count_gpus(), 'GPU')}, "
                f"numbered from 0. Name one up to cuda:{count_gpus() - 1}."
            )
        if not count_gpus():
            raise DeviceError(
                f"{device.name} is not available: onnxruntime-gpu finds no GPU. "
                "Install the NVIDIA driver, and check nvidia-smi and CUDA_VISIBLE_DEVICES."
                + (f" {install_advice(device)}" if _installed("onnxruntime") else "")
            )
        _prepare_cuda()


@cache
def count_gpus() -> int:
    """Return the number of GPUs from the NVIDIA driver, which numbers them as onnxruntime does."""
    found = ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        if driver.cuInit(0) == 0:
            driver.cuDeviceGetCount(ctypes.byref(found))
    return found.value


def free_on_gpu(device: Device) -> int:
    """Return the bytes that are free on a GPU now, or 0 if even a CUDA context does not fit."""
    require(device)  # which also loads the runtime that pip installed
    major = import_ort().cuda_version.partition(".")[0]
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    try:
        runtime = ctypes.CDLL(name)
    except OSError as error:
        raise DeviceError(f"{device.name} is not available. {install_advice(device)}") from error
    free, total, current = ctypes.c_size_t(0), ctypes.c_size_t(0), ctypes.c_int(0)
    runtime.cudaGetDevice(ctypes.byref(current))
    if runtime.cudaSetDevice(device.index) == 0:
        runtime.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    runtime.cudaSetDevice(current)
    runtime.cudaGetLastError()  # or the next kernel would report a full GPU's error as its own
    return free.value


def cuda_works() -> bool:
    return count_gpus() > 0 and CUDA_PROVIDER in import_ort().get_available_providers()


def install_advice(device: Device) -> str:
    """Say what to install so that a device becomes available."""
    if device.provider == WEBGPU_PROVIDER:
        return (
            "It needs `pip install onnxruntime-ep-webgpu` and a Vulkan, Metal or Direct3D driver."
        )
    available = import_ort().get_available_providers()
    if device.provider != CUDA_PROVIDER:
        return (
            f"This onnxruntime has {', '.join(available)}. Install that provider's plugin, or a "
            "build that has it."
        )
    if _installed("onnxruntime") and _installed("onnxruntime-gpu"):
        cause = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other"
    elif CUDA_PROVIDER in available:
        cause = "The CUDA and cuDNN libraries did not load"
    else:
        cause = "This onnxruntime is the CPU build"
    return f"{cause}. In onnxsplit's repository, run: {INSTALL_FOR_CUDA}"


def _installed(build: str) -> bool:
    """Tell whether a build of onnxruntime is installed, and not just the placeholder for one."""
    return any("placeholder" not in each.version for each in metadata.distributions(name=build))


@cache
def _prepare_cuda() -> None:
    """Load the CUDA libraries that pip installed, hiding onnxruntime's notes on missing ones."""
    # At each session with a device_id, the process's own logger would warn of a missing plugin.
    import_ort().set_default_logger_severity(_ERRORS_ONLY)
    with contextlib.redirect_stdout(io.StringIO()):
        import_ort().preload_dlls()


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
