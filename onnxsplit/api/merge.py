"""`merge_folder`: from a parts folder back to one model."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from ..arguments import check_choice, option
from ..errors import InputError
from ..folder.manifest import FolderPath, Manifest, open_folder
from ..folder.paths import real_path
from ..folder.publish import staged_files
from ..model.files.data_files import context_names, context_nodes
from ..model.files.model import Model
from ..model.files.payloads import FileRange, write_files
from ..model.files.write import ExternalData, encode_files
from ..model.graph.flow import Flow
from ..model.graph.numerics import half_tolerance, rounds_coarsely
from ..ort.devices import CPU
from ..ort.difference import COARSE_ROUNDING, OTHER_KERNELS
from ..progress import showing_progress
from ..split.parts.merging import merge_edited, merge_parts
from ..split.parts.opsets import Upgrade, common_opsets
from ..split.parts.stored import StoredParts, placed
from ..split.probe.workload import Workload
from ..verify.runs import Runs, exact_settings
from ..verify.verdict import Inconclusive, Mismatch, largest_error


def merge_folder(
    folder: FolderPath,
    output: str | os.PathLike[str],
    *,
    external_data: ExternalData = "auto",
    force: bool = False,
    allow_edited: bool = False,
    progress: bool = False,
) -> list[Path]:
    """Join the parts into one model again, with each weight stored once.

    Args:
        folder: The parts folder.
        output: The ``.onnx`` file to write.
        external_data: Whether weights go in a data file: ``"auto"``, ``"always"`` or ``"never"``.
        force: Replace the file if it exists.
        allow_edited: Take parts that another tool has converted, with a warning that they are
            unverified. Their clashes of names, opsets and functions are settled.
        progress: Show each phase on stderr.

    Returns:
        The files that were written, the model first.

    Raises:
        InputError: A part is damaged, edited parts no longer fit, or `output` is in the way.

    Example:
        >>> import onnxsplit
        >>> _ = onnxsplit.split_to_folder(onnxsplit.demo_model(), "parts", 4, verify=False)
        >>> [path.name for path in onnxsplit.merge_folder("parts", "whole.onnx")]
        ['whole.onnx']
    """
    with showing_progress(progress):
        check_choice("external_data", external_data, get_args(ExternalData))
        folder, manifest = open_folder(folder)
        path = Path(output)
        if path.is_dir():
            raise InputError(f"{str(path)!r} is a folder. Name a file with {option('output')}.")
        if path.name != path.name.encode(errors="replace").decode():
            raise InputError(
                f"the name {path.name!r} is not UTF-8, in which a model names its data file. "
                f"Name another file with {option('output')}."
            )
        stored = StoredParts(folder, manifest, allow_edited)
        manifest = stored.manifest
        if allow_edited:
            merged = _merged_by_name(stored)
        else:
            merged = merge_parts(manifest, list(map(placed, manifest.parts, stored.models)))
        contexts = _contexts(stored, merged, path)
        encoded = encode_files(replace(merged, context_files=contexts), path.name, external_data)
        targets = [path.parent / name for name in encoded.files]
        sources = {real_path(folder / name) for name in manifest.files}
        for target in targets:
            if real_path(target) in sources or target.is_dir():
                what = "a folder" if target.is_dir() else "one of the parts"
                raise InputError(
                    f"{str(target)!r} is {what}. Name another file with {option('output')}."
                )
            if os.path.lexists(target) and not force:
                raise InputError(
                    f"{str(target)!r} exists. Pass {option('force', True)}, or name another file "
                    f"with {option('output')}."
                )
        with staged_files(path.parent, list(encoded.files), encoded.size, "output") as staging:
            write_files(staging, encoded.files, (folder / name for name in manifest.part_files))
        stored.warn_if_edited()
        return targets


def _merged_by_name(stored: StoredParts) -> Model:
    """Merge parts that may have been converted, once they are all at the same opsets."""
    opsets = common_opsets(stored.models)
    upgrades = [Upgrade(part, opsets) for part in stored.models]
    merged = merge_edited(stored.manifest, [each.model for each in upgrades], opsets)
    if any(each.converts_nodes for each in upgrades):
        check_upgrade(stored.folder, stored.manifest, merged)
    return merged


def _contexts(stored: StoredParts, merged: Model, path: Path) -> dict[str, FileRange]:
    """Return the files that EPContext nodes name, but for those that are beside `path` already."""
    names, files = context_names(context_nodes(merged)), {}
    if path.name in names:
        raise InputError(
            f"{path.name!r} is the name of the model's compiled code. Name another file with "
            f"{option('output')}."
        )
    for entry in stored.manifest.parts:
        for name in set(names).intersection(entry.beside):
            file = FileRange.of((stored.folder / entry.files[0]).parent / name)
            copy = path.parent / name
            if not (copy.is_file() and file.equals(FileRange.of(copy))):
                files[name] = file
    return dict(sorted(files.items()))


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
