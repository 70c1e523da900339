"""Split an ONNX model into chained parts, prove that they equal it, and run them."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import (
    DeviceError,
    InfeasibleError,
    InputError,
    InputTypeError,
    OnnxSplitError,
    RunError,
    VerificationError,
)

if TYPE_CHECKING:
    from .bench import bench_folder
    from .check import verify_folder
    from .demo import demo_model
    from .inspection import inspect_model
    from .parts.export import export_folder
    from .parts.merge import merge_folder
    from .report.view import Plan
    from .runtime.pipeline import Pipeline
    from .runtime.verdict import Verification
    from .segments import OnnxSegment, OnnxSplitting, split_onnx
    from .split import SplitResult, plan_split, split_to_folder

__version__ = "0.1.0"

__all__ = [
    "DeviceError",
    "InfeasibleError",
    "InputError",
    "InputTypeError",
    "OnnxSegment",
    "OnnxSplitError",
    "OnnxSplitting",
    "Pipeline",
    "Plan",
    "RunError",
    "SplitResult",
    "Verification",
    "VerificationError",
    "bench_folder",
    "demo_model",
    "export_folder",
    "inspect_model",
    "merge_folder",
    "plan_split",
    "split_onnx",
    "split_to_folder",
    "verify_folder",
]

# Imported on first use: `--help` needs no onnx, and a pipeline needs only onnxruntime.
_HOMES = {
    ".bench": ["bench_folder"],
    ".check": ["verify_folder"],
    ".demo": ["demo_model"],
    ".inspection": ["inspect_model"],
    ".parts.export": ["export_folder"],
    ".parts.merge": ["merge_folder"],
    ".report.view": ["Plan"],
    ".runtime.pipeline": ["Pipeline"],
    ".runtime.verdict": ["Verification"],
    ".segments": ["OnnxSegment", "OnnxSplitting", "split_onnx"],
    ".split": ["SplitResult", "plan_split", "split_to_folder"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
