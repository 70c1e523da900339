"""`merge_folder`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

from ..arguments import check_choice, option
from ..errors import InputError
from ..folder.checksums import intact_checksums
from ..folder.manifest import FolderPath, Manifest, open_folder, part_path, real_path
from ..folder.publish import staged_files
from ..model.contexts import context_names, context_nodes
from ..model.model import Model
from ..model.payload import FileRange
from ..model.stream import write_files
from ..model.write import ExternalData, encode_files
from ..parts.merge import merge_parts
from ..parts.read import read_part, with_its_contexts


def merge_folder(
    folder: FolderPath,
    output: str | os.PathLike[str],
    *,
    external_data: ExternalData = "auto",
    force: bool = False,
) -> list[Path]:
    """Write the parts in `folder` as the one model `output`, and return its files.

    Nodes and weights return to their first order, and each is stored once.
    """
    check_choice("external_data", external_data, get_args(ExternalData))
    folder, manifest = open_folder(folder)
    path = Path(output)
    if path.is_dir():
        raise InputError(f"{str(path)!r} is a folder. Name a file with {option('output')}.")
    merged = merge_parts(manifest, [read_part(folder, entry) for entry in manifest.parts])
    contexts = _contexts(folder, manifest, merged, path)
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
    if manifest.checksums:
        intact_checksums(folder, manifest)
    with staged_files(targets, encoded.size) as staging:
        write_files(staging, encoded.files)
    return targets


def _contexts(folder: Path, manifest: Manifest, merged: Model, path: Path) -> dict[str, FileRange]:
    """Return the files that EPContext nodes name, but for those that are beside `path` already."""
    names, files = context_names(context_nodes(merged)), {}
    if path.name in names:
        raise InputError(
            f"{path.name!r} is the name of the model's compiled code. Name another file with "
            f"{option('output')}."
        )
    for entry in manifest.parts if names else ():
        for name in set(names).intersection(with_its_contexts(folder, entry).beside):
            file, copy = FileRange.of(part_path(folder, entry).parent / name), path.parent / name
            if not (copy.is_file() and file.equals(FileRange.of(copy))):
                files[name] = file
    return dict(sorted(files.items()))
