"""Proving that a parts folder equals its model, or saying that it was not proven."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from onnx import TensorProto

from .devices import CPU, InMemoryModel, Libraries, Settings, count_gpus, parse_device
from .errors import DeviceError, InputError, VerificationError
from .feeds import FeedSource
from .graph.flow import Flow
from .model.model import Model, weight_type
from .model.read import ModelSource, read_model
from .model.walk import all_nodes, attribute
from .model.write import encode_mapped
from .parts.audit import audit
from .parts.describe import request_of
from .parts.manifest import FolderPath, Manifest, open_folder
from .probe.seeding import needs_seeds, seeded
from .rewrite.apply import Applied, apply_rewrites
from .rewrite.request import Indivisible
from .runtime.outputs import Inconclusive
from .runtime.verdict import CONTENTS, Check, Verification
from .runtime.verify import RejectedInputs, Trial
from .workload import Providers, Workload

_SLICED_SUMS_TOLERANCE = 1e-4
_HALF_TOLERANCES = {TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 5e-2}
_CUDA = parse_device("cuda")


def verify_folder(
    folder: FolderPath,
    model: ModelSource | None = None,
    *,
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    providers: Providers | None = None,
    custom_ops: Libraries | None = None,
) -> Verification:
    """Compare a parts folder with `model`, which defaults to the file that was split.

    The parts' nodes and weights are compared with the model's bytes. Then both are run, on
    `inputs` or on generated samples, on the CPU and on CUDA unless `providers` names others.
    """
    folder, manifest = open_folder(folder)
    workload = Workload.of(manifest.inputs, inputs, dims, providers, custom_ops)
    model = source_of(folder, manifest) if model is None else model
    if model is None:
        where = f"is no longer at {manifest.source!r}" if manifest.source else "was never a file"
        return Verification((Check(CONTENTS, "not run", f"the model {where}. Pass --model."),))
    flow = Flow(read_model(model))
    try:
        expected, rewrites = apply_rewrites(flow.model, map(request_of, manifest.rewrites))
    except (LookupError, ValueError, Indivisible):
        fault = f"the manifest's rewrites do not apply to {flow.model.name!r}"
        return Verification((Check(CONTENTS, "failed", fault),))
    return verify(folder, manifest, flow, expected, rewrites, workload)


def source_of(folder: Path, manifest: Manifest) -> Path | None:
    """Find the model where it was, or else beside the folder, if the two moved together."""
    source = Path(manifest.source or "")
    return next((p for p in (source, folder.absolute().parent / source.name) if p.is_file()), None)


def verify(
    folder: Path,
    manifest: Manifest,
    original: Flow,
    expected: Model,
    rewrites: Sequence[Applied],
    workload: Workload,
) -> Verification:
    """`expected` is the original after its rewrites: what the parts must hold between them."""
    try:
        audit(folder, manifest, expected)
    except VerificationError as error:
        return Verification((Check(CONTENTS, "failed", str(error)),))
    random = needs_seeds(original.model)
    # Threads change the order in which a forest adds its votes, and so how ties fall.
    forests = any(applied.request.kind == "forest" for applied in rewrites)
    trial = Trial(
        manifest,
        partial(runnable, original.model, random),
        [partial(_runnable_part, folder / part.files[0], random) for part in manifest.parts],
        partial(workload.batches, original),
        Settings(exact=True, threads=1 if forests else None, custom_ops=workload.custom_ops),
        _tolerance(original.model, rewrites),
    )
    devices = workload.providers or ([CPU, _CUDA] if count_gpus() else [CPU])
    if workload.feeds is not None and CPU in devices:
        with suppress(Inconclusive, DeviceError):
            try:
                trial.reference(CPU)
            except RejectedInputs as error:
                raise InputError(str(error)) from error
    same = "every node and weight is the model's, byte for byte"
    contents = Check(CONTENTS, "passed", same + (", after the rewrites" if rewrites else ""))
    checks = [contents, *map(trial.check, devices)]
    if not workload.providers and _CUDA not in devices:
        checks.append(Check(_CUDA.name, "not run", "this machine has no NVIDIA GPU"))
    return Verification(tuple(checks))


def runnable(model: Model, random: bool = False) -> Path | InMemoryModel:
    """Run the file itself wherever possible, so that the proof does not rest on our reader."""
    if model.path and not random:
        return model.path
    return InMemoryModel(*encode_mapped(seeded(model) if random else model))


def _runnable_part(path: Path, random: bool) -> Path | InMemoryModel:
    return runnable(read_model(path), random) if random else path


def _tolerance(model: Model, rewrites: Sequence[Applied]) -> float:
    """The CPU computes half precision in single, so a cut forces a rounding that it would skip."""
    nodes = all_nodes([item.proto for item in model.nodes])
    elements = {attribute(node, "to") for node in nodes if node.op_type == "Cast"}
    elements |= {weight_type(item.proto) for item in model.weights}
    elements |= {value.type.tensor_type.elem_type for value in model.header.graph.input}
    sums = 0.0 if all(applied.exact for applied in rewrites) else _SLICED_SUMS_TOLERANCE
    return max([sums, *(limit for half, limit in _HALF_TOLERANCES.items() if half in elements)])
