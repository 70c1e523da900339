"""`export_folder`: copying the parts into the layout of a deployment."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args

from ..arguments import check_choice, option, whole_number
from ..errors import InputError
from ..export.copy import Export
from ..export.gpus import export_to_boards, export_to_gpus, gpu_of_each_part
from ..export.triton import export_to_triton
from ..folder.manifest import FolderPath, open_folder
from ..progress import showing_progress

Target = Literal["gpus", "boards", "triton"]


def export_folder(
    folder: FolderPath,
    output: FolderPath,
    gpus: Iterable[int] | None = None,
    *,
    force: bool = False,
    to: Target = "gpus",
    max_batch: int | None = None,
    allow_edited: bool = False,
    progress: bool = False,
) -> list[Path]:
    """Copy the parts into the layout that a deployment needs.

    Args:
        folder: The parts folder.
        output: The folder to write.
        gpus: The numbers of the target's GPUs. Where there are more parts, neighbours share one.
            The default is the GPUs of this machine or, for Triton, the CPU.
        force: Replace an earlier export.
        to: ``"gpus"`` gives each GPU a folder with its parts, their wiring and a runner.
            ``"boards"`` gives each part such a folder, and names no GPU. ``"triton"`` writes a
            model repository.
        max_batch: Have Triton join requests into batches of this many rows. The rows must be
            proven not to affect each other.
        allow_edited: Take parts that another tool has converted, with a warning that they are
            unverified.
        progress: Show each phase on stderr.

    Returns:
        The folders that were made in `output`, one for each GPU, board or Triton model.

    Raises:
        InputError: A part is damaged, the target cannot run the parts, or `output` is in the way.

    Example:
        >>> import onnxsplit
        >>> _ = onnxsplit.split_to_folder(onnxsplit.demo_model(), "parts", 4, verify=False)
        >>> [path.name for path in onnxsplit.export_folder("parts", "shards", gpus=[0, 1])]
        ['gpu-0', 'gpu-1']
    """
    with showing_progress(progress):
        needs_gpus = check_target(to, gpus, max_batch)
        folder, manifest = open_folder(folder)
        places = gpu_of_each_part(gpus, manifest) if needs_gpus else [None] * len(manifest.parts)
        export = Export(folder, manifest, Path(output), force, allow_edited)
        if to == "triton":
            folders = export_to_triton(export, places, int(max_batch or 0))
        else:
            folders = export_to_gpus(export, places) if to == "gpus" else export_to_boards(export)
        export.stored.warn_if_edited()
        return folders


def check_target(to: Target, gpus: object, max_batch: int | None) -> bool:
    """Tell whether an export is for GPUs. Raise InputError if its options do not go together."""
    check_choice(option("to"), to, get_args(Target))
    if to == "boards" and gpus is not None:
        raise InputError(f"each part gets a board of its own. Leave out {option('gpus')}.")
    if max_batch is not None and to != "triton":
        raise InputError(
            f"only Triton batches requests. Pass {option('to', 'triton')}, or leave out "
            f"{option('max_batch')}."
        )
    if max_batch is not None:
        whole_number(option("max_batch"), max_batch, most=2**31 - 1)
    return to == "gpus" or gpus is not None
