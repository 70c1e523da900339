"""Exporting a self-contained folder for each GPU or board.

Each folder has its parts, `standalone` as run.py, and the *wiring*: a JSON file that tells the
runner how to open those parts and what they read and make.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

from ..arguments import listed, option, whole_number
from ..errors import InputError
from ..folder.manifest import Manifest, PartEntry, part_halves, part_names
from ..inputs.plain_steps import empty_shape
from ..inputs.roles import Roles
from ..ort.devices import CPU_PROVIDER, CUDA_PROVIDER, count_gpus
from ..ort.values import element_of, is_host_only, numpy_lacks, numpy_type
from ..run.placement import shared_out
from ..split.parts.merging import roles_from_parts
from ..standalone import RAW_TYPES
from .copy import Export

RUNNER, WIRING = "run.py", "stages.json"


def choose_gpus(gpus: Iterable[int] | None) -> list[int]:
    """Return the checked numbers of `gpus`, or those of this machine's GPUs if it is None."""
    example = option("gpus", [0, 1, 2, 3])
    if gpus is None and not count_gpus():
        raise InputError(
            f"no NVIDIA GPU was found here. Name the target's with {example}, or pass "
            f"{option('to', 'boards')} for a folder for each part."
        )
    chosen = range(count_gpus()) if gpus is None else listed("gpus", gpus)
    if not chosen:
        raise InputError(f"the list of GPUs is empty. Name them like {example}.")
    return [whole_number("a GPU's number", gpu, least=0) for gpu in chosen]


def gpu_of_each_part(gpus: Iterable[int] | None, manifest: Manifest) -> list[int | None]:
    """Return each part's GPU, which neighbours may share, or None if the part is `cpu_only`."""
    chosen = choose_gpus(gpus)
    placed = max(len(manifest.placed_parts), 1)
    if gpus is not None and len(chosen) > placed:
        split = f", or split the model with {option('n_parts', len(chosen))}"
        raise InputError(
            f"{len(chosen)} GPUs are named, but there are parts for only {placed}. "
            f"Name fewer{split if manifest.accelerator_share is None else ''}."
        )
    return shared_out(chosen[:placed], manifest)


def export_to_gpus(export: Export, gpus: Sequence[int | None]) -> list[Path]:
    """Write a `gpu-N` folder for each GPU, and return those folders.

    `gpus` has each part's GPU, or None for the CPU.
    """
    return _write_folders(export, [f"gpu-{gpu}" for gpu in _hosts(gpus)], gpus, editable=False)


def export_to_boards(export: Export) -> list[Path]:
    """Write a `board-N` folder for each part, and return those folders.

    A `cpu_only` part shares a neighbour's folder. The wiring names the CPU, and may be edited.
    """
    manifest = export.manifest
    boards = _hosts(shared_out(range(len(manifest.placed_parts)), manifest))
    homes = [f"board-{board}" for board in boards]
    return _write_folders(export, homes, [None] * len(homes), editable=True)


def _write_folders(
    export: Export, homes: Sequence[str], gpus: Sequence[int | None], editable: bool
) -> list[Path]:
    """Copy each part to its folder in `homes`, with wiring and runner, and return the folders."""
    manifest, parts = export.manifest, []
    _check_types(manifest)
    checksums: list[dict[str, str]] = []
    for part, name, home, gpu in zip(
        manifest.parts, part_names(len(homes)), homes, gpus, strict=True
    ):
        names = [name, *part.beside]
        files = [f"{home}/{each}" for each in names]
        parts.append(replace(part, files=files, device=None if gpu is None else f"cuda:{gpu}"))
        checksums.append(export.checksums_of(len(checksums), names))
    roles = manifest.current_roles or roles_from_parts(export.folder, manifest, {})
    model = {
        "parts": len(parts),
        "model_inputs": [port.name for port in manifest.inputs],
        "model_outputs": [port.name for port in manifest.outputs],
        "caches": _caches(manifest, roles),
        "batch_axes": {role.name: role.batch for role in roles.fed if role.batch is not None},
        "checksums": checksums,
    }
    runner = resources.files("onnxsplit").joinpath("standalone.py").read_bytes()
    extra_files = {RUNNER: runner}
    for home in dict.fromkeys(homes):
        stages = [_stage(parts, k, gpus[k]) for k in range(len(parts)) if homes[k] == home]
        wiring = json.dumps(model | {"stages": stages}, indent=1) + "\n"
        extra_files |= {f"{home}/{RUNNER}": runner, f"{home}/{WIRING}": wiring.encode()}
    export.write(parts, extra_files, [n for n in extra_files if editable and n.endswith(WIRING)])
    return [export.output / home for home in dict.fromkeys(homes)]


def _check_types(manifest: Manifest) -> None:
    """Raise InputError if a part has a port whose type the runner cannot carry, such as int4."""
    for part in manifest.parts:
        types = {
            port.name: port.type for port in (*part.inputs, *part.outputs) if not port.optional
        }
        has_raw = any(port.type in RAW_TYPES for port in part.outputs)
        for name, text in types.items():
            if (numpy_lacks(text) and text not in RAW_TYPES) or (has_raw and is_host_only(text)):
                raise InputError(
                    f"run.py cannot carry {name!r}, a {text}, to or from {part.files[0]!r}. Split "
                    "the model again with another cut, or run the parts in a Pipeline."
                )


def _hosts(devices: Sequence[int | None]) -> list[int]:
    """Return the device whose folder is to hold each part.

    A part for the CPU, which has None in `devices`, goes with the device before it, or else with
    the first.
    """
    first = next((device for device in devices if device is not None), 0)
    hosts = [first]
    for device in devices:
        hosts.append(hosts[-1] if device is None else device)
    return hosts[1:]


def _stage(parts: Sequence[PartEntry], index: int, gpu: int | None) -> dict[str, Any]:
    """Return the wiring's entry for one part."""
    part, later = parts[index], parts[index + 1 :]
    return {
        "part": index,
        "file": PurePosixPath(part.files[0]).name,
        "provider": CPU_PROVIDER if gpu is None else CUDA_PROVIDER,
        "provider_options": {} if gpu is None else {"device_id": gpu},
        "lean": part.lean,
        "prepack": part.prepack,
        "cuda_kernels": part.cuda_kernels,
        "halves": part_halves(parts, index)._asdict(),
        "inputs": [asdict(port) for port in part.inputs],
        "outputs": [asdict(port) for port in part.outputs],
        "read_later": sorted({port.name for each in later for port in each.inputs}),
    }


def _dtype(element: str) -> str:
    return (
        RAW_TYPES[text][1]
        if (text := f"tensor({element})") in RAW_TYPES
        else numpy_type(element).name
    )


def _caches(manifest: Manifest, roles: Roles) -> list[dict[str, Any]]:
    """Return the wiring's entries for the caches and states that the runner can start empty."""
    elements = {port.name: element_of(port.type) for port in manifest.inputs if not port.optional}
    return [
        {"input": role.name, "empty_shape": shape, "dtype": _dtype(element)}
        for role in roles.carried
        if (shape := empty_shape(role, roles)) is not None and (element := elements.get(role.name))
    ]
