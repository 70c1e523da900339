"""`export_folder`."""

from collections.abc import Iterable
from pathlib import Path

from ..arguments import option
from ..errors import InputError
from ..export.gpus import choose_gpus, export_to_gpus
from ..folder.manifest import FolderPath, open_folder


def export_folder(
    folder: FolderPath,
    output: FolderPath,
    gpus: Iterable[int] | None = None,
    *,
    force: bool = False,
) -> list[Path]:
    """Copy each part to `output/gpu-N` with its settings, its wiring and a runner.

    `gpus` defaults to those present. Where there are more parts than GPUs, neighbouring parts
    share one. Return the folders.
    """
    folder, manifest = open_folder(folder)
    chosen = choose_gpus(gpus)
    if gpus is not None and len(chosen) > len(manifest.parts):
        raise InputError(
            f"{len(chosen)} GPUs are named, but there are parts for only {len(manifest.parts)}. "
            f"Name fewer, or split the model with {option('n_parts', len(chosen))}."
        )
    return export_to_gpus(folder, manifest, Path(output), chosen, force)
