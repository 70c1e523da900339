"""`export_folder`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

from ..arguments import check_choice, option, whole_number
from ..errors import InputError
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
    max_batch: int | None = None,
) -> list[Path]:
    """Copy the parts to `output` for a deployment target, and return the folders made there.

    `to="gpus"` gives each GPU a folder with its parts, their wiring and a runner; `gpus` defaults
    to those present. `to="triton"` writes a model repository; with no `gpus` it runs on the CPU.
    Where there are more parts than GPUs, neighbouring parts share one. With `max_batch`, Triton
    joins requests into batches of that many rows, if the rows are proven not to affect each other.
    """
    check_choice(option("to"), to, get_args(Target))
    most_rows = batch_size_for(to, max_batch)
    folder, manifest = open_folder(folder)
    n_parts = len(manifest.parts)
    if to == "triton":
        places = [None] * n_parts if gpus is None else gpu_of_each_part(gpus, manifest)
        return export_to_triton(Export(folder, manifest, Path(output), force), places, most_rows)
    chosen = gpu_of_each_part(gpus, manifest)
    return export_to_gpus(Export(folder, manifest, Path(output), force), chosen)


def batch_size_for(to: Target, max_batch: int | None) -> int:
    """Return Triton's `max_batch_size`."""
    if max_batch is None:
        return 0
    if to != "triton":
        raise InputError(
            f"only Triton batches requests. Pass {option('to', 'triton')}, or leave out "
            f"{option('max_batch')}."
        )
    return whole_number(option("max_batch"), max_batch, most=2**31 - 1)
