"""One self-contained folder for each GPU."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

from ..folder.manifest import Manifest, part_names
from ..inputs.initial import empty_shape
from ..inputs.roles import Roles
from ..ort.devices import CPU_PROVIDER, CUDA_PROVIDER
from ..ort.ports import element_of, numpy_type
from ..runtime.divisions import roles_of
from .copy import Export

RUNNER, WIRING = "run.py", "stages.json"


def export_to_gpus(export: Export, devices: Sequence[int | None]) -> list[Path]:
    """`devices` has each part's GPU, or None for the CPU. Return the GPUs' folders."""
    gpus = _hosts(devices)
    manifest, parts, checksums = export.manifest, [], []
    for part, name, gpu in zip(manifest.parts, part_names(len(gpus)), gpus, strict=True):
        names = [name, *part.beside]
        files = [f"gpu-{gpu}/{each}" for each in names]
        parts.append(replace(part, files=files, device=None if part.cpu_only else f"cuda:{gpu}"))
        recorded = (export.checksums[old] for old in part.files)
        checksums.append(dict(zip(names, recorded, strict=True)))
    roles = roles_of(export.folder, manifest, {})
    model = {
        "parts": len(parts),
        "model_inputs": [port.name for port in manifest.inputs],
        "model_outputs": [port.name for port in manifest.outputs],
        "caches": _caches(manifest, roles),
        "batch_axes": {role.name: role.batch for role in roles.fed if role.batch is not None},
        "checksums": checksums,
    }
    runner = resources.files(__package__).joinpath("runner.py").read_bytes()
    extra_files, homes = {RUNNER: runner}, {gpu: f"gpu-{gpu}" for gpu in gpus}
    for gpu, home in homes.items():
        stages = [
            _stage(replace(manifest, parts=parts), index, gpu)
            for index in range(len(parts))
            if gpus[index] == gpu
        ]
        wiring = json.dumps(model | {"stages": stages}, indent=1) + "\n"
        extra_files |= {f"{home}/{RUNNER}": runner, f"{home}/{WIRING}": wiring.encode()}
    export.write(parts, extra_files, editable=False)
    return [export.output / home for home in homes.values()]


def _hosts(devices: Sequence[int | None]) -> list[int]:
    """A part for the CPU goes in the folder of the GPU before it, or else of the first."""
    first = next((gpu for gpu in devices if gpu is not None), 0)
    hosts = [first]
    for gpu in devices:
        hosts.append(hosts[-1] if gpu is None else gpu)
    return hosts[1:]


def _stage(manifest: Manifest, index: int, gpu: int) -> dict[str, Any]:
    part, later = manifest.parts[index], manifest.parts[index + 1 :]
    return {
        "part": index,
        "file": PurePosixPath(part.files[0]).name,
        "provider": CPU_PROVIDER if part.cpu_only else CUDA_PROVIDER,
        "provider_options": {} if part.cpu_only else {"device_id": gpu},
        "inputs": [asdict(port) for port in part.inputs],
        "outputs": [asdict(port) for port in part.outputs],
        "read_later": sorted({port.name for each in later for port in each.inputs}),
    }


def _caches(manifest: Manifest, roles: Roles) -> list[dict[str, Any]]:
    elements = {port.name: element_of(port.type) for port in manifest.inputs if not port.optional}
    return [
        {"input": role.name, "empty_shape": shape, "dtype": numpy_type(element).name}
        for role in roles.carried
        if (shape := empty_shape(role, roles)) is not None and (element := elements.get(role.name))
    ]
