"""Split an ONNX model into chained parts, prove that they equal it, and run them.

The names in `__all__` are the public interface. The package has two wings: `split/` makes the
parts, and `run/` runs them. To read the code, start at `api/split.py` or `api/pipeline.py`.
docs/architecture.rst has the map.
"""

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
    from .api.bench import Benchmark, bench_folder
    from .api.compare import compare_folders
    from .api.demo import demo_model
    from .api.export import export_folder
    from .api.inspect import inspect_model
    from .api.load import load
    from .api.merge import merge_folder
    from .api.onnxcustom import OnnxSegment, OnnxSplitting, split_onnx
    from .api.optimum import optimum_session
    from .api.pipeline import Pipeline
    from .api.plan import plan_split
    from .api.run import run_folder
    from .api.split import SplitResult, split_to_folder
    from .api.verify import verify_folder
    from .inputs.roles import Role, Roles
    from .ort.values import Port
    from .report.comparison import ComparedPart, Comparison
    from .report.inspection import CutPoint, Inspection
    from .report.summary import Plan
    from .report.table import PlannedCut, PlannedPart
    from .run.decoder.sequence import CachedSequence
    from .verify.verdict import Check, Verification

__version__ = "0.3.0"

__all__ = [
    "Benchmark",
    "CachedSequence",
    "Check",
    "ComparedPart",
    "Comparison",
    "CutPoint",
    "DeviceError",
    "InfeasibleError",
    "InputError",
    "InputTypeError",
    "Inspection",
    "OnnxSegment",
    "OnnxSplitError",
    "OnnxSplitting",
    "Pipeline",
    "Plan",
    "PlannedCut",
    "PlannedPart",
    "Port",
    "Role",
    "Roles",
    "RunError",
    "SplitResult",
    "Verification",
    "VerificationError",
    "bench_folder",
    "compare_folders",
    "demo_model",
    "export_folder",
    "inspect_model",
    "load",
    "merge_folder",
    "optimum_session",
    "plan_split",
    "run_folder",
    "split_onnx",
    "split_to_folder",
    "verify_folder",
]

# Imported on first use: `--help` needs no onnx, and a pipeline needs only onnxruntime.
_HOMES = {
    ".api.bench": ["Benchmark", "bench_folder"],
    ".api.compare": ["compare_folders"],
    ".api.demo": ["demo_model"],
    ".api.export": ["export_folder"],
    ".api.inspect": ["inspect_model"],
    ".api.load": ["load"],
    ".api.merge": ["merge_folder"],
    ".api.onnxcustom": ["OnnxSegment", "OnnxSplitting", "split_onnx"],
    ".api.optimum": ["optimum_session"],
    ".api.plan": ["plan_split"],
    ".api.run": ["run_folder"],
    ".api.split": ["SplitResult", "split_to_folder"],
    ".api.verify": ["verify_folder"],
    ".inputs.roles": ["Role", "Roles"],
    ".ort.values": ["Port"],
    ".report.comparison": ["ComparedPart", "Comparison"],
    ".report.table": ["PlannedCut", "PlannedPart"],
    ".report.inspection": ["CutPoint", "Inspection"],
    ".report.summary": ["Plan"],
    ".api.pipeline": ["Pipeline"],
    ".run.decoder.sequence": ["CachedSequence"],
    ".verify.verdict": ["Check", "Verification"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module, __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
