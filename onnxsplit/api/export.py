"""`export_folder`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

from ..arguments import check_choice, option
from ..export.copy import Export
from ..export.gpus import export_to_gpus
from ..export.placement import gpu_of_each_part
from ..export.triton import export_to_triton
from ..folder.manifest import FolderPath, open_folder

Target = Literal["gpus", "triton"]


def export_folder(
    folder: FolderPath,
    output: FolderPath,
    gpus: Iterable[int] | None = None,
    *,
    force: bool = False,
    to: Target = "gpus",
) -> list[Path]:
    """Copy the parts to `output` for a deployment target, and return the folders made there.

    `to="gpus"` gives each GPU a folder with its parts, their wiring and a runner; `gpus` defaults
    to those present. `to="triton"` writes a model repository; with no `gpus` it runs on the CPU.
    Where there are more parts than GPUs, neighbouring parts share one.
    """
    check_choice(option("to"), to, get_args(Target))
    folder, manifest = open_folder(folder)
    n_parts = len(manifest.parts)
    if to == "triton":
        places = [None] * n_parts if gpus is None else gpu_of_each_part(gpus, n_parts)
        return export_to_triton(Export(folder, manifest, Path(output), force), places)
    chosen = gpu_of_each_part(gpus, n_parts)
    return export_to_gpus(Export(folder, manifest, Path(output), force), chosen)
