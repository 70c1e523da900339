"""Checking a merged model in which onnx has converted some nodes to a later opset."""

from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..folder.manifest import Manifest
from ..graph.flow import Flow
from ..graph.precision import half_tolerance, rounds_coarsely
from ..model.model import Model
from ..ort.devices import CPU
from ..ort.difference import COARSE_ROUNDING, OTHER_KERNELS
from ..probe.workload import Workload
from .compare import Inconclusive, Mismatch, largest_error
from .runs import Runs, exact_settings


def check_upgrade(folder: Path, manifest: Manifest, merged: Model) -> None:
    """Raise InputError if a run shows that the merged model differs from the chain of parts.

    onnx's converter does not keep the meaning of every operator. If the model does not run on the
    CPU, nothing is shown, and the merge stays as unverified as its parts are.
    """
    flow, workload = Flow(merged), Workload.of(manifest.inputs)
    settings = exact_settings(flow, workload)
    runs = Runs(folder, manifest, flow, workload.find_roles(flow), workload, is_a_file=False)
    rounding = COARSE_ROUNDING if rounds_coarsely(merged) else OTHER_KERNELS
    tolerance = max(rounding, half_tolerance(merged, manifest.part_ports))
    try:
        with suppress(Inconclusive):
            samples, outputs = runs.reference(CPU, settings)
            for made, chained in zip(outputs, runs.parts(CPU, settings, samples), strict=True):
                if not isinstance(chained, str):
                    largest_error(made, chained, tolerance)
    except Mismatch as fault:
        raise InputError(
            f"onnx's converter changed the meaning of a part as it raised its opset: in the chain, "
            f"{fault}. Convert all parts to one opset."
        ) from fault
