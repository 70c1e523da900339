"""Checksums of a folder's files, which show damage without the model.

They are CRC-32, which is quick and in every Python. They do not guard against forgery.
"""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ..arguments import option
from ..errors import InputError, RunError
from ..inputs.proofs import Proof
from ..progress import in_background, phase
from .manifest import NAME, Manifest, encoded, open_folder
from .publish import whole_file

_CHUNK = 1 << 20


def checksums_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return the checksum of each named file in a folder, skipping any that is missing."""
    paths = {name: folder / name for name in names if (folder / name).is_file()}
    found = {}
    with phase("checksum", sum(path.stat().st_size for path in paths.values())) as advance:
        for name, path in paths.items():
            checksum = 0
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK):
                    checksum = zlib.crc32(chunk, checksum)
                    advance(len(chunk))
            found[name] = f"crc32:{checksum:08x}"
    return found


@contextmanager
def checked_meanwhile(folder: Path, recorded: Mapping[str, str]) -> Iterator[None]:
    """Read some files while sessions load them. Raise InputError unless they are as `recorded`.

    Damage is also the better explanation if a session does not load.
    """

    def check() -> None:
        if name := next((name for name in recorded if found().get(name) != recorded[name]), None):
            raise InputError(
                f"{name!r} does not match its checksum: it is damaged, or is of another model. "
                "Copy it again or, if you changed it on purpose, export the parts with "
                f"{option('allow_edited', True)} and {option('to', 'boards')}, and run the export."
            )

    with in_background(partial(checksums_of, folder, recorded)) as found:
        try:
            yield
        except RunError:
            check()
            raise
        check()


def checksums_for(manifest: Manifest, names: Iterable[str]) -> dict[str, str]:
    """Return the checksums that a manifest records for some files."""
    recorded = manifest.checksums or {}
    return {name: recorded[name] for name in names if name in recorded}


def damage(folder: Path, manifest: Manifest, found: Mapping[str, str]) -> str | None:
    """Say which file of a folder is missing or has changed, given the checksums `found`."""
    missing = (name for name in manifest.editable if not (folder / name).is_file())
    return changed_file(manifest, manifest.files, found) or next(
        (f"{name!r} is missing" for name in missing), None
    )


def changed_file(manifest: Manifest, names: Iterable[str], found: Mapping[str, str]) -> str | None:
    """Say which of some files does not have its recorded checksum, if any."""
    recorded = manifest.checksums or {}
    for name in names:
        if name in recorded and found.get(name) != recorded[name]:
            return f"{name!r} {'does not match its checksum' if name in found else 'is missing'}"
    return None


def record(
    folder: Path, manifest: Manifest, found: dict[str, str], proofs: Mapping[str, Proof]
) -> None:
    """Add checksums and proofs to a folder's manifest, if its checksums are still empty.

    Nothing is written if the file is a link, cannot be replaced, or no longer equals `manifest`.
    """
    path = folder / NAME
    with suppress(OSError, InputError):
        if (
            manifest.checksums == {}
            and not path.is_symlink()
            and open_folder(folder)[1] == manifest
        ):
            content = json.loads(path.read_bytes()) | {"checksums": found}
            if manifest.current_roles:
                content["proofs"] = {name: asdict(proof) for name, proof in proofs.items()}
            with whole_file(path) as file:
                file.write(encoded(content))
