"""One self-contained folder for each GPU."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path, PurePosixPath
from typing import Any

from ..arguments import listed, option, whole_number
from ..errors import InputError
from ..folder.checksums import checksums_of, intact_checksums
from ..folder.manifest import Manifest
from ..folder.publish import Destination
from ..model.payload import FileRange
from ..model.stream import write_files
from ..ort.devices import CUDA_PROVIDER, count_gpus
from ..parts.read import read_part

RUNNER, WIRING = "run.py", "stages.json"


def export_to_gpus(
    folder: Path, manifest: Manifest, output: Path, gpus: list[int], force: bool
) -> list[Path]:
    """Return the GPUs' folders."""
    placed = _place(manifest, gpus)
    homes = list(dict.fromkeys(PurePosixPath(part.files[0]).parent for part in placed.parts))
    extras = [RUNNER, *(str(home / name) for home in homes for name in (RUNNER, WIRING))]
    placed = replace(placed, extra_files=extras)
    names = [name for part in manifest.parts for name in part.files]
    sources = [folder / name for name in names]
    destination = Destination(output, "output", force, sources)
    for entry in manifest.parts:
        read_part(folder, entry)
    checksums = intact_checksums(folder, manifest)
    copied = {new: checksums[old] for old, new in zip(names, placed.files, strict=False)}
    payloads = [FileRange(source, 0, source.stat().st_size) for source in sources]
    size = sum(payload.size for payload in payloads)
    runner = resources.files(__package__).joinpath("runner.py").read_bytes()
    with destination.staged(placed.files, size) as staging:
        (staging / RUNNER).write_bytes(runner)
        for home in homes:
            (staging / home).mkdir()
            (staging / home / RUNNER).write_bytes(runner)
            wiring = json.dumps(_wiring(placed, home), indent=1)
            (staging / home / WIRING).write_text(wiring + "\n", encoding="utf-8")
        write_files(staging, dict(zip(placed.files, payloads, strict=False)))
        replace(placed, checksums=copied | checksums_of(staging, extras)).write(staging)
    return [output / home for home in homes]


def choose_gpus(gpus: Iterable[int] | None) -> list[int]:
    example = option("gpus", [0, 1, 2, 3])
    if gpus is None and not count_gpus():
        raise InputError(f"no NVIDIA GPU was found here. Name the target's with {example}.")
    chosen = range(count_gpus()) if gpus is None else listed("gpus", gpus)
    if not chosen:
        raise InputError(f"the list of GPUs is empty. Name them like {example}.")
    return [whole_number("a GPU's number", gpu, least=0) for gpu in chosen]


def _place(manifest: Manifest, gpus: list[int]) -> Manifest:
    count = len(manifest.parts)
    parts = []
    for index, part in enumerate(manifest.parts):
        gpu = gpus[index * min(len(gpus), count) // count]
        files = [f"gpu-{gpu}/{PurePosixPath(name).name}" for name in part.files]
        parts.append(replace(part, files=files, device=f"cuda:{gpu}"))
    return replace(manifest, parts=parts)


def _wiring(manifest: Manifest, home: PurePosixPath) -> dict[str, Any]:
    stages = [
        {
            "part": index,
            "file": PurePosixPath(part.files[0]).name,
            "provider": CUDA_PROVIDER,
            "provider_options": {"device_id": int(home.name.removeprefix("gpu-"))},
            "inputs": [asdict(port) for port in part.inputs],
            "outputs": [asdict(port) for port in part.outputs],
        }
        for index, part in enumerate(manifest.parts)
        if PurePosixPath(part.files[0]).parent == home
    ]
    outputs = [port.name for port in manifest.outputs]
    return {"parts": len(manifest.parts), "model_outputs": outputs, "stages": stages}
