"""`merge_folder`."""

import os
from pathlib import Path
from typing import get_args

from ..arguments import check_choice, option
from ..errors import InputError
from ..folder.checksums import intact_checksums
from ..folder.manifest import FolderPath, open_folder, real_path
from ..folder.publish import staged_files
from ..model.stream import write_files
from ..model.write import ExternalData, encode_files
from ..parts.merge import merge_parts
from ..parts.read import read_part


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
    encoded = encode_files(merged, path.name, external_data)
    targets = [path.with_name(name) for name in encoded.files]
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
