"""Opening a parts folder to run it, with whatever its manifest lacks worked out from the parts.

Only that needs onnx, which is slow to import, and so it is imported late.
"""

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..folder.checksums import checksums_for
from ..folder.manifest import FolderPath, Manifest, open_folder
from ..inputs.proofs import OddAxis, Proof
from ..inputs.roles import Corrections, Roles
from ..units import first_few


class OpenParts(NamedTuple):
    """Some parts that are ready to run, and the folder that they or their model lie in."""

    folder: Path
    manifest: Manifest

    def roles(self, corrections: Corrections) -> Roles:
        if self.manifest.current_roles and not corrections:
            return self.manifest.current_roles
        from ..split.parts.merging import roles_from_parts

        return roles_from_parts(*self, corrections)

    def prove(self, roles: Roles, way: str, odd: tuple[OddAxis, ...]) -> Proof:
        from ..split.parts.merging import prover_of_parts

        return prover_of_parts(*self, roles).prove(way, odd)


def open_to_run(location: FolderPath) -> OpenParts:
    """Return a parts folder and its manifest, with the ports and files of any edited parts.

    A converted part has no checksums any more. One that has only another size keeps them.
    """
    folder, manifest = open_folder(location)
    if manifest.is_edited:
        from ..split.parts.stored import as_edited, is_converted

        kept = [part for part in manifest.parts if not is_converted(folder, part)]
        checksums = checksums_for(manifest, (name for part in kept for name in part.files))
        manifest = replace(manifest, checksums=checksums)
        names = [repr(part.files[0]) for part in manifest.parts if part.edited]
        warnings.warn(f"NOT VERIFIED: {first_few(names, 4)} changed after the split.", stacklevel=1)
        with suppress(InputError):  # onnxruntime will say what is wrong, with the part's name
            manifest = as_edited(folder, manifest)
    return OpenParts(folder.absolute(), manifest)
