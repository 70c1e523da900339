"""Creating onnxruntime sessions. Only an export's standalone runner creates any elsewhere.

On CUDA, a session is also set up for the kernels that it may use. XQA and memory-efficient
attention ask for their shared memory once in a process, and CUDA grants that for one GPU only. So
the first GPU to load such a kernel keeps it, and any other gets onnxruntime's next choice.
"""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import DeviceError, InputError, RunError
from .devices import (
    CPU_PROVIDER,
    CUDA_PROVIDER,
    DIRECTML_PROVIDER,
    TENSORRT_PROVIDER,
    Device,
    install_advice,
    require,
)
from .library import brief, import_ort

XQA = "xqa"
EFFICIENT_ATTENTION = "efficient_attention"
"""Memory-efficient attention, on heads so wide that it needs over 48 KiB of shared memory."""
PREPACKED_MATMUL = "prepacked_matmul"
"""MatMulNBits on weights in CUDA's own layout, which any other device would misread."""

_SWITCHES = {
    XQA: ("ORT_ENABLE_XQA", "0"),
    EFFICIENT_ATTENTION: ("ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION", "1"),
}
"""The environment variable that turns each kernel off. onnxruntime reads it as a session opens.

The provider option `sdpa_kernel` would also change the order in which it prefers the others.
"""
ONE_GPU_KERNELS = tuple(_SWITCHES)

_first_gpu: dict[str, int] = {}
_ENVIRONMENT = threading.RLock()

Libraries = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Session = Any
"""An onnxruntime.InferenceSession; that package has no type hints."""
_SHORT_SPINS_FROM = (1, 32)  # the oldest version on which the setting was seen to work
_WITHOUT = "optimization.disable_specified_optimizers"
_FATAL_ONLY = 4  # errors reach us as exceptions, so the log would only repeat them

Stamps = Mapping[Path, tuple[int, int]]
"""The size and the modification time of some files."""


@contextmanager
def kernels_for(gpu: int, kernels: Collection[str]) -> Iterator[None]:
    """Turn off those of the `kernels` that belong to another GPU, while a session opens on `gpu`.

    A variable that the caller has set is left as it is.
    """
    with _ENVIRONMENT:
        switches = dict(
            _SWITCHES[kernel]
            for kernel in ONE_GPU_KERNELS
            if kernel in kernels and _first_gpu.setdefault(kernel, gpu) != gpu
            if _SWITCHES[kernel][0] not in os.environ
        )
        try:
            os.environ.update(switches)
            yield
        finally:
            for variable in switches:
                os.environ.pop(variable, None)


@dataclass(frozen=True)
class Settings:
    """How a session is to be set up, on any device."""

    exact: bool = False
    """Whether to run nodes as written, in little memory: no fusions, arena, TF32 or, on the CPU,
    prepacking."""
    tf32: bool = True
    """Whether CUDA may round products to 10 bits, unless the device's options say otherwise."""
    prepack: bool = True
    """Whether CPU kernels may copy weights into a faster layout, which loads them into memory."""
    lean: bool = False
    """Whether to keep to the estimated memory on the CPU: no memory patterns or new layouts."""
    in_file_order: bool = False
    """Whether the CPU runs nodes in the file's order, and casts each float16 weight as it is used.

    By default it keeps float32 copies of all such weights, or makes them all before the first node.
    """
    cuda_kernels: Collection[str] = ()
    """The kernels of `cuda_kernels` that the model may use."""
    threads: int | None = None
    custom_ops: Sequence[str] = ()
    profile_prefix: str | None = None
    customise: Callable[[Any], object] | None = None
    """The caller's function that edits the SessionOptions, after all other settings."""


def stamps_of(paths: Iterable[Path]) -> Stamps:
    """Return the stamps of those files that exist."""
    stamps = {}
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            stamps[path] = status.st_size, status.st_mtime_ns
    return stamps


@dataclass(frozen=True)
class InMemoryModel:
    """An encoded model, and the folder that its external data is relative to."""

    encoded: bytes
    data_folder: Path | None
    stamps: Stamps = field(default_factory=dict)
    """The files that must stay as they are while it is in use, since a session maps them."""

    def check_files(self) -> None:
        """Raise RunError if one of its files has changed."""
        if (now := stamps_of(self.stamps)) != self.stamps:
            path = next(path for path in self.stamps if now.get(path) != self.stamps[path])
            raise RunError(
                f"{str(path)!r} has changed since the model was read, and its weights are read "
                "where they lie. Load the model again."
            )


