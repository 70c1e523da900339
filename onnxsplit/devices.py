"""Devices, and the one place that creates onnxruntime sessions."""

import contextlib
import ctypes
import io
import os
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from .errors import DeviceError, InputError, InputTypeError, RunError, suggest

DeviceSpec = str | tuple[str, Mapping[str, Any]]
Libraries = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Session = Any
"""An onnxruntime.InferenceSession; that package has no type hints."""

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
WEBGPU_PROVIDER = "WebGpuExecutionProvider"
_SHORT_NAMES = {"cpu": CPU_PROVIDER, "cuda": CUDA_PROVIDER, "webgpu": WEBGPU_PROVIDER}
_MEMORIES = {CUDA_PROVIDER: "cuda", "TensorrtExecutionProvider": "cuda", WEBGPU_PROVIDER: "webgpu"}
_REINSTALL = (
    "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
)
_SHORT_SPINS_FROM = (1, 32)  # the oldest version on which the setting was seen to work
_FATAL_ONLY = 4  # errors reach us as exceptions, so the log would only repeat them
_WEBGPU_LOCK = threading.RLock()  # all WebGPU sessions share one command queue


@dataclass(frozen=True)
class Device:
    name: str
    provider: str
    options: Mapping[str, str] = field(default_factory=dict)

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


@dataclass(frozen=True)
class Settings:
    exact: bool = False
    """Run the nodes as written, in little memory: no fusions, prepacking, arena or TF32."""
    threads: int | None = None
    custom_ops: Sequence[str] = ()
    profile_prefix: str | None = None


@dataclass(frozen=True)
class InMemoryModel:
    encoded: bytes
    data_folder: Path | None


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


def library_paths(libraries: Libraries | None) -> tuple[str, ...]:
    """Check that each custom operator library is there and loads."""
    listed = [libraries] if isinstance(libraries, str | os.PathLike) else libraries or ()
    paths = tuple(os.path.abspath(path) for path in listed)
    for path in paths:
        try:
            runtime().SessionOptions().register_custom_ops_library(path)
        except Exception as error:
            raise InputError(
                f"cannot load the operator library {path!r}: {brief(error)}. "
                "Give the path of a shared library that exports RegisterCustomOps."
            ) from error
    return paths


@cache
def runtime() -> Any:
    """Import onnxruntime, when it is first needed and without its telemetry."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime

        onnxruntime.InferenceSession  # noqa: B018 - removing one of two overlapping builds guts it
    except (ImportError, AttributeError) as error:
        raise DeviceError(
            f"onnxruntime is missing or damaged ({error}). Run `pip install --force-reinstall "
            f"onnxruntime`, or for a GPU `{_REINSTALL}`."
        ) from error
    return onnxruntime


def open_session(model: Path | InMemoryModel, device: Device, settings: Settings) -> Session:
    """Open a session on the device that was asked for, or raise. It never falls back to CPU."""
    require(device)
    options = _session_options(settings)
    providers: list[Any] | None = None
    if device.provider == WEBGPU_PROVIDER and _webgpu_devices():
        options.add_provider_for_devices(_webgpu_devices()[:1], dict(device.options))
    else:
        precise = {"use_tf32": "0"} if settings.exact and device.provider == CUDA_PROVIDER else {}
        providers = [(device.provider, {**precise, **device.options})]
    if device.provider != CPU_PROVIDER:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if isinstance(model, InMemoryModel) and model.data_folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(model.data_folder))
    source = model.encoded if isinstance(model, InMemoryModel) else str(model)
    try:
        with device.lock:
            session = runtime().InferenceSession(source, options, providers, enable_fallback=0)
    except Exception as error:
        raise RunError(brief(error)) from error
    if device.provider not in session.get_providers():
        raise DeviceError(f"onnxruntime could not start {device.name}. {_advice(device)}")
    return session


def uses_device(session: Session, device: Device) -> bool:
    """Tell whether any node runs on the device, as far as this onnxruntime can say."""
    if device.provider == CPU_PROVIDER or not hasattr(
        session, "get_provider_graph_assignment_info"
    ):
        return True
    return any(s.ep_name == device.provider for s in session.get_provider_graph_assignment_info())


def require(device: Device) -> None:
    """Raise, saying what to install, unless the device's software and hardware are there."""
    if device.provider == WEBGPU_PROVIDER and _webgpu_devices():
        return
    if device.provider not in runtime().get_available_providers():
        raise DeviceError(f"{device.name} is not available. {_advice(device)}")
    if device.memory == "cuda":
        # The GPU build lists CUDA even where there is no GPU.
        if device.index >= count_gpus():
            raise DeviceError(
                f"{device.name} is not available: onnxruntime-gpu finds {count_gpus()} GPUs. "
                "Install the NVIDIA driver, and check nvidia-smi and CUDA_VISIBLE_DEVICES."
                + (f" {_advice(device)}" if _installed("onnxruntime") else "")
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


def brief(error: BaseException) -> str:
    """Return onnxruntime's message on one line, without its codes and C++ signatures."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error)
    )
    text = re.sub(r"\S+\.(?:cc|h):\d+ [^(]*\(.*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    return " ".join(text.split())[:400].rstrip(".")


def _session_options(settings: Settings) -> Any:
    options = runtime().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = settings.threads or 0
    # Threads that spin while another stage works halve a chain's speed, and threads that never
    # spin wake late for every node. A short spin avoids both, where it can be had.
    if tuple(map(int, runtime().__version__.split(".")[:2])) >= _SHORT_SPINS_FROM:
        options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
        options.add_session_config_entry("session.force_spinning_stop", "1")
    else:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if settings.exact:
        options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if settings.profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, settings.profile_prefix
    for library in settings.custom_ops:
        options.register_custom_ops_library(library)
    return options


def _advice(device: Device) -> str:
    if device.provider == WEBGPU_PROVIDER:
        return (
            "It needs `pip install onnxruntime-ep-webgpu` and a Vulkan, Metal or Direct3D driver."
        )
    available = runtime().get_available_providers()
    if device.provider != CUDA_PROVIDER:
        return f"This onnxruntime has {', '.join(available)}. Install a build with that provider."
    if _installed("onnxruntime") and _installed("onnxruntime-gpu"):
        cause = "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other"
    elif CUDA_PROVIDER in available:
        cause = "The CUDA and cuDNN libraries did not load"
    else:
        cause = "This onnxruntime is the CPU build"
    return f"{cause}. Run: {_REINSTALL}"


def _installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))


@cache
def _preload_cuda_libraries() -> None:
    """Find the CUDA libraries that pip installed; it prints what it misses."""
    with contextlib.redirect_stdout(io.StringIO()):
        runtime().preload_dlls()


@cache
def _webgpu_devices() -> list[Any]:
    ort = runtime()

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
