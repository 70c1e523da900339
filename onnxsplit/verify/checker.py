"""Proving that a parts folder equals its model, or saying that it was not proven."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..errors import DeviceError, InputError, VerificationError
from ..folder.manifest import Manifest
from ..graph.flow import Flow
from ..model.model import Model
from ..model.read import read_file
from ..model.write import encode_mapped
from ..ort.devices import CPU, count_gpus, parse_device
from ..ort.sessions import InMemoryModel, Settings
from ..probe.workload import Workload
from ..rewrite.request import Applied
from .compare import Inconclusive
from .contents import check_contents
from .outputs import OutputCheck, RejectedInputs
from .seeding import needs_seeds, seeded
from .tolerances import cpu_tolerance
from .verdict import CONTENTS, Check, Verification

_CUDA = parse_device("cuda")


def verify_parts(
    folder: Path,
    manifest: Manifest,
    original: Flow,
    expected: Model,
    rewrites: Sequence[Applied],
    workload: Workload,
) -> Verification:
    """`expected` is the original after its rewrites: what the parts must hold between them."""
    try:
        check_contents(folder, manifest, expected)
    except VerificationError as error:
        return Verification((Check(CONTENTS, "failed", str(error)),))
    random = needs_seeds(original.model)
    threads = 1 if any(applied.needs_one_thread for applied in rewrites) else None
    outputs = OutputCheck(
        manifest,
        partial(_runnable, original.model, random),
        [partial(_runnable_part, folder / part.files[0], random) for part in manifest.parts],
        partial(workload.batches, original),
        Settings(exact=True, threads=threads, custom_ops=workload.custom_ops),
        cpu_tolerance(original.model, rewrites),
    )
    devices = workload.providers or ([CPU, _CUDA] if count_gpus() else [CPU])
    if workload.feeds is not None and CPU in devices:
        with suppress(Inconclusive, DeviceError):
            try:
                outputs.reference(CPU)
            except RejectedInputs as error:
                raise InputError(str(error)) from error
    same = "every node and weight is the model's, byte for byte"
    contents = Check(CONTENTS, "passed", same + (", after the rewrites" if rewrites else ""))
    checks = [contents, *map(outputs.check, devices)]
    if not workload.providers and _CUDA not in devices:
        checks.append(Check(_CUDA.name, "not run", "this machine has no NVIDIA GPU"))
    return Verification(tuple(checks))


def _runnable(model: Model, random: bool) -> Path | InMemoryModel:
    """Run the file itself wherever possible, so that the proof does not rest on our reader."""
    if model.path and not random:
        return model.path
    return encode_mapped(seeded(model) if random else model)


def _runnable_part(path: Path, random: bool) -> Path | InMemoryModel:
    return _runnable(read_file(path), random) if random else path