def library_paths(libraries: Libraries | None) -> tuple[str, ...]:
    """Return the absolute paths of operator libraries. Raise InputError if one does not load."""
    listed = [libraries] if isinstance(libraries, str | os.PathLike) else libraries or ()
    paths = tuple(os.path.abspath(path) for path in listed)
    for path in paths:
        try:
            import_ort().SessionOptions().register_custom_ops_library(path)
        except Exception as error:
            raise InputError(
                f"cannot load the operator library {path!r}: {brief(error)}. "
                "Give the path of a shared library that exports RegisterCustomOps."
            ) from error
    return paths


def open_session(model: Path | InMemoryModel, device: Device, settings: Settings) -> Session:
    """Open a session on a device, or raise. The session never silently falls back to the CPU."""
    require(device)
    if PREPACKED_MATMUL in settings.cuda_kernels and device.memory != "cuda":
        raise RunError("its weights are packed for CUDA, and any other device would misread them")
    options, plugin = _session_options(settings, device), device.plugin
    if plugin:
        options.add_provider_for_devices([plugin], dict(device.options))
    if device.memory == "cuda":  # the arena grows by doubling, which is no place for weights
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    if not device.is_cpu:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if isinstance(model, InMemoryModel) and model.data_folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(model.data_folder))
    if settings.customise:
        settings.customise(options)
    source = model.encoded if isinstance(model, InMemoryModel) else str(model)
    providers = None if plugin else _providers(device, settings)
    kernels = settings.cuda_kernels if device.memory == "cuda" else ()
    try:
        with device.lock, kernels_for(device.index, kernels) if kernels else nullcontext():
            session = import_ort().InferenceSession(source, options, providers, enable_fallback=0)
    except Exception as error:
        # Its traceback would keep the half-loaded session, and that session's memory.
        raise RunError(brief(error)) from error.with_traceback(None)
    if (plugin.ep_name if plugin else device.provider) not in session.get_providers():
        raise DeviceError(f"onnxruntime could not start {device.name}. {install_advice(device)}")
    return session


def _providers(device: Device, settings: Settings) -> list[tuple[str, dict[str, str]]]:
    """Return the providers for a device that is built into onnxruntime, with their options."""
    precise = {} if settings.tf32 and not settings.exact else {"use_tf32": "0"}
    defaults = precise if device.provider == CUDA_PROVIDER else {}
    providers = [(device.provider, {**defaults, **device.options})]
    if device.provider == TENSORRT_PROVIDER:  # or else the CPU gets the other nodes
        providers.append((CUDA_PROVIDER, {**precise, "device_id": str(device.index)}))
    return providers


def options_for(device: Device, settings: Settings) -> Any:
    """Return SessionOptions like those of a session that is open elsewhere."""
    options = _session_options(settings, device)
    if settings.customise:
        settings.customise(options)
    return options


def operators_left_to_the_cpu(session: Session, device: Device) -> set[str]:
    """Return all of a session's operators if its device took no node, and otherwise none.

    An onnxruntime that cannot say where nodes run is taken to use the device.
    """
    if device.is_cpu or not hasattr(session, "get_provider_graph_assignment_info"):
        return set()
    placed = session.get_provider_graph_assignment_info()
    if any(each.ep_name != CPU_PROVIDER for each in placed):
        return set()
    return {node.op_type for each in placed for node in each.get_nodes()}


def _session_options(settings: Settings, device: Device) -> Any:
    options = import_ort().SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = settings.threads or 0
    # Threads that spin while another stage works halve a chain's speed, and threads that never
    # spin wake late for every node. A short spin avoids both, where it can be had.
    if tuple(map(int, import_ort().__version__.split(".")[:2])) >= _SHORT_SPINS_FROM:
        options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
        options.add_session_config_entry("session.force_spinning_stop", "1")
    else:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if settings.exact:
        options.graph_optimization_level = import_ort().GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    elif settings.lean and device.is_cpu:  # the arena stays, since malloc would waste more
        options.graph_optimization_level = import_ort().GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.enable_mem_pattern = False
    # DirectML cannot have them. On CUDA, each pattern's block would double the arena once more.
    if device.provider == DIRECTML_PROVIDER or device.memory == "cuda":
        options.enable_mem_pattern = False
    if settings.in_file_order and device.is_cpu:
        options.execution_order = import_ort().ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry(_WITHOUT, "FuseFp16InitializerToFp32NodeTransformer")
    if PREPACKED_MATMUL in settings.cuda_kernels:  # it takes no fused bias
        options.add_session_config_entry(_WITHOUT, "MatMulNBitsFusion")
    if device.is_cpu and (settings.exact or not settings.prepack):  # some CUDA kernels need it
        options.add_session_config_entry("session.disable_prepacking", "1")
    if settings.profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, settings.profile_prefix
    for library in settings.custom_ops:
        options.register_custom_ops_library(library)
    return options
