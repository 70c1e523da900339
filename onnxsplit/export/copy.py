"""Copying the parts into a new layout, as every export does. The copy is a parts folder too."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..folder.checksums import checksums_of
from ..folder.manifest import Manifest, PartEntry
from ..folder.publish import Destination
from ..model.files.payloads import FileRange, InMemory, Payload, write_files
from ..split.parts.stored import StoredParts


class Export:
    """The parts of a folder, and the place that they are to be copied to."""

    def __init__(
        self, folder: Path, manifest: Manifest, output: Path, force: bool, allow_edited: bool
    ) -> None:
        self.folder, self.output = folder, output
        sources = [folder / name for name in manifest.part_files]
        self._destination = Destination(output, "output", force, sources)
        self.stored = StoredParts(folder, manifest, allow_edited)
        self.manifest = self.stored.manifest

    def checksums_of(self, index: int, names: Sequence[str]) -> dict[str, str]:
        """Return the checksums of a part's files, under the new `names` of those files."""
        checksums, files = self.stored.checksums(), self.manifest.parts[index].files
        return {new: checksums[old] for new, old in zip(names, files, strict=True)}

    def write(
        self, parts: list[PartEntry], extra_files: Mapping[str, bytes], editable: Sequence[str]
    ) -> None:
        """Write the parts, the `extra_files` and a new manifest to the output folder.

        `parts` are the manifest's, with their new paths and devices. The `editable` extra
        files get no checksums, so that the user may change them.
        """
        names = list(extra_files)
        placed = replace(
            self.manifest, source=None, parts=parts, extra_files=names, editable=list(editable)
        )
        origins = {
            new: old
            for moved, part in zip(parts, self.manifest.parts, strict=True)
            for new, old in zip(moved.files, part.files, strict=True)
        }
        files: dict[str, Payload] = {name: InMemory(data) for name, data in extra_files.items()}
        files |= {new: FileRange.of(self.folder / old) for new, old in origins.items()}
        size = sum(payload.size for payload in files.values())
        with self._destination.staged(placed.files, size) as staging:
            write_files(staging, files, (self.folder / old for old in origins.values()))
            checksums: dict[str, str] = {}
            for index, part in enumerate(parts):
                checksums |= self.checksums_of(index, part.files)
            checksums |= checksums_of(staging, (name for name in names if name not in editable))
            replace(placed, checksums=checksums).write(staging)
